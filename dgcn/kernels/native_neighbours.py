"""The requests for attention and maxima in kernels/attention.h and kernels/maximum.h."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.kernels import native_library as requests
from dgcn.kernels.attention import SCORES, Attention, Softmax
from dgcn.kernels.base import Neighbours
from dgcn.kernels.native_library import NativeContext, Operands, matrix

_FORWARD, _BY_DESTINATION, _BY_SOURCE = range(3)


class NativeNeighbours:
    def __init__(self, context: NativeContext) -> None:
        self._context = context

    def attend(self, neighbours: Neighbours, attention: Attention, tilted: bool) -> Softmax:
        height, width = neighbours.block.num_rows, attention.values.shape[1]
        means, statistics = (
            self._context.empty(height, size, torch.float32) for size in (width, 3 * attention.score.heads)
        )
        tilted_means = self._context.empty(height, width, torch.float32) if tilted else None
        self._run(neighbours, _FORWARD, attention, statistics, None, means, tilted_means)
        return Softmax(means, statistics, tilted_means)

    def gradients(
        self,
        neighbours: Neighbours,
        attention: Attention,
        gradient: Tensor,
        statistics: Tensor,
        *,
        by_source: bool,
    ) -> tuple[Tensor, Tensor]:
        height, direction = neighbours.block.num_rows, _BY_SOURCE if by_source else _BY_DESTINATION
        of_operands = self._context.empty(height, attention.keys.shape[1], torch.float32)
        of_values = self._context.empty(height * by_source, attention.values.shape[1], torch.float32)
        self._run(neighbours, direction, attention, statistics, gradient, of_values, of_operands)
        return of_operands, of_values

    def _run(
        self,
        neighbours: Neighbours,
        direction: int,
        attention: Attention,
        statistics: Tensor,
        gradient: Tensor | None,
        sums: Tensor,
        second: Tensor | None,
    ) -> None:
        operands, block, score, mask = Operands(), neighbours.block, attention.score, attention.dropout
        destinations, sources, width = block.num_rows, block.num_columns, attention.values.shape[1]
        if direction == _BY_SOURCE:
            destinations, sources, mask = sources, destinations, mask and mask.transposed()
        scored = score.heads if score.kind == "additive" else width
        request = requests.ATTEND.pack(
            *operands.neighbours(neighbours),
            *(direction, SCORES.index(score.kind), score.heads, score.slope),
            operands.vector(score.vector, torch.float32, width, "the score's vector"),
            *operands.mask(mask, block),
            mask.survivor_scale if mask else 1.0,
            *operands.matrix(attention.queries, (destinations, scored), "the queries"),
            *operands.matrix(attention.keys, (sources, scored), "the keys"),
            *operands.matrix(attention.values, (sources, width // score.heads * score.heads), "the values"),
            *operands.matrix(statistics, (destinations, 3 * score.heads), "the statistics"),
            *operands.matrix(gradient, (destinations, width), "the gradient"),
            *matrix(sums),
            *((0, 0, 0, 0) if second is None else matrix(second)),
        )
        self._context.run(self._context.library.dgcn_attend, request)

    def maximum(self, neighbours: Neighbours, x: Tensor) -> Tensor:
        operands, block = Operands(), neighbours.block
        out = self._context.empty(block.num_rows, x.shape[1], torch.float32)
        fields = *operands.neighbours(neighbours), *operands.matrix(x, (block.num_columns, x.shape[1]), "the operand")
        self._context.run(self._context.library.dgcn_maximum, requests.MAXIMUM.pack(*fields, *matrix(out)))
        return out

    def sum_ties(self, neighbours: Neighbours, own: Tensor, other: Tensor, terms: Tensor | None) -> Tensor:
        operands, block, width = Operands(), neighbours.block, own.shape[1]
        out = self._context.empty(block.num_rows, width, torch.float32)
        request = requests.SUM_TIES.pack(
            *operands.neighbours(neighbours),
            *operands.matrix(own, (block.num_rows, width), "the rows' values"),
            *operands.matrix(other, (block.num_columns, width), "the columns' values"),
            *operands.matrix(terms, (block.num_columns, width), "the terms"),
            *matrix(out),
        )
        self._context.run(self._context.library.dgcn_sum_ties, request)
        return out
