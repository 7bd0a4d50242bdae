"""PowerSGD: one step of subspace iteration on the sum of the ranks' matrices."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.reducers.compressor import CompressionContext, Result, Sparing, bounded
from dgcn.reducers.wire import Rounds, Sum, sum_in_two_hops


def _sum_factor(factor: Tensor, context: CompressionContext, preliminary: bool) -> Rounds[Tensor]:
    # gloo's ring would cut these few kilobytes into 4(W − 1) messages, whose headers add a third on four ranks.
    if context.transport == "gloo" and context.size > 2:
        return (yield from sum_in_two_hops(factor, context.size, preliminary))
    return (yield Sum(factor, preliminary))


@dataclass
class LowRank(Sparing):
    rank: int = bounded(4, least=1)
    """Of the approximation, not of the process."""
    warm_start: bool = True

    error_feedback = True
    spreads_non_finite = True

    def accepts(self, shape: torch.Size) -> bool:
        return len(shape) > 1 and super().accepts(shape)

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        # The factors are held transposed, one vector in each row, which is the faster way round for thin products.
        matrix = x.view(len(x), -1)
        query = self._query(min(self.rank, *matrix.shape), matrix.shape[1], context)
        left = yield from _sum_factor(query @ matrix.T, context, preliminary=True)
        # In float64, so that rounding hides how each rank's LAPACK happened to order its sums.
        left = torch.linalg.qr(left.T.double()).Q.T.float().contiguous()
        own = left @ matrix
        right = yield from _sum_factor(own, context, preliminary=False)
        if self.warm_start:
            context.state["query"] = right.clone()
        output = torch.empty_like(matrix) if context.output is None else context.output.view(matrix.shape)
        total = torch.mul(left.T, right, out=output) if len(left) == 1 else torch.mm(left.T, right, out=output)
        return Result(total, matrix.addmm_(left.T, own, alpha=-1))

    def _query(self, rows: int, columns: int, context: CompressionContext) -> Tensor:
        fresh = torch.randn(rows, columns, generator=context.shared_generator()).to(context.device, non_blocking=True)
        kept = context.state.get("query")
        if kept is None or kept.shape != fresh.shape:
            return fresh
        # A vector that has collapsed to zero would stay there; one that kept the gradient's size would square it.
        sizes = kept.abs().amax(1, keepdim=True)
        return torch.where(sizes > 0, kept / sizes, fresh)
