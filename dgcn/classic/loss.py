"""From outputs whose columns are split over a grid row to a loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.classic.graph import BlockedGraph
from dgcn.classic.matrices import DenseMatrix, even_cuts, span
from dgcn.comm import Communicator


def log_softmax(block: Tensor, row_group: Communicator) -> Tensor:
    """Over the columns of all blocks in the grid row, any of which may have none. Outside autograd."""
    largest = block.amax(1) if block.shape[1] else block.new_full((len(block),), -torch.inf)
    row_group.all_reduce(largest, "max", kind="activations").wait()
    shifted = block - largest[:, None]
    sums = shifted.exp().sum(1)
    row_group.all_reduce(sums, kind="activations").wait()
    return shifted.sub_(sums.log_()[:, None])


class SplitCrossEntropy:
    """The mean cross-entropy over training vertices. A vertex counts on the rank that holds its label's column."""

    def __init__(self, graph: BlockedGraph, labels: Tensor, classes: int, total: int) -> None:
        """`labels` covers this rank's slice, and is −1 for a vertex outside the `total` that train. Collective."""
        grid = graph.summa.grid
        labels = graph.share(labels)
        panel = span(even_cuts(classes, graph.summa.side), grid.column)
        self.row_group = grid.row_group
        self.scale = 1 / total
        self.row_scales = (labels >= 0)[:, None] * self.scale
        rows = ((labels >= panel.start) & (labels < panel.stop)).nonzero().view(-1)
        self.targets = rows, labels[rows] - panel.start

    def __call__(self, logits: DenseMatrix) -> Tensor:
        """This rank's share."""
        return _CrossEntropy.apply(logits.block, self)


def gather_outputs(graph: BlockedGraph, outputs: DenseMatrix) -> Tensor:
    """The whole rows of this rank's slice, recorded by autograd."""
    return _Gather.apply(outputs.block, graph, sum(outputs.columns))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Tensor, loss: SplitCrossEntropy) -> Tensor:
        logs = log_softmax(block, loss.row_group)
        share = logs[loss.targets].sum() * -loss.scale
        gradient = logs.exp_()
        gradient[loss.targets] -= 1
        ctx.save_for_backward(gradient.mul_(loss.row_scales))
        return share

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Tensor, graph: BlockedGraph, width: int) -> Tensor:
        ctx.graph = graph
        return graph.to_slice(graph.matrix(block, width))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.graph.from_slice(gradient).block, None, None
