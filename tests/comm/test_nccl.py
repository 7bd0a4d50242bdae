"""How NCCL is started and ended, with a stand-in for it. tests/launch/test_gpu_ranks.py runs the real one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dgcn.comm import nccl
from dgcn.comm.torch_transport import TorchCommunicator
from dgcn.errors import CommunicationError
from dgcn.grid import Grid
from dgcn.launch.failure import describe
from tests.comm.fake_nccl import fake_nccl, nccl_error, stuck


@pytest.fixture(autouse=True)
def no_earlier_failure(monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)  # pytest sets it for a failed test


def on_threads(size, body, timeout=30, startup_timeout=60):
    store = dist.HashStore()

    def run(rank):
        return body(TorchCommunicator.over_nccl(store, rank, size, torch.device("cpu"), timeout, startup_timeout))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def test_a_grid_sums_and_then_shuts_every_communicator_down():
    def body(world):
        with Grid(world, "2x2") as grid:
            assert world.traffic.total == 0
            total = torch.tensor(world.rank)
            grid.row_group.all_reduce(total, kind="control").wait()
            world.barrier()
        return int(total)

    with fake_nccl() as made:
        assert on_threads(4, body) == [1, 1, 5, 5]
    assert [(backend.ending, backend.timeout) for backend in made] == [("shutdown", timedelta(seconds=35))] * 12


@pytest.mark.parametrize(
    ("error", "ending"), [(ZeroDivisionError(), "abort"), (SystemExit(1), "abort"), (SystemExit(0), "shutdown")]
)
def test_an_exception_aborts(error, ending):
    def body(world):
        with suppress(type(error)), Grid(world):
            raise error

    with fake_nccl() as made:
        on_threads(1, body)
    assert made[0].ending == ending


def test_an_uncaught_exception_aborts_at_exit(monkeypatch):
    with fake_nccl() as made, mock.patch("atexit.register") as register:
        on_threads(1, lambda world: None)
    monkeypatch.setattr(sys, "last_value", ZeroDivisionError(), raising=False)
    handler, *arguments = register.call_args.args
    handler(*arguments)
    assert made[0].ending == "abort"


def test_all_communicators_are_aborted_at_once():
    """NCCL's abort of one may wait for the kernels of another."""

    def body(world):
        with suppress(ZeroDivisionError), Grid(world, "2x2"):
            raise ZeroDivisionError

    with fake_nccl(abort=threading.Barrier(12, timeout=30).wait) as made, mock.patch.object(nccl, "_ABORT_SECONDS", 30):
        on_threads(4, body)
    assert [backend.ending for backend in made] == ["abort"] * 12


def test_closing_gives_up_on_a_peer_that_never_comes(monkeypatch):
    monkeypatch.setattr(nccl, "_ABORT_SECONDS", 0.01)
    with stuck() as block, fake_nccl(shutdown=block) as made:
        on_threads(1, lambda world: world.close(), timeout=0.01)
        assert made[0].ending is None


@pytest.mark.parametrize("call", ["eager_connect_single_device", "allreduce", "broadcast", "alltoall_base"])
def test_start_up_has_a_deadline_that_covers_the_first_use(call):
    complaint = r"^NCCL did not connect within 0.1 s during start-up$"
    with stuck() as block, fake_nccl(**{call: block}), pytest.raises(CommunicationError, match=complaint):
        on_threads(1, None, startup_timeout=0.1)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (
            nccl_error("Cuda failure 101 'invalid device ordinal'"),
            "start-up (Cuda failure 101 'invalid device ordinal')",
        ),
        (nccl_error("connect to 192.0.2.1<7> failed : Connection timed out"), "(connect to 192.0.2.1<7> failed : Conn"),
        (nccl_error(""), "(unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9)"),
        (RuntimeError("NCCL Error 2: unhandled system error"), "NCCL failed during start-up (unhandled system error)"),
        (nccl_error("Cuda failure 2 'out of memory'"), "out of memory (NCCL: Cuda failure 2 'out of memory')"),
    ],
)
def test_the_message_has_nccls_own_cause(error, text):
    with fake_nccl(alltoall_base=error), pytest.raises((CommunicationError, MemoryError)) as raised:
        on_threads(1, None)
    assert text in describe(raised.value).text


def test_a_failed_collective_aborts_even_if_its_error_was_caught():
    def body(world):
        made[0].alltoall_base = mock.Mock(side_effect=RuntimeError("NCCL Error 6: remote process"))
        with pytest.raises(CommunicationError, match="remote process"):
            world._all_to_all(torch.zeros(1, 1), torch.zeros(1, 1), [1], [1])
        world.close()

    with fake_nccl() as made:
        on_threads(1, body)
    assert made[0].ending == "abort"
