"""Several ranks on one GPU, which NCCL allows if each has an NCCL_HOSTID of its own. That tests results, not speed.

The same bodies run on CPUs over gloo. What start-up decides about GPUs is tested with imaginary ones.
"""

import os
import sys
from contextlib import ExitStack, closing, contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from dgcn.comm import bytes_of, gather_json
from dgcn.comm.staging import StagedCommunicator
from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import LaunchOptions, connect
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.comm import test_collectives as collectives
from tests.comm.fake_nccl import fake_nccl, nccl_error
from tests.launch import sabotage
from tests.launch.jobs import FOR_EVER, free_port, training
from tests.support.commands import read_losses, train_on

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CPU, NCCL = pytest.param("cpu", "gloo"), pytest.param("cuda", "nccl", marks=needs_gpu)
THROUGH_HOST = pytest.param("cuda", "gloo", marks=needs_gpu)
RUN = ["--graph", "synthetic", "--hidden", "16", "--layers", "3", "--epochs", "6", "--eval-every", "3"]


def variables(rank, size, port):
    meeting = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in meeting.items()} | {"NCCL_HOSTID": f"host {rank}"}


@contextmanager
def job_of(pool, port, device="auto", backend="auto", **more):
    """The pool's ranks, started afresh as a launcher's would be."""
    options = LaunchOptions(device=device, backend=backend, threads=1, timeout=60)
    environment = variables(pool.rank, pool.size, port) | more
    with mock.patch.dict(os.environ, environment), closing(connect(options)) as world:
        yield world


def every_collective(world):
    for body in (collectives.reductions, collectives.uneven_exchanges, collectives.many_in_flight):
        body(world)
    return collectives.gathers_and_broadcasts(world)[0], collectives.group_members(world)[:2]


def collectives_of_a_job(pool, port, device, backend):
    with job_of(pool, port, device, backend) as world:
        assert (world.device.type, world.transport) == (device, backend)
        return every_collective(world)


@pytest.mark.parametrize(("device", "backend"), [CPU, NCCL, THROUGH_HOST])
def test_collectives_match_their_oracles(ranks, device, backend):
    assert ranks.run(4, collectives_of_a_job, free_port(), device, backend)[3] == (600_000, [[2, 3], [1, 3]])


def train_twice(pool, port, device, backend, grid, folder):
    with job_of(pool, port, device, backend) as world:
        configs = [parse_config([*RUN, "--grid", grid, "--out", str(folder / name), "--quiet"]) for name in "ab"]
        return [train(world, config).summary for config in configs]


@pytest.fixture(scope="module")
def cpu_curve(ranks, tmp_path_factory):
    train_on(ranks, 1, run := tmp_path_factory.mktemp("cpu"), *RUN)
    return read_losses(run)


@pytest.mark.parametrize(
    ("device", "backend", "grid"),
    [("cpu", "gloo", "1x2"), *(pytest.param("cuda", "nccl", grid, marks=needs_gpu) for grid in ("2x1", "1x2", "2x2"))],
)
def test_training_gives_the_cpus_curve_and_repeats_bit_for_bit(ranks, tmp_path, cpu_curve, device, backend, grid):
    size = int(grid[0]) * int(grid[2])
    first, second = ranks.run(size, train_twice, free_port(), device, backend, grid, tmp_path)[0]
    assert (first["device"], first["transport"]) == (device, backend)
    assert read_losses(tmp_path / "a") == pytest.approx(cpu_curve, abs=1e-4)
    assert read_losses(tmp_path / "a") == read_losses(tmp_path / "b")
    assert first["model_sha256"] == second["model_sha256"]


def start_each(site, *arguments):
    if not torch.cuda.is_available():  # `site` runs its tests before pytest has read their marks
        pytest.skip("needs a CUDA device")
    job, port = site.job(), free_port()
    for rank in range(2):
        job.start(sys.executable, *arguments, **variables(rank, 2, port))
    return job


@pytest.mark.gpu
def test_a_rank_that_raises_ends_the_job(site):
    job = start_each(site, *training(*FOR_EVER, "--device", "cuda", module=sabotage.__name__))
    job.await_epoch().rank(1).send_signal(sabotage.RAISE)
    job.fail_with("rank 1: unexpected ZeroDivisionError", seconds=30)


@pytest.mark.gpu
def test_a_script_that_raises_does_not_wait_for_its_peer(site):
    script = (
        "import time, torch, dgcn\n"
        "with dgcn.start(device='cuda') as grid:\n"
        "    time.sleep(3600 * (1 - grid.rank))\n"
        "    grid.world.all_reduce(torch.ones(9, device=grid.device), kind='control')\n"
        "    1 / 0\n"
    )
    job = start_each(site, "-c", script)
    assert job.commands[1].wait(timeout=120) != 0
    assert "ZeroDivisionError" in job.output


@contextmanager
def imaginary_gpus(gpus):
    with ExitStack() as stack:
        stack.enter_context(mock.patch("dgcn.launch.world.usable_gpus", return_value=gpus))
        stack.enter_context(mock.patch("torch.cuda.set_device"))
        stack.enter_context(mock.patch("torch.get_device_module", return_value=torch.cpu))
        yield


def failing_start(pool, port, gpus, more):
    interfaces = []

    def fail():
        interfaces.append(os.environ["NCCL_SOCKET_IFNAME"])
        pool.barrier()  # or the first failure might end a slow rank's start before it came here
        raise nccl_error("Cuda failure 101 'invalid device ordinal'")

    with (
        imaginary_gpus(gpus[pool.rank]),
        fake_nccl(eager_connect_single_device=fail),
        pytest.raises((CommunicationError, UsageError)) as raised,
        job_of(pool, port, **more),
    ):
        pass
    return str(raised.value), interfaces


def test_gpus_per_task_is_named_when_nccl_fails_under_it(ranks):
    for message, interfaces in ranks.run(2, failing_start, free_port(), [{"x": 0}, {"y": 0}], {}):
        assert message.startswith("NCCL failed during start-up (Cuda failure 101 'invalid device ordinal'); ")
        assert "--gpus-per-task" in message and "--gpus-per-node instead" in message
        assert interfaces == ["=lo"]


def test_ranks_that_differ_in_nccl_hostid_may_share_a_gpu(ranks):
    one_gpu = [{"x": 0}] * 2
    message, interfaces = ranks.run(2, failing_start, free_port(), one_gpu, {"NCCL_SOCKET_IFNAME": "ib"})[1]
    assert (message, interfaces) == ("NCCL failed during start-up (Cuda failure 101 'invalid device ordinal')", ["ib"])
    message, interfaces = ranks.run(2, failing_start, free_port(), one_gpu, {"NCCL_HOSTID": "same"})[1]
    assert "would share 1 GPU" in message and not interfaces


@contextmanager
def mpi_job_of(pool, port, device="auto"):
    """Of the pool's first ranks only, so they cannot use MPI's world."""
    with (
        mock.patch("dgcn.launch.world.start_matching_mpi", return_value=pool._comm),
        job_of(pool, port, device, "mpi") as world,
    ):
        yield world


def is_staged(pool, port, gpus, aware):
    with (
        imaginary_gpus(gpus[pool.rank]),
        mock.patch("dgcn.launch.world.mpi_is_cuda_aware", return_value=aware[pool.rank]),
        mpi_job_of(pool, port) as world,
    ):
        return str(world.device), isinstance(world, StagedCommunicator)


@pytest.mark.parametrize(
    ("gpus", "aware", "expected"),
    [
        ([{"x": 0, "y": 1}] * 2, [True, True], [("cuda:0", False), ("cuda:1", False)]),
        ([{"x": 0, "y": 1}] * 2, [True, False], [("cuda:0", True), ("cuda:1", True)]),
        ([{"x": 0}, {"y": 0}], [True, True], [("cuda:0", True), ("cuda:0", True)]),
        ([{}, {}], [True, True], [("cpu", False), ("cpu", False)]),
    ],
)
def test_mpi_is_given_gpu_memory_only_if_every_rank_can(ranks, gpus, aware, expected):
    assert ranks.over("mpi").run(2, is_staged, free_port(), gpus, aware) == expected


def collectives_over_mpi(pool, port, device):
    as_for_a_gpu = mock.patch("dgcn.comm.mpi_transport._memory", lambda tensor: bytes_of(tensor).data)
    with mpi_job_of(pool, port, device) as world, as_for_a_gpu if device == "cpu" else nullcontext():
        return every_collective(world), gather_json(world, world.device.type)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_collectives_over_mpi(ranks, device):
    """A GPU's are staged or not, as the library says. The CPU's take the path of a CUDA-aware one."""
    results = ranks.over("mpi").run(4, collectives_over_mpi, free_port(), device)
    assert results[3] == ((600_000, [[2, 3], [1, 3]]), [device] * 4)
