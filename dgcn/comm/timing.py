"""Time and bytes by phase."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dgcn.comm import Traffic


@dataclass
class Spent:
    seconds: float = 0.0
    bytes: int = 0


class Stopwatch:
    """A moment on the device's own clock: a CUDA event on a GPU, so that taking it never synchronises."""

    def __init__(self, device: torch.device) -> None:
        self._host = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def seconds_until(self, later: Stopwatch) -> float:
        if self._event is None or later._event is None:
            return later._host - self._host
        later._event.synchronize()
        return self._event.elapsed_time(later._event) / 1000


class PhaseTimer:
    """Charges each moment and byte to the innermost open phase, so the phases add up to the whole.

    While disabled it only names the phase for error messages.
    """

    def __init__(self, traffic: Traffic, device: torch.device) -> None:
        self.enabled = False
        self._traffic = traffic
        self._device = device
        self._direction = ""
        self._open: list[str] = []
        self._marks: list[tuple[str | None, Stopwatch, int]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._traffic.phase
        self._traffic.phase = f"{self._direction} {name}".strip()
        self._open.append(self._traffic.phase)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
            self._mark()
        self._traffic.phase = outer  # not restored on failure, so that the error can name it

    @contextmanager
    def direction(self, name: str) -> Iterator[None]:
        """Prefix the phases inside with `name` ("forward", "backward"); what none claims is its "other"."""
        outer, self._direction = self._direction, name
        try:
            with self.phase("other"):
                yield
        finally:
            self._direction = outer

    def collect(self) -> dict[str, Spent]:
        """What each phase has spent since the last call."""
        spent: dict[str, Spent] = defaultdict(Spent)
        for (name, start, sent), (_, stop, sent_after) in zip(self._marks, self._marks[1:], strict=False):
            if name is not None:
                spent[name].seconds += start.seconds_until(stop)
                spent[name].bytes += sent_after - sent
        self._marks.clear()
        return dict(spent)

    def _mark(self) -> None:
        if self.enabled:
            self._marks.append((self._open[-1] if self._open else None, Stopwatch(self._device), self._traffic.total))
