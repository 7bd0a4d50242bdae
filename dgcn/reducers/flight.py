"""One bucket on its way: its exchanges advance in lockstep, so that they share each round's collectives.

Nothing here runs on another thread or asks whether work has finished. A collective starts only where the program calls
in, so all ranks start theirs in the same order.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from dgcn.comm import Communicator
from dgcn.reducers.statistics import Statistics
from dgcn.reducers.wire import Exchange, Request, Round


class Flight:
    def __init__(
        self, group: Communicator, exchanges: Sequence[Exchange[None]], statistics: Statistics, serial: bool
    ) -> None:
        self.seconds = 0.0
        """Host time spent coding and waiting; what overlapped with other work is left out."""
        self._group = group
        self._statistics = statistics
        self._serial = serial
        self._waiting: list[tuple[Exchange[None], int | None]] = []
        self._round: Round | None = None
        start = time.perf_counter()
        self._resume([(exchange, None) for exchange in exchanges])
        while self._round is not None and self._round.preliminary:
            self._advance(self._round)
        self.seconds += time.perf_counter() - start

    def land(self) -> None:
        start = time.perf_counter()
        while self._round is not None:
            self._advance(self._round)
        self.seconds += time.perf_counter() - start

    def _advance(self, current: Round) -> None:
        answers = iter(current.answers())
        self._resume(
            [
                (exchange, next(answers) if count is None else tuple(next(answers) for _ in range(count)))
                for exchange, count in self._waiting
            ]
        )

    def _resume(self, replies: list[tuple[Exchange[None], Any]]) -> None:
        self._waiting, self._round = [], None
        requests: list[Request] = []
        for exchange, reply in replies:
            try:
                asked = exchange.send(reply)
            except StopIteration:
                continue
            self._waiting.append((exchange, len(asked) if isinstance(asked, tuple) else None))
            requests += asked if isinstance(asked, tuple) else [asked]
        if self._waiting:
            traffic = self._group.traffic
            sent, collectives = traffic.sent["gradients"], traffic.collectives
            self._round = Round(self._group, requests, self._serial)
            self._statistics.bytes_sent += traffic.sent["gradients"] - sent
            self._statistics.collectives += traffic.collectives - collectives
