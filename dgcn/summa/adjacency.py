"""One rank's share of the adjacency under the stationary schedule."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dgcn.comm import gather_json
from dgcn.grid import Grid
from dgcn.layout import Layout
from dgcn.partition.source import EdgeRows, GraphFacts
from dgcn.summa.blocks import deliver_block, rows_on, swap
from dgcn.summa.operators import Incoming
from dgcn.summa.plan import Plan
from dgcn.summa.routes import Wire
from dgcn.summa.routing import Axis
from dgcn.summa.set_up_cache import LEAST_ENTRIES, SetUpCache


class Adjacency:
    """A[row block i, column block j] on rank (i, j), unnormalised and with its loops apart. Building is collective."""

    def __init__(
        self,
        grid: Grid,
        layout: Layout,
        wire: Wire,
        facts: GraphFacts,
        edges: EdgeRows,
        origins: Tensor,
        communities: Tensor,
        cache_limit: int | None = None,
    ) -> None:
        """With a `cache_limit`, which is None on all ranks or on none, a large graph's set-up is kept on disk."""
        self.grid, self.layout, self.wire, self.origins = grid, layout, wire, origins
        self.symmetric, self.has_weights = facts.symmetric, facts.weights == "given"
        self.is_own_transpose = facts.symmetric and grid.world_size == 1
        self.loop_rows, self.loop_weights = (
            torch.from_numpy(part).to(grid.device) for part in (edges.loop_rows, edges.loop_weights)
        )
        own = rows_on(grid.device, edges, facts.num_vertices)
        self.incoming = {
            weighted: Incoming.tally(own, edges, facts, weighted) for weighted in {False, self.has_weights}
        }
        self.spare_plans: dict[tuple[bool, bool], Plan] = {}
        """Plans of the whole graph that only the features' product has used. Each is a copy of the block."""

        shape, place = grid.shape, partial(_place_in_column_block, layout)
        widths = [sum(layout.sizes(shape.column_ranks(column))) for column in range(shape.columns)]
        self.block = deliver_block(own, place, widths, grid.row_group, wire.kernel)
        self.pattern = replace(self.block, values=None) if self.has_weights else self.block
        """The block without given weights. Counts of repeated edges stay."""
        self.cache = None
        if cache_limit is not None and grid.device.type == "cpu" and facts.num_edges >= LEAST_ENTRIES:
            self.cache = SetUpCache(wire.kernel, grid.world, self.block, cache_limit)
        self.rows, self.columns = (
            Axis(name, group, layout.sizes(ranks), swap([communities] * group.size, group))
            for name, group, ranks in (
                ("row exchange", grid.row_group, shape.row_ranks(grid.row)),
                ("column exchange", grid.column_group, shape.column_ranks(grid.column)),
            )
        )

    def particulars(self) -> tuple[object, ...]:
        """All but the block that a product depends on, down to the order of its sums."""
        tallies = (tally for _, incoming in sorted(self.incoming.items()) for tally in vars(incoming).values())
        facts = self.layout, self.wire.overlap, self.symmetric, self.has_weights
        return *facts, self.loop_rows, self.loop_weights, self.rows.communities, self.columns.communities, *tallies

    @cached_property
    def origins_of_block(self) -> tuple[Tensor, Tensor]:
        """The original ids of its rows and of its columns, by which masks on edges go. Collective at first use."""
        with torch.inference_mode(False):
            return self.rows.share(self.origins), self.columns.share(self.origins)

    @cached_property
    def has_negative_weights(self) -> bool:
        """Loops apart. Collective at first use."""
        values = self.block.values
        return any(gather_json(self.grid.world, values is not None and bool((values < 0).any())))


def _place_in_column_block(layout: Layout, positions: Tensor, column: int) -> Tensor:
    """Where each of the ascending positions lies in a column block, or −1 outside it."""
    places = torch.full_like(positions, -1)
    edges = torch.searchsorted(positions, positions.new_tensor(layout.bounds)).tolist()
    filled = 0
    for rank in layout.shape.column_ranks(column):
        span = slice(edges[rank], edges[rank + 1])
        places[span] = positions[span] + (filled - layout.bounds[rank])
        filled += layout.bounds[rank + 1] - layout.bounds[rank]
    return places
