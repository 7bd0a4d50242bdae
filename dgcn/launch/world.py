"""From a placement to a connected world: rendezvous, share out the cores and GPUs, and start the transport."""

from __future__ import annotations

import atexit
import math
import os
import resource
import socket
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import addresses, numa
from dgcn.launch.devices import CONFINEMENT_ADVICE, are_confined, assign_gpus, usable_gpus
from dgcn.launch.discovery import MPI_RANK_VARIABLES, Placement, discover_in_script
from dgcn.launch.failure import Failure, describe
from dgcn.launch.handshake import handshake, own_name
from dgcn.launch.heartbeat import Heartbeat
from dgcn.launch.mpi_runtime import mpi_is_cuda_aware, start_matching_mpi
from dgcn.launch.options import LaunchOptions
from dgcn.launch.rendezvous import Rendezvous, RootAddress, listen_on_free_port, open_rendezvous, tcp_store
from dgcn.launch.threads import CpuBudget, cpu_budget, share_threads

if TYPE_CHECKING:
    import torch

    from dgcn.comm import Communicator

_SOCKETS_PER_PEER = 4
"""On rank 0: the heartbeat, the key-value store, the world, and a row or column."""


class _Assignment(NamedTuple):
    """What rank 0 decides for a rank."""

    threads: int
    gpu: int | None
    transport: str
    one_host: bool
    confined: bool
    """Whether some rank cannot see the GPU of another on its host."""
    cpus: list[int] | None
    """Those of its NUMA node, if it is to stay there."""


def connect(options: LaunchOptions | None = None, *, alone: bool = False) -> Communicator:
    """Join the other ranks of this job, whatever started them, unless `alone`. The caller closes the world."""
    options = options or LaunchOptions()
    placement = Placement() if alone else discover_in_script()
    if options.nproc not in (None, placement.size):
        raise UsageError(f"a script cannot start {options.nproc} ranks itself; run it with torchrun, mpirun or srun")
    heartbeat = Heartbeat(placement.rank, options.startup_timeout, show=lambda failure: None)
    try:
        join_ranks(placement, heartbeat)
        world = build_world(placement, options, heartbeat)
        heartbeat.scatter(heartbeat.gather(None))
    except BaseException as error:
        with closing(heartbeat):
            if heartbeat.links and isinstance(error, Exception):
                verdict = heartbeat.fail(describe(error, f"rank {placement.rank}"))
                if isinstance(error, CommunicationError):
                    raise _as_error(verdict) from None
        raise
    # Peers learn of an early exit from the closed sockets; MPI's finalisation would keep them open for ever.
    if world.transport == "mpi":  # MPI's ranks wait for each other's farewell, so none may just be collected.
        atexit.register(world.close)
    else:
        atexit.register(_close_if_alive, weakref.ref(world))
    if heartbeat.links:
        _keep_watch(world, heartbeat)
    return world


def _keep_watch(world: Communicator, heartbeat: Heartbeat) -> None:
    """A script's heartbeats end nothing. They are asked for the cause when a collective fails."""
    traffic = world.traffic
    heartbeat.phase, heartbeat.timeout = lambda: traffic.phase, math.inf
    traffic.diagnose = lambda symptom: _as_error(heartbeat.fail(describe(symptom)))
    ending = f"error: {own_name(world.rank)} left before the others: its script raised an error or came to its end"
    # At the exit this comes before the transport is closed.
    atexit.register(weakref.finalize(world, heartbeat.leave, Failure(ending, kind="death")))


def _as_error(verdict: Failure) -> Exception:
    return (UsageError if verdict.status == 2 else CommunicationError)(verdict.text.removeprefix("error: "))


def join_ranks(placement: Placement, heartbeat: Heartbeat, rendezvous: Rendezvous | None = None) -> None:
    """Connect to rank 0 and start the heartbeat. Doing so before importing torch catches even an early death."""
    if placement.size > 1:
        _allow_descriptors(_SOCKETS_PER_PEER * placement.size + 512)
        with nullcontext(rendezvous) if rendezvous else open_rendezvous(placement, heartbeat.timeout) as opened:
            for link in handshake(placement, opened, heartbeat.timeout):
                heartbeat.add(link)
        heartbeat.start()


def _allow_descriptors(count: int) -> None:
    """The usual soft limit of 1,024 would end a job of a few hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def build_world(placement: Placement, options: LaunchOptions, heartbeat: Heartbeat) -> Communicator:
    # Before OpenMP loads, since it may pin this thread.
    budget, nodes = cpu_budget(placement, options.threads), numa.usable_nodes()
    if options.backend == "mpi" and placement.size > 1:
        _require_mpi_launcher(placement)

    import torch

    from dgcn.comm import LocalCommunicator
    from dgcn.comm.staging import StagedCommunicator

    outward = next(filter(None, (link.outward_address() for link in heartbeat.links.values())), None)
    resources = {
        "host": socket.gethostname(),
        "remote": outward is not None,
        "cpus": asdict(budget),
        "nodes": nodes,
        "gpus": usable_gpus(options),
        "nccl_host": os.environ.get("NCCL_HOSTID", ""),
        "backend": options.backend,
    }
    # Ranks on one host share its cores and GPUs, so rank 0 divides them for all.
    everyone = heartbeat.gather(resources)
    assignment = _Assignment(*heartbeat.scatter(_assign(everyone) if placement.rank == 0 else []))
    if assignment.cpus is not None and assignment.gpu is None:
        numa.confine(assignment.cpus)
    torch.set_num_threads(assignment.threads)
    device = torch.device("cpu") if assignment.gpu is None else torch.device("cuda", assignment.gpu)
    if assignment.gpu is not None:
        torch.cuda.set_device(device)
    if placement.size == 1:
        return LocalCommunicator(device)
    world = _start_transport(placement, options, heartbeat, assignment, outward, device)
    return world if world.device == device else StagedCommunicator(world, device)


def _assign(reports: list[dict[str, Any]]) -> list[_Assignment]:
    """Each rank's share, given what each has reported of its host."""
    backend = reports[0]["backend"]
    hosts = [report["host"] for report in reports]
    for rank, report in enumerate(reports):
        if report["backend"] != backend:
            raise UsageError(f"ranks differ in --backend: {backend} on rank 0, {report['backend']} on rank {rank}")
    threads: dict[int, int] = {}
    cpus: dict[int, list[int] | None] = {}
    for host in set(hosts):
        ranks = [rank for rank, theirs in enumerate(hosts) if theirs == host]
        shares = share_threads([CpuBudget(**reports[rank]["cpus"]) for rank in ranks])
        threads.update(zip(ranks, shares, strict=True))
        cpus.update(zip(ranks, numa.place_ranks([reports[rank]["nodes"] for rank in ranks], shares), strict=True))
    visible = [report["gpus"] for report in reports]
    gpus = assign_gpus(visible, hosts, backend, [report["nccl_host"] for report in reports])
    transport = backend if backend != "auto" else "gloo" if gpus[0] is None else "nccl"
    one_host = not any(report["remote"] for report in reports)
    confined = are_confined(visible, hosts)
    return [_Assignment(threads[rank], gpu, transport, one_host, confined, cpus[rank]) for rank, gpu in enumerate(gpus)]


def _require_mpi_launcher(placement: Placement) -> None:
    """Without a process manager, starting MPI aborts or gives each rank a world of its own."""
    if placement.launcher == "nproc" or os.environ.keys().isdisjoint(MPI_RANK_VARIABLES):
        raise UsageError("--backend mpi needs ranks started by mpirun, or by srun with --mpi=pmix or --mpi=pmi2")


def _start_transport(
    placement: Placement,
    options: LaunchOptions,
    heartbeat: Heartbeat,
    assignment: _Assignment,
    outward: str | None,
    device: torch.device,
) -> Communicator:
    """`outward` is this rank's address on its way to or from another host."""
    rank, size = placement.rank, placement.size
    if assignment.transport == "mpi":
        everyone = start_matching_mpi(rank, size, placement.one_host, options.startup_timeout)

        from dgcn.comm.mpi_transport import MpiCommunicator

        # A library that cannot copy between two GPUs crashes on the attempt, so one doubt makes all ranks stage.
        able = heartbeat.gather(assignment.gpu is not None and not assignment.confined and mpi_is_cuda_aware())
        direct = heartbeat.scatter([all(able)] * size)
        with _advising(assignment, "tell MPI which interface to use, as with --mca btl_tcp_if_include NAME"):
            return MpiCommunicator.over(everyone, options.timeout, device if direct else None)

    from dgcn.comm.torch_transport import TorchCommunicator

    address = addresses.chosen_address() or outward
    heartbeat.gather(None)  # a rank that lacks the chosen interface says so before rank 0 waits for it
    listener, text = listen_on_free_port(address or addresses.LOOPBACK) if rank == 0 else (None, None)
    root = RootAddress.decode(heartbeat.scatter([text] * size))
    first_host, port = cast(tuple[str, int], root.endpoints[0])
    address = address or first_host  # a rank with no outward address is on rank 0's host
    if assignment.transport == "nccl":
        addresses.point_nccl_at(address)
        # NCCL uses its store from threads of its own, so this one cannot be written in Python.
        store = tcp_store(first_host, port, options.startup_timeout, "rank 0", addresses.INTERFACE_ADVICE, listener)
        with _advising(assignment, addresses.NCCL_INTERFACE_ADVICE):
            return TorchCommunicator.over_nccl(store, rank, size, device, options.timeout, options.startup_timeout)

    from dgcn.launch.key_value_store import KeyValueStore

    advice = "" if assignment.one_host else addresses.INTERFACE_ADVICE
    links = handshake(placement, Rendezvous(lambda: root, listener, advice), options.startup_timeout)
    store = KeyValueStore(rank, [link.socket for link in links], options.timeout)
    with _advising(assignment, addresses.INTERFACE_ADVICE):
        return TorchCommunicator.over_gloo(store, rank, size, address, options.timeout)


@contextmanager
def _advising(assignment: _Assignment, between_hosts: str) -> Iterator[None]:
    try:
        yield
    except CommunicationError as error:
        cures = [CONFINEMENT_ADVICE] if assignment.confined and assignment.transport == "nccl" else []
        cures += [] if assignment.one_host else [between_hosts]
        if not cures:
            raise
        raise CommunicationError(f"{error}; {'; or '.join(cures)}") from error


def _close_if_alive(reference: weakref.ref[Communicator]) -> None:
    if (world := reference()) is not None:
        world.close()
