"""A layer's block with its self-loops in it, for work that is no product: attention and maxima."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dgcn.comm.timing import PhaseTimer
from dgcn.kernels import EdgeDropout, EdgeMask, Kernel, Neighbours
from dgcn.kernels.blocks import cache_order, inverse_of, with_entries
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.exchanges import Exchanges
from dgcn.summa.routes import Route


class OrderedBlock:
    """The entries into a layer's `outputs`, without given weights, for matrices that its routes have gathered."""

    def __init__(
        self, adjacency: Adjacency, routes: tuple[Route, Route], new_loops: bool, outputs: Tensor | None
    ) -> None:
        block, kernel = adjacency.pattern, adjacency.wire.kernel
        self.adjacency, self._is_symmetric = adjacency, adjacency.is_own_transpose and outputs is None
        self._places = row_places, column_places = torch.cat(routes[0].parts), torch.cat(routes[1].parts)
        uses = block.columns.bincount(minlength=block.num_columns)
        rows = cache_order(adjacency.rows.communities[row_places], block.offsets.diff()[row_places])
        columns = cache_order(adjacency.columns.communities[column_places], uses[column_places])
        row_map, column_map = (
            inverse_of(row_places[rows], block.num_rows),
            inverse_of(column_places[columns], len(uses)),
        )

        loops = torch.arange(len(adjacency.origins), device=kernel.device) if new_loops else adjacency.loop_rows
        counts = torch.ones_like(loops) if new_loops else adjacency.loop_weights
        loop_rows, order = row_map[loops + adjacency.rows.own_start].long().sort(stable=True)
        loop_rows, order = loop_rows[loop_rows >= 0], order[loop_rows >= 0]
        block = kernel.select(block, row_places[rows], column_map, len(columns))
        if len(order):
            loop_columns = column_map[loops[order] + adjacency.columns.own_start]
            block = with_entries(block, loop_rows, loop_columns, counts[order])
        # Transposing sorts each row's columns, which then meet the caches in order.
        for _ in range(1 if self._is_symmetric else 2):
            block = kernel.transpose(block)
        self.by_destination = Neighbours(block, rows, columns)

    @cached_property
    def by_source(self) -> Neighbours:
        forward, wire = self.by_destination, self.adjacency.wire
        if self._is_symmetric:
            return forward
        with wire.timer.phase("planning"), torch.inference_mode(False):
            return Neighbours(wire.kernel.transpose(forward.block), forward.columns, forward.rows)

    @cached_property
    def origins(self) -> tuple[Tensor, Tensor]:
        """The original ids of the gathered destinations and sources. Collective at first use."""
        (rows, columns), (row_places, column_places) = self.adjacency.origins_of_block, self._places
        with torch.inference_mode(False):
            return rows[row_places], columns[column_places]


@dataclass(frozen=True)
class Neighbourhoods:
    """Under edge dropout, each use thins the block anew, so that no copy lives from forward to backward."""

    ordered: OrderedBlock
    exchanges: Exchanges
    dropout: EdgeDropout | None = None

    @property
    def kernel(self) -> Kernel:
        return self.ordered.adjacency.wire.kernel

    @property
    def timer(self) -> PhaseTimer:
        return self.ordered.adjacency.wire.timer

    def mask(self, dropout: EdgeDropout | None) -> EdgeMask | None:
        """For the gathered destinations and sources."""
        return None if dropout is None else dropout.mask(*self.ordered.origins)

    def by_destination(self) -> Neighbours:
        return self._thinned(self.ordered.by_destination, self.mask(self.dropout))

    def by_source(self) -> Neighbours:
        mask = self.mask(self.dropout)
        return self._thinned(self.ordered.by_source, mask and mask.transposed())

    def _thinned(self, neighbours: Neighbours, mask: EdgeMask | None) -> Neighbours:
        if mask is None:
            return neighbours
        mask = EdgeMask(mask.rate, mask.row_words[neighbours.rows], mask.column_words[neighbours.columns])
        with self.timer.phase("dropout"):
            return replace(neighbours, block=self.kernel.thin(neighbours.block, mask))
