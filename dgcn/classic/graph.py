"""A graph in square blocks: rank (i, j) holds A[row block i, row block j] and X[row block i, feature panel j]."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dgcn.classic.matrices import DenseMatrix, even_cuts, span
from dgcn.classic.summa import Summa
from dgcn.comm import together
from dgcn.graph import Vertices
from dgcn.partition.source import GraphSource
from dgcn.summa import Incoming, Operator, deliver_block, rows_on, swap


class BlockedGraph:
    """Each rank reads the slice that it has under the stationary schedule, and shares it out in its grid row.

    Building is collective.
    """

    def __init__(self, vertices: Vertices, source: GraphSource, operator: Operator) -> None:
        grid, facts, layout, own = vertices.grid, vertices.facts, vertices.layout, vertices.positions
        self.summa = summa = Summa(grid, vertices.kernel)
        self._heights = layout.sizes(grid.shape.row_ranks(grid.row))
        self._rows = rows = tuple(sum(layout.sizes(grid.shape.row_ranks(row))) for row in range(summa.side))

        with together(grid.world):
            edges = source.read_edges(own.start, own.stop)
        with grid.timer.phase("delivering the adjacency"):
            own_rows = rows_on(grid.device, edges, facts.num_vertices)
            block = deliver_block(own_rows, self._place, rows, grid.row_group, summa.kernel)
            self._forward = summa.sparse_from_block(block, rows, rows)
            self._backward = self._forward if facts.symmetric else summa.sparse_transpose(self._forward)
        scales = operator.scales(Incoming.tally(own_rows, edges, facts, facts.weights == "given"))
        assert scales.diagonal is not None
        del edges, own_rows
        self._left, self._right = (None if v is None else self.share(v.float()) for v in (scales.left, scales.right))
        self._diagonal = self.share(scales.diagonal.float())
        self.origins = self.share(vertices.origins)

        with together(grid.world):
            features = torch.from_numpy(source.read_features(own.start, own.stop)).to(grid.device)
        self.features = self.from_slice(features)

    def share(self, values: Tensor) -> Tensor:
        """From a value for each vertex of the slice, one for each vertex of the row block."""
        return swap([values] * self.summa.side, self.summa.grid.row_group)

    def matrix(self, block: Tensor, width: int) -> DenseMatrix:
        """The vertices × `width` matrix of which this rank holds `block`."""
        return DenseMatrix(block, self._rows, even_cuts(width, self.summa.side))

    def to_slice(self, x: DenseMatrix) -> Tensor:
        """The rows of this rank's slice, at full width."""
        height, width = self._heights[self.summa.grid.column], x.block.shape[1]
        arriving, leaving = [height * each for each in x.columns], [each * width for each in self._heights]
        panels = self._exchange_in_row(x.block.contiguous().view(-1), arriving, leaving).split(arriving)
        return torch.cat([panel.view(height, each) for panel, each in zip(panels, x.columns, strict=True)], 1)

    def from_slice(self, own_rows: Tensor) -> DenseMatrix:
        """The inverse of `to_slice`."""
        columns = even_cuts(own_rows.shape[1], self.summa.side)
        if self.summa.side == 1:
            return DenseMatrix(own_rows.contiguous(), self._rows, columns)
        width = columns[self.summa.grid.column]
        arriving, leaving = [each * width for each in self._heights], [len(own_rows) * each for each in columns]
        panels = own_rows.new_empty(own_rows.numel())
        for place, panel in zip(panels.split(leaving), own_rows.split(list(columns), 1), strict=True):
            place.view(panel.shape).copy_(panel)
        block = self._exchange_in_row(panels, arriving, leaving).view(sum(self._heights), width)
        return DenseMatrix(block, self._rows, columns)

    def propagate(self, x: DenseMatrix, *, transposed: bool = False) -> DenseMatrix:
        """Â·X or Âᵀ·X. The rows are scaled before and after, so an unweighted block travels without values."""
        summa, timer = self.summa, self.summa.grid.timer
        before, after = (self._left, self._right) if transposed else (self._right, self._left)
        with timer.phase("sparse product"):
            scaled = x if before is None else replace(x, block=summa.kernel.take_rows(x.block, None, before))
            product = summa.sparse_product(self._backward if transposed else self._forward, scaled)
            if after is not None:
                product.block.mul_(after[:, None])
            product.block.addcmul_(x.block, self._diagonal[:, None])
        return product

    def _exchange_in_row(self, values: Tensor, arriving: list[int], leaving: list[int]) -> Tensor:
        grid = self.summa.grid
        with grid.timer.phase("row exchange"):
            received = values.new_empty(sum(arriving))
            grid.row_group.all_to_all(received, values, arriving, leaving, kind="activations").wait()
        return received

    def _place(self, positions: Tensor, peer: int) -> Tensor:
        block = span(self._rows, peer)
        inside = (positions >= block.start) & (positions < block.stop)
        return torch.where(inside, positions - block.start, -1)
