"""Working out routes, once: along an axis of the blocks, or to any rows of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange, gather_json
from dgcn.layout import Layout, widest_pass
from dgcn.partition.orders import even_bounds
from dgcn.summa.blocks import swap
from dgcn.summa.routes import Panel, Route, Wire


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a block: the slices of one group's ranks, end to end."""

    phase: str
    group: Communicator
    slice_sizes: list[int]
    communities: Tensor

    @property
    def own_start(self) -> int:
        return sum(self.slice_sizes[: self.group.rank])

    def share(self, vector: Tensor) -> Tensor:
        """From each rank's vector over its slice, the vector over the axis."""
        return swap([vector] * self.group.size, self.group)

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

    def route(self, vertices: Tensor | None, wire: Wire, layout: Layout) -> Route:
        """The route for a matrix whose rows are `vertices` (ascending; None is the whole slice)."""
        axis, group, device = self.axis, self.axis.group, self.used.device
        own = torch.arange(self.wanted.shape[1], device=device) if vertices is None else vertices
        panels = layout.panels(group.size) if wire.overlap else 1

        def cuts(slice_size: int) -> Tensor:
            return torch.arange(panels + 1, device=device) * slice_size // panels

        def split(ascending: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
            return ascending.tensor_split(torch.searchsorted(ascending, bounds[1:-1]).tolist())

        row_bounds = torch.searchsorted(own, cuts(axis.slice_sizes[group.rank]))
        rows, places, starts = [], [], [0, *accumulate(axis.slice_sizes)]
        for peer, used in enumerate(self.used.split(axis.slice_sizes)):
            travels = peer != group.rank
            rows.append(split(self.wanted[peer][own].nonzero().view(-1) if travels else own[:0], row_bounds))
            used_places = used.nonzero().view(-1) + starts[peer] if travels else own[:0]
            places.append(split(used_places, cuts(len(used)) + starts[peer]))
        spans = pairwise(row_bounds.tolist()) if group.size > 1 else ()
        cut = list(map(_panel, spans, zip(*rows, strict=True), zip(*places, strict=True)))
        return Route(wire, group, axis.phase, len(own), layout.widest_pass(), own + axis.own_start, cut)


def route_to(positions: Tensor, bounds: tuple[int, ...], group: Communicator, wire: Wire) -> Route:
    """The route that gathers rows `positions` of a matrix whose rows bounds[p] to bounds[p + 1] are on rank p.

    A row travels to a rank once, however often that rank names it. Collective.
    """
    needed, index = positions.unique(return_inverse=True)
    cuts = torch.searchsorted(needed, needed.new_tensor(bounds[1:-1])).tolist()
    places = list(torch.arange(len(needed), device=needed.device).tensor_split(cuts))
    asked, counts = exchange(group, needed.tensor_split(cuts), kind="adjacency")
    rows, height = list((asked - bounds[group.rank]).split(counts)), bounds[group.rank + 1] - bounds[group.rank]
    own_rows, own_places = rows[group.rank], places[group.rank]
    rows[group.rank] = places[group.rank] = needed[:0]
    panels = [_panel((0, height), rows, places)] if group.size > 1 else []
    widest = widest_pass(4 * max(gather_json(group, sum(map(len, rows + places)))))
    return Route(wire, group, "look-up", height, widest, own_places, panels, own_rows).at(index, len(needed))


class Directory:
    """Where the rows with ids below `size` lie, given each rank's `ids`. No rank holds the whole table. Collective."""

    def __init__(self, ids: Tensor, size: int, group: Communicator, wire: Wire) -> None:
        self._size, self._group, self._wire = size, group, wire
        self._bounds = tuple(accumulate(gather_json(group, len(ids)), initial=0))
        positions = torch.arange(*self._bounds[group.rank : group.rank + 2], device=ids.device)
        self._positions = route_to_even(ids, size, group, wire).reduce(positions, "sum")

    def route(self, ids: Tensor) -> Route:
        """The route that gathers the rows with these ids."""
        positions = route_to_even(ids, self._size, self._group, self._wire).gather(self._positions)
        return route_to(positions, self._bounds, self._group, self._wire)


def route_to_even(positions: Tensor, size: int, group: Communicator, wire: Wire) -> Route:
    """As `route_to`, for a matrix whose `size` rows are cut evenly among the ranks."""
    return route_to(positions, tuple(even_bounds(size, group.size)), group, wire)


def _panel(span: tuple[int, int], rows: Sequence[Tensor], places: Sequence[Tensor]) -> Panel:
    return Panel(slice(*span), torch.cat([*rows]), list(map(len, rows)), torch.cat([*places]), list(map(len, places)))
