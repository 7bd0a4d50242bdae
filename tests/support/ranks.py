"""Worker processes that are reused between tests, each a real gloo rank."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

COLLECTIVE_TIMEOUT = 60


def _serve(connection, rank, folder):
    import torch
    import torch.distributed as dist

    from dgcn.comm import LocalCommunicator
    from dgcn.comm.torch_transport import TorchCommunicator

    torch.set_num_threads(1)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            call, size, function, args, kwargs = pickle.loads(message)
            if size == 1:
                world = LocalCommunicator()
            else:
                store = dist.FileStore(str(Path(folder) / str(call)), size)
                world = TorchCommunicator.over_gloo(store, rank, size, "127.0.0.1", COLLECTIVE_TIMEOUT)
            reply = pickle.dumps((True, function(world, *args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class RankPool:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "torch_geometric"])
        self._folder = tempfile.TemporaryDirectory(prefix="dgcn-ranks-")
        self._workers = []
        self._calls = 0

    def run(self, size, function, *args, deadline=120, **kwargs):
        """Call the module-level `function(world, *args, **kwargs)` on `size` ranks; return the results by rank."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, len(self._workers), self._folder.name))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        self._calls += 1
        pending = {connection: rank for rank, (_, connection) in enumerate(self._workers[:size])}
        message = pickle.dumps((self._calls, size, function, args, kwargs))
        results = [None] * size
        end = time.monotonic() + deadline
        try:
            for connection in pending:
                connection.send_bytes(message)
            while pending:
                ready = wait(list(pending), max(0, end - time.monotonic()))
                assert ready, f"ranks {sorted(pending.values())} did not finish within {deadline} s"
                for connection in ready:
                    rank = pending.pop(connection)
                    succeeded, results[rank] = pickle.loads(connection.recv_bytes())
                    assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self._stop_workers()  # the others may be stuck in a collective
            raise
        return results

    def close(self):
        self._stop_workers()
        self._folder.cleanup()

    def _stop_workers(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []
