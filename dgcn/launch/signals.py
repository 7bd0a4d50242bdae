"""Requests to stop: SIGUSR1 from a scheduler, SIGTERM, SIGHUP from a terminal that has closed, and Ctrl-C."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_ECHO_SECONDS = 0.3
"""Wrappers such as `timeout` deliver one Ctrl-C twice: to the process and to its group."""


class Stopped(KeyboardInterrupt):
    """A signal that ends the job without a checkpoint."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class StopSignals:
    """While open, records the first request to stop in `received`, for the program to act on when it is safe.

    A second Ctrl-C raises `KeyboardInterrupt`, as do the signals in `interrupting`. A request that an enclosing
    `StopSignals` has recorded is inherited. `forward` is called with each request that does not raise.
    """

    def __init__(self, interrupting: Collection[int] = (), forward: Callable[[int], None] = lambda _: None) -> None:
        self.received = 0
        self._interrupting, self._forward = interrupting, forward
        self._interrupted_at: float | None = None
        self._previous: dict[int, Any] = {}

    @staticmethod
    def innermost() -> StopSignals | None:
        owner = getattr(signal.getsignal(signal.SIGUSR1), "__self__", None)
        return owner if isinstance(owner, StopSignals) else None

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            outer = self.innermost()
            for number in STOP_SIGNALS:
                if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup's choice stands
                    self._previous[number] = signal.signal(number, self.record)
            self.received = self.received or (outer.received if outer else 0)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and (outer := self.innermost()):
            # The program is on its way out; a repeated request must not cut that short.
            outer.received, outer._interrupted_at, outer._interrupting = self.received, self._interrupted_at, ()

    def record(self, number: int, frame: FrameType | None = None) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
            elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
                raise Stopped(number)
        if number in self._interrupting:
            self._interrupting = ()
            raise Stopped(number)
        self._forward(number)
