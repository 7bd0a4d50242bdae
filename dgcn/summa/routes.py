"""Index lists, made once, that say which rows travel between a slice and the blocks that touch it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from dgcn.comm import Communicator
from dgcn.summa.blocks import swap


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a block: the slices of one group's ranks, end to end."""

    phase: str
    group: Communicator
    slice_sizes: list[int]
    communities: Tensor

    @property
    def size(self) -> int:
        return sum(self.slice_sizes)

    @property
    def own_start(self) -> int:
        return sum(self.slice_sizes[: self.group.rank])

    def share(self, slice_mask: Tensor) -> Tensor:
        """From each rank's mask over its slice, the mask over the axis."""
        return swap([slice_mask] * self.group.size, self.group)

    def announce(self, used: Tensor) -> Demand:
        """Tell each owner which of its vertices this block uses."""
        by_owner = used.split(self.slice_sizes)
        return Demand(self, used, swap(by_owner, self.group).view(self.group.size, len(by_owner[self.group.rank])))


@dataclass(frozen=True)
class Demand:
    axis: Axis
    used: Tensor
    """bool [axis]: the vertices that this rank's block uses."""
    wanted: Tensor
    """bool [peers, slice]: the vertices of this rank's slice that each peer's block uses."""


@dataclass(frozen=True)
class Panel:
    """One message to and from every peer. The slice's end names rows of a matrix; the block's end is a buffer."""

    span: slice
    """The rows of the matrix from which `matrix_rows` are taken. The panels' spans cover it, in order."""
    matrix_rows: Tensor
    matrix_counts: list[int]
    places: Tensor
    """Where on the axis each row of the buffer belongs."""
    buffer_counts: list[int]


@dataclass(frozen=True)
class Route:
    """How a matrix over some of a slice's vertices meets one axis of the blocks."""

    axis: Axis
    own_places: Tensor
    """Where on the axis each row of this rank's matrix belongs. These rows are used in place, and never travel."""
    panels: list[Panel]

    @property
    def parts(self) -> list[Tensor]:
        return [self.own_places, *(panel.places for panel in self.panels)]

    @property
    def travelling_rows(self) -> int:
        """At both ends."""
        return sum(len(panel.matrix_rows) + len(panel.places) for panel in self.panels)


def make_route(demand: Demand, vertices: Tensor | None, panels: int, device: torch.device) -> Route:
    """The route for a matrix whose rows are `vertices` (ascending; None is the whole slice)."""
    axis, group = demand.axis, demand.axis.group
    own = torch.arange(demand.wanted.shape[1]) if vertices is None else vertices
    if group.size == 1:
        return Route(axis, own, [])

    def cuts(slice_size: int) -> Tensor:
        return torch.arange(panels + 1) * slice_size // panels

    def split(ascending: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
        return ascending.tensor_split(torch.searchsorted(ascending, bounds[1:-1]))

    row_bounds = torch.searchsorted(own, cuts(axis.slice_sizes[group.rank]))
    nothing = torch.empty(0, dtype=torch.int64)
    rows_by_peer, places_by_peer, start = [], [], 0
    for peer, used in enumerate(demand.used.split(axis.slice_sizes)):
        rows = nothing if peer == group.rank else demand.wanted[peer][own].nonzero().view(-1)
        places = nothing if peer == group.rank else used.nonzero().view(-1) + start
        rows_by_peer.append(split(rows, row_bounds))
        places_by_peer.append(split(places, cuts(len(used)) + start))
        start += len(used)

    def panel(span: tuple[int, int], rows: tuple[Tensor, ...], places: tuple[Tensor, ...]) -> Panel:
        row_counts, place_counts = list(map(len, rows)), list(map(len, places))
        return Panel(slice(*span), torch.cat(rows).to(device), row_counts, torch.cat(places), place_counts)

    spans = pairwise(row_bounds.tolist())
    cut = map(panel, spans, zip(*rows_by_peer, strict=True), zip(*places_by_peer, strict=True))
    return Route(axis, own + axis.own_start, list(cut))
