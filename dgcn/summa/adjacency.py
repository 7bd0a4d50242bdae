"""One rank's share of the adjacency under the stationary schedule."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from dgcn.grid import Grid
from dgcn.kernels import Block, Kernel
from dgcn.layout import Layout
from dgcn.partition.source import EdgeRows, GraphFacts
from dgcn.summa.blocks import deliver_block, swap
from dgcn.summa.operators import Incoming, Operator, Scales
from dgcn.summa.routes import Axis


class Adjacency:
    """A[row block i, column block j] on rank (i, j), unnormalised and without its loops. Building is collective."""

    def __init__(
        self, grid: Grid, layout: Layout, kernel: Kernel, facts: GraphFacts, edges: EdgeRows, communities: Tensor
    ) -> None:
        self.layout = layout
        self.symmetric = facts.symmetric
        self._has_given_weights = facts.weights == "given"
        counts = facts.weights == "counts"
        self._incoming = {
            weighted: Incoming.tally(edges, weighted=weighted, weights_are_counts=counts)
            for weighted in {False, self._has_given_weights}
        }

        shape = grid.shape
        widths = [sum(layout.sizes(shape.column_ranks(column))) for column in range(shape.columns)]
        self._block = deliver_block(
            edges, facts.num_vertices, partial(_place_in_column_block, layout), widths, grid.row_group, kernel
        )
        self.rows, self.columns = (
            Axis(name, group, layout.sizes(ranks), swap([communities] * group.size, group))
            for name, group, ranks in (
                ("row exchange", grid.row_group, shape.row_ranks(grid.row)),
                ("column exchange", grid.column_group, shape.column_ranks(grid.column)),
            )
        )

    def uses_weights(self, operator: Operator) -> bool:
        return operator.weighted and self._has_given_weights

    def block(self, weighted: bool) -> Block:
        return replace(self._block, values=None) if self._has_given_weights and not weighted else self._block

    def scales(self, operator: Operator) -> Scales:
        return operator.scales(self._incoming[self.uses_weights(operator)])


def _place_in_column_block(layout: Layout, positions: np.ndarray, column: int) -> np.ndarray:
    """Where each of the ascending positions lies in a column block, or −1 outside it."""
    places = np.full(len(positions), -1, dtype=np.int32)
    edges = np.searchsorted(positions, layout.bounds)
    filled = 0
    for rank in layout.shape.column_ranks(column):
        span = slice(edges[rank], edges[rank + 1])
        places[span] = positions[span] + (filled - layout.bounds[rank])
        filled += layout.bounds[rank + 1] - layout.bounds[rank]
    return places
