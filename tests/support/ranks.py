"""Worker processes that are reused between tests, each a real rank. Idle workers sleep.

`ranks.run(4, body)` runs over gloo, and `ranks.over("mpi").run(4, body)` runs the same body under mpirun.
"""

import multiprocessing
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
import pytest

TRANSPORTS = ("gloo", "mpi")
COLLECTIVE_TIMEOUT = 60
DEADLINE = 240
"""Seconds for a body, to catch a hang. Beside other workers, a chain of small collectives is many times slower."""
REPOSITORY = Path(__file__).parents[2]

_LOOPBACK = "127.0.0.1"
_PRELOADED = ("torch", "torch.distributed", "torch._dynamo", "torch_geometric", "hypothesis", __name__)
_FEWEST_MPI_WORKERS = 4
"""An MPI job cannot grow, so a larger request starts it again."""


@cache
def _mpirun_version(program):
    return subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60).stdout


def mpirun(size):
    """The start of a command line for `size` ranks under the mpirun on PATH. Skips the test if there is none."""
    program = shutil.which("mpirun")
    if program is None:
        pytest.skip("mpirun is not installed")
    if "Open MPI" not in _mpirun_version(program):
        return [program, "-n", str(size)]
    return [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(size)]


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _serve(connection, connect):
    import torch

    from dgcn.comm import LocalCommunicator

    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):
        while True:
            message, world = connection.recv_bytes(), LocalCommunicator()
            try:
                call, size, timeout, function, args, kwargs = pickle.loads(message)
                world = connect(call, size, timeout) if size > 1 else world
                reply = pickle.dumps((True, function(world, *args, **kwargs)))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(reply)
            connection.recv_bytes()  # all ranks have finished, so closing disturbs none
            world.close()


def _serve_gloo(connection, rank, port):
    import torch.distributed as dist

    from dgcn.comm.torch_transport import TorchCommunicator

    store = dist.TCPStore(_LOOPBACK, port, is_master=False)

    def connect(call, size, timeout):
        calls = dist.PrefixStore(str(call), store)
        calls.set(f"here {rank}", "")
        calls.wait([f"here {peer}" for peer in range(size)])  # importing the body is not charged to `timeout`
        return TorchCommunicator.over_gloo(calls, rank, size, _LOOPBACK, timeout)

    _serve(connection, connect)


def _serve_mpi(address):
    from dgcn.launch.mpi_runtime import start_mpi

    everyone = start_mpi(one_host=True)

    from dgcn.comm.mpi_transport import MpiCommunicator

    channel = socket.socket(socket.AF_UNIX)
    channel.connect(address)
    connection = Connection(channel.detach())
    connection.send((everyone.Get_rank(), everyone.Get_size()))

    def connect(call, size, timeout):
        members = everyone.Create_group(everyone.Get_group().Incl(range(size)))
        try:
            return MpiCommunicator.over(members, timeout)
        finally:
            members.Free()

    _serve(connection, connect)


class _Pool:
    def __init__(self):
        self._connections = []
        self._calls = 0

    def run(self, size, function, *args, deadline=DEADLINE, collective_timeout=COLLECTIVE_TIMEOUT, **kwargs):
        """Call the module-level `function(world, *args, **kwargs)` on `size` ranks; return the results by rank."""
        self._calls += 1
        message = pickle.dumps((self._calls, size, collective_timeout, function, args, kwargs))
        try:
            if len(self._connections) < size:
                self._grow(size)
            return self._call(self._connections[:size], message, deadline)
        except BaseException:
            self.stop_workers()  # the others may be stuck in a collective
            raise

    def stop_workers(self):
        while self._connections:
            self._connections.pop().close()

    def _grow(self, size):
        raise NotImplementedError

    @staticmethod
    def _call(connections, message, deadline):
        pending = {connection: rank for rank, connection in enumerate(connections)}
        results = [None] * len(connections)
        end = time.monotonic() + deadline
        for connection in connections:
            connection.send_bytes(message)
        while pending:
            ready = wait(list(pending), max(0, end - time.monotonic()))
            assert ready, f"ranks {sorted(pending.values())} did not finish within {deadline} s"
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    succeeded, results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    raise AssertionError(f"rank {rank} died") from None
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        for connection in connections:
            connection.send_bytes(b"")
        return results


class _MpiPool(_Pool):
    def __init__(self):
        super().__init__()
        self._launcher = None

    def _grow(self, size):
        self.stop_workers()
        size = max(size, _FEWEST_MPI_WORKERS)
        environment = {**os.environ, "OMPI_MCA_mpi_yield_when_idle": "1", "OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/pool")
            listener.listen(size)
            command = [*mpirun(size), sys.executable, "-m", __name__, f"{folder}/pool"]
            self._launcher = subprocess.Popen(command, cwd=REPOSITORY, env=environment, stdin=subprocess.DEVNULL)
            workers = {}
            while len(workers) < size:  # pytest-timeout is the deadline
                assert self._launcher.poll() is None, "mpirun ended before its ranks had started"
                if wait([listener], 0.2):
                    connection = Connection(listener.accept()[0].detach())
                    rank, seen = connection.recv()
                    assert seen == size, "mpi4py does not match the mpirun on PATH"
                    workers[rank] = connection
        self._connections = [workers[rank] for rank in range(size)]

    def stop_workers(self):
        if self._launcher is not None and self._launcher.poll() is None:
            kill_all(psutil.Process(self._launcher.pid).children(recursive=True))
            try:
                self._launcher.wait(10)  # it removes its shared memory
            except subprocess.TimeoutExpired:
                self._launcher.kill()
        super().stop_workers()


class RankPool(_Pool):
    def __init__(self):
        super().__init__()
        self._mpi = _MpiPool()
        self._processes = []
        self._store = None

    def over(self, transport):
        """The pool for one of `TRANSPORTS`. Without mpirun, running on the MPI pool skips the test."""
        return {"gloo": self, "mpi": self._mpi}[transport]

    def close(self):
        self.stop_workers()
        self._mpi.stop_workers()

    def stop_workers(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()
        super().stop_workers()

    def _grow(self, size):
        import torch.distributed as dist

        context = multiprocessing.get_context("forkserver")
        if self._store is None:
            context.set_forkserver_preload(list(_PRELOADED))
            listener = socket.create_server((_LOOPBACK, 0))
            port, descriptor = listener.getsockname()[1], listener.detach()
            self._store = dist.TCPStore(
                _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
            )
        for rank in range(len(self._connections), size):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_serve_gloo, args=(theirs, rank, self._store.port))
                process.start()
            self._processes.append(process)
            self._connections.append(ours)


if __name__ == "__main__":
    _serve_mpi(sys.argv[1])
