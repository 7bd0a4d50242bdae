"""Any pairs of vertices, each taken to the rank whose block it lies in. Both ends' rows reach it along the grid."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange
from dgcn.kernels import Block
from dgcn.kernels.blocks import inverse_of, one_in_each_row
from dgcn.layout import block_owners
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.blocks import swap
from dgcn.summa.routes import Adjoint, Route
from dgcn.summa.routing import Axis, Demand


@dataclass(frozen=True)
class PlacedPairs:
    """The pairs of all ranks that lie in this rank's block: an entry for each, in its target's row."""

    block: Block
    world: Communicator
    arrival: Tensor
    """For each entry, its pair's number among those that arrived."""
    departure: Tensor | None
    """This rank's own pairs in the order in which they left; None if there are no other ranks."""
    sent: list[int]
    received: list[int]

    def returned(self, values: Tensor) -> Tensor:
        """From a value for each entry to one for each of this rank's own pairs, in their order. Collective."""
        return Adjoint.apply(values, self._to_pairs, self._to_entries)

    def _to_pairs(self, values: Tensor) -> Tensor:
        values = torch.empty_like(values).index_put_((self.arrival,), values)
        if self.departure is None:
            return values
        values = self._moved(values, self.received, self.sent)
        return torch.empty_like(values).index_put_((self.departure,), values)

    def _to_entries(self, values: Tensor) -> Tensor:
        if self.departure is not None:
            values = self._moved(values.index_select(0, self.departure), self.sent, self.received)
        return values.index_select(0, self.arrival)

    def _moved(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = values.new_empty(sum(received))
        self.world.all_to_all(arrived, values, received, sent, kind="activations").wait()
        return arrived


class PairGrid:
    """Pairs are `[2, pairs]` original ids, as in `edge_index`. Building one and every call are collective."""

    def __init__(self, adjacency: Adjacency) -> None:
        self.adjacency, self.kernel, self.timer = adjacency, adjacency.wire.kernel, adjacency.wire.timer
        world, layout, origins = adjacency.grid.world, adjacency.layout, adjacency.origins
        # Four bytes for each vertex of the whole graph, which is less than a block's rows of any width.
        self._positions = inverse_of(swap([origins.int()] * world.size, world).long(), layout.num_vertices)
        self._bounds = self._positions.new_tensor(layout.bounds[1:])
        self._column_shifts, self._row_shifts = (
            self._shifts([layout.shape.column_ranks(column) for column in range(layout.shape.columns)]),
            self._shifts([layout.shape.row_ranks(row) for row in range(layout.shape.rows)]),
        )
        self._routes = [self._route_to_all(axis) for axis in (adjacency.rows, adjacency.columns)]
        self.row_ids, self.column_ids = adjacency.origins_of_block

    def ends(self, z: Tensor, *, training: bool = False) -> tuple[Tensor, Tensor]:
        """From a matrix over the slice, those over the block's rows and over its columns, in float32."""
        targets, sources = (route.gather(z, training=training) if route.panels else z for route in self._routes)
        return targets.float(), sources.float()

    def edges(self) -> Tensor:
        """The entries of this rank's block as int32 pairs."""
        block = self.adjacency.pattern
        targets = self.row_ids.int().repeat_interleave(block.offsets.diff())
        return torch.stack([self.column_ids.int().index_select(0, block.columns), targets])

    def place(self, pairs: Tensor) -> PlacedPairs:
        world, block, departure = self.adjacency.grid.world, self.adjacency.pattern, None
        sent = received = [pairs.shape[1]]
        with self.timer.phase("placing pairs"):
            sources, targets = (self._positions.index_select(0, end) for end in pairs)
            if world.size > 1:
                owners = [torch.bucketize(end, self._bounds, right=True, out_int32=True) for end in (sources, targets)]
                sources += self._column_shifts.index_select(0, owners[0])
                targets += self._row_shifts.index_select(0, owners[1])
                holders = block_owners(self.adjacency.layout.shape, *owners)
                by_holder = self.kernel.transpose(one_in_each_row(holders, world.size))
                departure, sent = by_holder.columns, by_holder.offsets.diff().tolist()
                # One word for each pair, which moves faster than a row of two.
                words = torch.stack([sources, targets], 1).view(torch.int64).view(-1).index_select(0, departure)
                words, received = exchange(world, words.split(sent), kind="activations")
                sources, targets = words.view(torch.int32).view(-1, 2).t().contiguous()
            by_row = self.kernel.transpose(one_in_each_row(targets, block.num_rows))
            entries = Block(by_row.offsets, sources.index_select(0, by_row.columns), None, block.num_columns)
        return PlacedPairs(entries, world, by_row.columns, departure, sent, received)

    def at_sources(self, pairs: Tensor) -> Tensor:
        """All ranks' distinct pairs whose source this rank owns, as its row in the slice · 2^32 + the target's id."""
        world, positions = self.adjacency.grid.world, self._positions.index_select(0, pairs[0]).long()
        words = (positions << 32 | pairs[1]).sort().values
        cuts = torch.searchsorted(words, self._bounds[:-1].long() << 32).tolist()
        arrived = exchange(world, words.tensor_split(cuts), kind="adjacency")[0]
        return arrived.unique() - (self.adjacency.layout.bounds[world.rank] << 32)

    def are_edges(self, placed: PlacedPairs) -> Tensor:
        """bool [entries]. It does not communicate."""
        with self.timer.phase("placing pairs"):
            return self.kernel.contains(self.adjacency.pattern, placed.block)

    def _shifts(self, groups: list[list[int]]) -> Tensor:
        """By owner: what turns a vertex's position into its place among the slices of the owner's group."""
        layout, shifts = self.adjacency.layout, {}
        for ranks in groups:
            for rank, start in zip(ranks, accumulate(layout.sizes(ranks), initial=0), strict=False):
                shifts[rank] = start - layout.bounds[rank]
        return self._positions.new_tensor([shift for _, shift in sorted(shifts.items())])

    def _route_to_all(self, axis: Axis) -> Route:
        """Negatives reach nearly every vertex, so asking for only those in use would save nothing."""
        adjacency, size = self.adjacency, sum(axis.slice_sizes)
        places = torch.arange(size, device=self.kernel.device)
        wanted = places.new_ones(axis.group.size, len(adjacency.origins), dtype=torch.bool)
        return Demand(axis, places >= 0, wanted).route(None, adjacency.wire, adjacency.layout).at(places, size)
