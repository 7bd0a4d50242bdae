"""Driving MPI requests. They advance only inside MPI calls, and MPI's own waits ignore deadlines and signals."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI
from mpi4py.run import set_abort_status

from dgcn.comm.base import Traffic
from dgcn.errors import CommunicationError

Stages = Iterator[list[Any]]
"""A collective: it yields lists of requests, and is resumed when each list has completed."""

_SPIN_SECONDS = 0.002
"""How long a wait polls without sleeping. After that it leaves the core to others."""
_LONGEST_PAUSE = 0.001
_POLLS_PER_TURN = 4
"""One poll may move only one fragment of a message."""


class Operation:
    def __init__(self, progress: Progress, stages: Stages, phase: str) -> None:
        self.phase = phase
        self.done = False
        self._progress = progress
        self._stages = stages
        self._requests: list[Any] = []

    def advance(self) -> None:
        while not self.done and MPI.Request.Testall(self._requests):
            requests = next(self._stages, None)
            self._requests, self.done = requests or [], requests is None

    def wait(self) -> None:
        self._progress.finish(self)


class Progress:
    """The operations in flight on one rank. In the `background`, a thread keeps them moving while it computes."""

    def __init__(self, timeout: float, traffic: Traffic, background: bool) -> None:
        self.timeout, self._traffic = timeout, traffic
        self._pending: list[Operation] = []
        self._failure: str | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._busy = threading.Event()
        self._thread = threading.Thread(target=self._poll_in_background, name="dgcn mpi", daemon=True)
        if background and MPI.Query_thread() == MPI.THREAD_MULTIPLE:  # the program may make MPI calls of its own
            self._thread.start()

    def start(self, stages: Stages, phase: str) -> Operation:
        if self._failure or self._closed:
            raise CommunicationError(self._failure or "the communicator has been closed")
        operation = Operation(self, stages, phase)
        with self._lock:
            self._pending.append(operation)
            self._poll()
            if self._pending:
                self._busy.set()
        return operation

    def finish(self, operation: Operation) -> None:
        start = time.monotonic()
        while not operation.done:
            if self._failure:
                raise self._traffic.diagnose(CommunicationError(self._failure))
            waited = time.monotonic() - start
            if waited > self.timeout:
                self._fail(f"timed out after {self.timeout:g} s during {operation.phase}")
            elif waited > _SPIN_SECONDS:
                time.sleep(min(waited / 50, _LONGEST_PAUSE))
            else:
                os.sched_yield()
            with self._lock:
                self._poll()

    def close(self) -> None:
        try:
            while not self._failure and (pending := list(self._pending)):
                self.finish(pending[0])
        finally:
            with self._lock:
                self._closed = True
                self._busy.set()
            if self._thread.is_alive():
                self._thread.join()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def _poll(self) -> None:
        for operation in self._pending * _POLLS_PER_TURN:
            if self._failure:
                return
            try:
                operation.advance()
            except MPI.Exception as error:
                self._fail(f"MPI failed during {operation.phase}: {error}")
        self._pending = [operation for operation in self._pending if not operation.done]

    def _poll_in_background(self) -> None:
        while self._busy.wait() and not self._closed:
            time.sleep(_LONGEST_PAUSE)
            with self._lock:
                self._poll()
                if not self._closed and (self._failure or not self._pending):
                    self._busy.clear()

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        set_abort_status(1)  # finalising would wait for ever for the lost peer
