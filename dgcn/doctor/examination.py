"""The doctor's report."""

from __future__ import annotations

import os
import platform
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import psutil
import torch

import dgcn
from dgcn._util.units import name_ranks, readable_bytes, readable_seconds
from dgcn.comm import Communicator, gather_json
from dgcn.comm.staging import StagedCommunicator
from dgcn.doctor.gpu import Gpu, examine_gpu
from dgcn.doctor.links import Speed, measure, measure_link, partners
from dgcn.kernels import make_kernel
from dgcn.launch import outside_timeout
from dgcn.launch.devices import CONFINEMENT_ADVICE, are_confined
from dgcn.launch.threads import usable_cores


@dataclass(frozen=True)
class Chart:
    """What one rank has."""

    host: str
    device: str
    threads: int
    kernel: str
    versions: str
    cores: list[int]
    host_cores: int
    bound_by_mpirun: bool


def examine(world: Communicator) -> Iterator[str]:
    """Collective. Rank 0's lines are the report; each comes as soon as it is known."""
    charts = [Chart(**fields) for fields in gather_json(world, asdict(_own_chart(world)))]
    yield charts[0].versions
    yield ""
    rows = [
        (rank, chart.host, chart.device, chart.threads, chart.kernel, world.transport)
        for rank, chart in enumerate(charts)
    ]
    yield from _table([("rank", "host", "device", "threads", "kernel", "transport"), *rows])
    yield from (f"warning: {text}" for text in warnings(charts))
    if world.device.type == "cuda":
        yield ""
        yield from _gpus(world, [chart.host for chart in charts])
    yield ""
    if world.size == 1:
        yield "One rank has no links to measure; run this under your launcher, or with --nproc 2."
    else:
        yield from _table([("link", "latency", "each way"), *_links(world, [chart.host for chart in charts])])


def warnings(charts: Sequence[Chart]) -> Iterator[str]:
    ranks_by_versions, charts_by_host = defaultdict(list), defaultdict(list)
    for rank, chart in enumerate(charts):
        ranks_by_versions[chart.versions].append(rank)
        charts_by_host[chart.host].append(chart)
    for versions, ranks in list(ranks_by_versions.items())[1:]:
        yield f"other versions on {name_ranks(ranks)}: {versions}"
    for host, local in charts_by_host.items():
        cores, threads = len({core for chart in local for core in chart.cores}), sum(chart.threads for chart in local)
        if threads > cores:
            yield f"{host} runs {threads} threads on {cores} core{'s' * (cores > 1)}; use fewer ranks or --threads"
        elif local[0].bound_by_mpirun and local[0].device == "cpu" and cores < local[0].host_cores:
            yield f"mpirun confines the ranks to {cores} of {host}'s {local[0].host_cores} cores; try --bind-to none"


def _own_chart(world: Communicator) -> Chart:
    return Chart(
        host=socket.gethostname(),
        device=str(world.device),
        threads=torch.get_num_threads(),
        kernel=make_kernel("auto", world.device).description,
        versions=f"dgcn {dgcn.__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        cores=usable_cores(),
        host_cores=psutil.cpu_count(logical=False) or 1,
        bound_by_mpirun="OMPI_COMM_WORLD_RANK" in os.environ and "SLURM_JOB_ID" not in os.environ,
    )


def _gpus(world: Communicator, hosts: Sequence[str]) -> Iterator[str]:
    world.traffic.phase = "the check of the GPUs"
    # Compiling Triton's kernels may outlast a short --timeout.
    own = outside_timeout(world, lambda: examine_gpu(world.device))
    gpus = [Gpu(**fields) for fields in gather_json(world, asdict(own))]
    rows = [(rank, gpu.name, gpu.memory, gpu.capability, gpu.triton) for rank, gpu in enumerate(gpus)]
    yield from _table([("rank", "GPU", "memory", "capability", "--kernel triton gives"), *rows])
    for libraries in dict.fromkeys(gpu.libraries for gpu in gpus):
        yield f"{name_ranks(rank for rank, gpu in enumerate(gpus) if gpu.libraries == libraries)}: {libraries}"
    if world.transport == "mpi":
        yield f"Messages travel {'through host memory' if isinstance(world, StagedCommunicator) else 'between GPUs'}."
    if world.transport == "nccl" and are_confined([gpu.visible for gpu in gpus], hosts):
        yield f"warning: {CONFINEMENT_ADVICE}"


def _links(world: Communicator, hosts: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    def row(name: str, speed: Speed) -> tuple[str, str, str]:
        return name, readable_seconds(speed.latency), f"{readable_bytes(speed.rate)}/s"

    for partner in partners(hosts):
        name = f"rank 0 to rank {partner} on {hosts[partner]}"
        world.traffic.phase = f"the test of the link from {name}"
        if speed := measure_link(world, partner):
            yield row(name, speed)
    if world.size > 2:
        world.traffic.phase = "the test of all links at once"
        yield row("all to all, per rank", measure(world))


def _table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
