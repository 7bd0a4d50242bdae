"""The largest or smallest element over each vertex's sources, in autograd. No value is kept for an edge."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import row_major
from dgcn.kernels.base import first_order
from dgcn.summa.flow import MessageFlow
from dgcn.summa.neighbourhoods import Neighbourhoods
from dgcn.summa.operators import Extreme


def extreme(flow: MessageFlow, x: Tensor, operator: Extreme) -> Tensor:
    """Rows travel exact, since the gradient finds the winners by comparison. Collective."""
    flow.check_rows(x)
    neighbourhoods = flow.neighbourhoods(new_loops=False)
    if operator.aggregation == "max":
        return _Maximum.apply(x.float(), neighbourhoods).to(x.dtype)
    return _Maximum.apply(-x.float(), neighbourhoods).neg().to(x.dtype)


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, neighbourhoods: Neighbourhoods) -> Tensor:
        moves, neighbours = neighbourhoods.exchanges, neighbourhoods.by_destination()
        sources = moves.gather(moves.sources, row_major(x))
        with neighbourhoods.timer.phase("sparse product"):
            largest = neighbourhoods.kernel.on_neighbours.maximum(neighbours, sources)
        out = moves.reduce(moves.destinations, largest, reduction="max")
        lengths = neighbours.block.offsets.diff().float()
        degrees = moves.reduce(moves.destinations, lengths.index_copy(0, neighbours.rows, lengths)[:, None])
        ctx.save_for_backward(sources, out.masked_fill_(degrees == 0, 0))
        ctx.neighbourhoods = neighbourhoods
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Tied edges share the gradient evenly, on whichever ranks they lie."""
        (sources, out), neighbourhoods = ctx.saved_tensors, ctx.neighbourhoods
        moves, kernel, timer = neighbourhoods.exchanges, neighbourhoods.kernel, neighbourhoods.timer
        largest = moves.gather(moves.destinations, out)
        with timer.phase("sparse product"):
            ties = kernel.on_neighbours.sum_ties(neighbourhoods.by_destination(), largest, sources, None)
        # PyG scatters into zeros, and torch's gradient counts that zero as one more tie.
        ties = moves.reduce(moves.destinations, ties).add_(out == 0)
        shares = moves.gather(moves.destinations, torch.div(gradient, ties, out=ties))
        with timer.phase("sparse product"):
            of_sources = kernel.on_neighbours.sum_ties(neighbourhoods.by_source(), sources, largest, shares)
        return moves.reduce(moves.sources, of_sources), None
