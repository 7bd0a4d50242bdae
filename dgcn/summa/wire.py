"""Rows on their way between ranks, exact or quantised."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn._util.choices import EXACT_BITS
from dgcn.comm.timing import PhaseTimer
from dgcn.kernels import Kernel
from dgcn.kernels.noise import KeyStream
from dgcn.summa.routes import Axis

Arrival = Callable[[], Tensor]
"""Waits for rows in flight, and returns them."""


@dataclass(frozen=True)
class Wire:
    kernel: Kernel
    timer: PhaseTimer
    rounding: KeyStream
    overlap: bool
    bits: int = EXACT_BITS

    def send(self, axis: Axis, rows: Tensor, sent: list[int], received: list[int]) -> Arrival:
        width = rows.shape[1]
        if self.bits != EXACT_BITS:
            with self.timer.phase("quantisation"):
                rows = self.kernel.quantise_rows(rows, self.bits, self.rounding.draw())
        with self.timer.phase(axis.phase):
            incoming = self.kernel.empty(sum(received), rows.shape[1], rows.dtype)
            in_flight = [(axis.group.all_to_all(incoming, rows, received, sent, kind="activations"), rows)]

        def finish() -> None:
            if in_flight:
                with self.timer.phase(axis.phase):
                    in_flight[0][0].wait()
                in_flight.clear()

        def arrive() -> Tensor:
            finish()
            if incoming.dtype != torch.uint8:
                return incoming
            with self.timer.phase("quantisation"):
                return self.kernel.dequantise_rows(incoming, width, self.bits)

        if not self.overlap:
            finish()
        return arrive
