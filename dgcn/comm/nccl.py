"""Starting and ending NCCL's communicators within a deadline.

Connecting, shutting down and even aborting can block for ever inside NCCL. So each communicator has a thread that does
these three things, and that the rank can stop waiting for.
"""

from __future__ import annotations

import atexit
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dgcn.errors import UsageError

_GRACE_SECONDS = 5.0
"""torch's watchdog kills the process, so it fires only after the heartbeat has had time to name a silent rank."""
_ABORT_SECONDS = 5.0


class NcclBackends:
    """Those of one rank, by name. The name of a part is its parent's, a slash, and more."""

    def __init__(self, store: dist.Store, device: torch.device, timeout: float, startup_timeout: float) -> None:
        if not dist.is_nccl_available():
            raise UsageError(f"torch {torch.__version__} was built without NCCL; pass --backend gloo")
        self.failed = False
        """Whether a peer may be waiting for something that this rank will never do."""
        self._store, self._device, self._timeout, self._startup_timeout = store, device, timeout, startup_timeout
        self._runtime = torch.get_device_module(device)
        self._queue = self._runtime.Stream(device)
        self._keepers: dict[str, _Keeper] = {}
        atexit.register(self.release, "")

    def connect(self, name: str, rank: int, size: int) -> Any:
        """Collective. Raises TimeoutError at the deadline, and otherwise torch's errors."""
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timedelta(seconds=self._startup_timeout + _GRACE_SECONDS)
        backend = nccl(dist.PrefixStore(name, self._store), rank, size, options)
        self._keepers[name] = keeper = _Keeper(backend, self._open)
        if not wait([keeper.opened], self._startup_timeout).done:
            raise TimeoutError(f"NCCL did not connect within {self._startup_timeout:g} s")
        keeper.opened.result()
        backend._set_default_timeout(timedelta(seconds=self._timeout + _GRACE_SECONDS))
        return backend

    def in_order(self, start: Callable[[], Any]) -> Any:
        """Start a collective behind those of all groups. Without one order, NCCL can deadlock."""
        self._queue.wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(self._queue):
            work = start()
            work.wait()  # holds back the queue, but neither the host nor the stream that computes
        return work

    def release(self, name: str) -> None:
        """End a communicator and its parts. Shutting down is collective, so a rank that is failing aborts instead."""
        names = [each for each in self._keepers if not name or f"{each}/".startswith(f"{name}/")]
        keepers = [self._keepers.pop(each) for each in names]
        try:
            deadline = time.monotonic() + self._timeout
            for keeper in [] if self.failed or _is_unwinding() else reversed(keepers):
                keeper.order("shutdown")
                if not keeper.has_ended(by=deadline):
                    break
        finally:
            # All at once, since freeing one communicator's memory waits for the stuck kernels of another.
            for keeper in keepers:
                keeper.order("abort")
        deadline = time.monotonic() + _ABORT_SECONDS
        for keeper in keepers:
            keeper.has_ended(by=deadline)

    def _open(self, backend: Any) -> None:
        """NCCL makes most of its connections at their first use, so use them while the deadline holds."""
        self._runtime.set_device(self._device)  # each thread has its own
        backend.eager_connect_single_device(self._device)
        source, output = torch.zeros(2, backend.size(), device=self._device)
        rows = [1] * backend.size()
        self.in_order(partial(backend.allreduce, [source], dist.AllreduceOptions()))
        self.in_order(partial(backend.broadcast, [source], dist.BroadcastOptions()))
        self.in_order(partial(backend.alltoall_base, output, source, rows, rows, dist.AllToAllOptions()))
        self._runtime.synchronize(self._device)


class _Keeper:
    """A communicator's thread. It waits from the start, since Python 3.12 begins no thread while it exits."""

    def __init__(self, backend: Any, open_backend: Callable[[Any], None]) -> None:
        self.opened: Future[None] = Future()
        self._ending: Future[str] = Future()
        self._thread = threading.Thread(target=self._keep, args=[backend, open_backend], name="dgcn nccl", daemon=True)
        self._thread.start()

    def order(self, ending: str) -> None:
        """Only the first order counts."""
        if not self._ending.done():
            self._ending.set_result(ending)

    def has_ended(self, by: float) -> bool:
        self._thread.join(max(0.0, by - time.monotonic()))
        return not self._thread.is_alive()

    def _keep(self, backend: Any, open_backend: Callable[[Any], None]) -> None:
        try:
            open_backend(backend)
            self.opened.set_result(None)
        except Exception as error:
            self.opened.set_exception(error)
        with suppress(RuntimeError):  # a peer has gone, and nothing is left to tell it
            getattr(backend, self._ending.result())()


def nccl_cause(error: BaseException) -> str | None:
    """What NCCL says has gone wrong, or None if the error is not NCCL's. torch's first line has only its class."""
    last = re.search(r"Last error:\s?(.*)", str(error))
    if last and last[1].strip():
        return last[1].strip()
    first = re.match(r"NCCL (?:error in: \S+,|Error \d+:) (.*)", str(error))
    return first[1] if first else None


def _is_unwinding() -> bool:
    """Whether an exception is on its way up, or has ended the program. `sys.exit(0)` is a normal end."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return error is not None and not (isinstance(error, SystemExit) and not error.code)
