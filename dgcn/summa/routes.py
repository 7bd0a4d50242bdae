"""The two ways in which rows move, each the adjoint of the other.

    rows = route.gather(x)           from their owners to the ranks that use them
    x = route.reduce(rows, "sum")    and back; also "max"

Panels, passes, quantisation and byte counts live here, so whatever moves rows gets them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any, Literal

import torch
from torch import Tensor

from dgcn._util.choices import EXACT_BITS
from dgcn.comm import Communicator, Kind
from dgcn.comm.timing import PhaseTimer
from dgcn.errors import UsageError
from dgcn.kernels import Kernel, KeyStream, row_major

Arrival = Callable[[], Tensor]
"""Waits for rows in flight, and returns them."""
RowWork = Callable[[slice], None]
Witness = Callable[[str, int, Tensor, bool, bool], None]
"""Hears of each move of rows outside a product, for the cost model: "sources" or "destinations", the number of the
layer's outputs, the rows, whether they move as in a transposed product, and whether they stay exact float32."""


@dataclass(frozen=True)
class Wire:
    """What all routes of one graph share."""

    kernel: Kernel
    timer: PhaseTimer
    rounding: KeyStream
    overlap: bool
    training_bits: int
    witness: Witness | None = None

    def bits(self, training: bool) -> int:
        """Only training steps quantise, so that scores and predictions are exact."""
        return self.training_bits if training and torch.is_grad_enabled() else EXACT_BITS


@dataclass(frozen=True)
class Panel:
    """One message to and from every peer."""

    span: slice
    """The rows of the owner's matrix from which `rows` are taken. The panels' spans cover it, in order."""
    rows: Tensor
    """The rows of this rank's matrix that the peers use, peer by peer."""
    row_counts: list[int]
    places: Tensor
    """The peers' rows that this rank uses, by their places among all rows of the group."""
    place_counts: list[int]


@dataclass(frozen=True)
class Route:
    """Which rows of each rank's matrix the ranks of a group use. Moving them is collective, in backward too.

    Gathered rows come in parts: the rank's own, which never travel, and then those of each panel.
    """

    wire: Wire
    group: Communicator
    phase: str
    height: int
    """Of this rank's matrix."""
    widest_pass: int
    """How many columns travel at a time, which bounds the buffers. The same on all ranks."""
    own_places: Tensor
    panels: list[Panel]
    own_rows: Tensor | None = None
    """The rows of this rank's matrix that it uses itself; None is all."""
    index: Tensor | None = None
    """Picks from the parts, in any order and with repeats; None takes them as they come."""

    @property
    def parts(self) -> list[Tensor]:
        return [self.own_places, *(panel.places for panel in self.panels)]

    @property
    def travelling_rows(self) -> int:
        """At both ends."""
        return sum(len(panel.rows) + len(panel.places) for panel in self.panels)

    def at(self, places: Tensor, num_places: int) -> Route:
        """This route with one gathered row for each of `places`, which must be among its parts."""
        carried = torch.cat(self.parts)
        lookup = carried.new_full((num_places,), -1)
        lookup[carried] = torch.arange(len(carried), device=carried.device)
        return replace(self, index=lookup[places])

    def gather(self, x: Tensor, *, training: bool = False) -> Tensor:
        """The rows that this rank uses, of all ranks' `x`. With `training`, both directions may be quantised."""
        _require_rows(x, self.height, "gather")
        bits = self.wire.bits(training and x.is_floating_point())
        return Adjoint.apply(x, partial(self.fetch, bits), partial(self.combine, "sum", bits))

    def reduce(
        self, rows: Tensor, reduction: Literal["sum", "max"], counts: Tensor | None = None, *, training: bool = False
    ) -> Tensor:
        """For each row of this rank's matrix, the sum or maximum of all ranks' `rows` that stand for it; 0 if none do.

        Row k stands for `counts[k]` equal rows. Sums may be quantised with `training`; maxima never are, since their
        gradient finds the winners by comparison.
        """
        _require_rows(rows, sum(map(len, self.parts)) if self.index is None else len(self.index), "reduce")
        if reduction not in ("sum", "max"):
            raise UsageError(f"rows are reduced by 'sum' or 'max', not {reduction!r}")
        counts = None if counts is None else counts.view(-1, *[1] * (rows.dim() - 1))
        if reduction == "max":
            return _Maximum.apply(rows, counts, self)
        bits = self.wire.bits(training and rows.is_floating_point())
        rows = rows if counts is None else (rows * counts).to(rows.dtype)
        return Adjoint.apply(rows, partial(self.combine, "sum", bits), partial(self.fetch, bits))

    def deliver(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks' `rows` that stand for this rank's, uncombined, after the row that each stands for. No autograd."""
        matrix = _as_matrix(rows)
        own_rows = torch.arange(self.height, device=rows.device) if self.own_rows is None else self.own_rows
        parts = [(own_rows, matrix[: len(self.own_places)]), *self.collect(EXACT_BITS, matrix)]
        return torch.cat([index for index, _ in parts]), _shaped(torch.cat([terms for _, terms in parts]), rows)

    # Outside autograd: both operations, and their halves, between which a fused product does its own work.

    def passes(self, width: int) -> list[slice]:
        return [slice(start, min(width, start + self.widest_pass)) for start in range(0, width, self.widest_pass)]

    def start_gather(self, panel: Panel, x: Tensor, scale: Tensor | None, bits: int) -> Arrival:
        with self.wire.timer.phase(self.phase):
            outgoing = self.wire.kernel.take_rows(x, panel.rows, scale)
        return self._send(outgoing, panel.row_counts, panel.place_counts, bits)

    def start_reduce(self, panel: Panel, rows: Tensor, bits: int) -> Arrival:
        return self._send(rows, panel.place_counts, panel.row_counts, bits)

    def finish_sum(self, panel: Panel, arrival: Arrival, out: Tensor, scale: Tensor | None) -> None:
        """Peers are added in rank order, so that a run repeats bit for bit."""
        sums = arrival().split(panel.row_counts)
        with self.wire.timer.phase(self.phase):
            for rows, part in zip(panel.rows.split(panel.row_counts), sums, strict=True):
                self.wire.kernel.add_rows(out, rows, part, scale)

    def collect(self, bits: int, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """What the peers hold for this rank's rows: by panel and peer, which rows, without repeats, and their terms."""
        received = [self.wire.kernel.empty(len(panel.rows), rows.shape[1], rows.dtype) for panel in self.panels]
        for terms, (span, _, arrival) in zip(cycle(received), self._returns(bits, rows, rows.dtype)):
            terms[:, span] = arrival()
        return [
            pair
            for panel, terms in zip(self.panels, received, strict=True)
            for pair in zip(panel.rows.split(panel.row_counts), terms.split(panel.row_counts), strict=True)
        ]

    def fetch(self, bits: int, values: Tensor) -> Tensor:
        x, kernel, sizes = _as_matrix(values), self.wire.kernel, list(map(len, self.parts))
        out = kernel.empty(sum(sizes), x.shape[1], x.dtype)
        for span in self.passes(x.shape[1]):
            arrivals = [self.start_gather(panel, x[:, span], None, bits) for panel in self.panels]
            own, *others = out[:, span].split(sizes)
            kernel.take_rows(x[:, span], self.own_rows, None, own)
            for part, arrival in zip(others, arrivals, strict=True):
                part.copy_(arrival())
        out = out if self.index is None else kernel.take_rows(out, self.index, None)
        return _shaped(out, values)

    def combine(self, reduction: str, bits: int, values: Tensor) -> Tensor:
        rows, sizes = _as_matrix(values), list(map(len, self.parts))
        width, is_sum = rows.shape[1], reduction == "sum"
        # Sums are float32 whatever travels, as in the kernels.
        wide = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else rows.dtype

        def neutral(height: int) -> Tensor:
            return rows.new_full((height, width), 0 if is_sum else -torch.inf, dtype=wide)

        if self.index is None:
            merged = rows
        elif not is_sum:
            merged = neutral(sum(sizes)).scatter_reduce_(0, self.index[:, None].expand_as(rows), rows.to(wide), "amax")
        elif rows.is_cpu or not rows.is_floating_point():
            merged = neutral(sum(sizes)).index_add_(0, self.index, rows.to(wide))
        else:  # A GPU's index_add_ takes its terms in no fixed order.
            order, offsets = self._repeats
            merged = torch.segment_reduce(rows.index_select(0, order).to(wide), "sum", offsets=offsets)
        own, out = merged[: sizes[0]], neutral(self.height)
        if self.own_rows is None:
            out.copy_(own)
        else:
            out.index_copy_(0, self.own_rows, own.to(wide))
        for span, panel, arrival in self._returns(bits, merged, rows.dtype):
            if is_sum:
                self.finish_sum(panel, arrival, out[:, span], None)
                continue
            for index, terms in zip(panel.rows.split(panel.row_counts), arrival().split(panel.row_counts), strict=True):
                out[:, span].index_copy_(0, index, out[index, span].maximum(terms))
        return _shaped(out.to(rows.dtype), values)

    def _returns(self, bits: int, rows: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Panel, Arrival]]:
        """Sends the parts that are the peers' back to them, a pass at a time."""
        others = rows.split(list(map(len, self.parts)))[1:]
        for span in self.passes(rows.shape[1]):
            outgoing = zip(self.panels, (part[:, span].to(dtype).contiguous() for part in others), strict=True)
            yield from [(span, panel, self.start_reduce(panel, part, bits)) for panel, part in outgoing]

    def _send(self, rows: Tensor, sent: list[int], received: list[int], bits: int) -> Arrival:
        kernel, timer, width = self.wire.kernel, self.wire.timer, rows.shape[1]
        kind: Kind = "activations" if rows.is_floating_point() else "adjacency"
        if bits != EXACT_BITS:
            with timer.phase("quantisation"):
                rows = kernel.quantise_rows(rows, bits, self.wire.rounding.draw())
        with timer.phase(self.phase):
            incoming = kernel.empty(sum(received), rows.shape[1], rows.dtype)
            # The outgoing rows must outlive the collective, and no longer.
            in_flight = [(self.group.all_to_all(incoming, rows, received, sent, kind=kind), rows)]

        def finish() -> None:
            if in_flight:
                with timer.phase(self.phase):
                    in_flight[0][0].wait()
                in_flight.clear()

        def arrive() -> Tensor:
            finish()
            if bits == EXACT_BITS:
                return incoming
            with timer.phase("quantisation"):
                return kernel.dequantise_rows(incoming, width, bits)

        if not self.wire.overlap:
            finish()
        return arrive

    @cached_property
    def _repeats(self) -> tuple[Tensor, Tensor]:
        """The gathered rows in the order of the parts' rows that they repeat, and where each of those begins."""
        assert self.index is not None
        with torch.inference_mode(False):
            ascending, order = self.index.sort(stable=True)
            places = torch.arange(sum(map(len, self.parts)) + 1, device=order.device)
            return order, torch.searchsorted(ascending, places)

    @cached_property
    def _unreached(self) -> Tensor:
        """The rows of this rank's matrix for which no rank has a row."""
        with torch.inference_mode(False):
            ones = torch.ones_like(torch.cat(self.parts) if self.index is None else self.index)
            return (self.combine("sum", EXACT_BITS, ones) == 0).nonzero().view(-1)


class Adjoint(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, apply: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.maps = transpose, apply
        return apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Adjoint.apply(gradient, *ctx.maps), None, None


class _Maximum(torch.autograd.Function):
    """Tied rows share the gradient evenly, on whichever ranks they lie. A maximum of maxima would not do that."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor | None, route: Route) -> Tensor:
        out = route.combine("max", EXACT_BITS, rows).index_fill_(0, route._unreached, 0)
        ctx.save_for_backward(rows, counts, out)
        ctx.route = route
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (rows, counts, out), route = ctx.saved_tensors, ctx.route
        winners = (rows == route.gather(out)).float()
        winners = winners if counts is None else winners.mul_(counts)
        # PyG scatters into zeros, and torch's gradient counts that zero as one more tie.
        ties = route.reduce(winners, "sum") + (out == 0)
        return route.gather(gradient / ties).mul_(winners).to(rows.dtype), None, None


def _require_rows(x: Tensor, count: int, operation: str) -> None:
    if x.shape[:1] != (count,):
        raise UsageError(f"this route can {operation} {count} rows on this rank, not shape {list(x.shape)}")


def _as_matrix(x: Tensor) -> Tensor:
    return row_major(x.reshape(len(x), math.prod(x.shape[1:])))


def _shaped(matrix: Tensor, like: Tensor) -> Tensor:
    """Detached, since autograd forbids writing to a view that a custom function returns."""
    return matrix.view(len(matrix), *like.shape[1:]).detach()
