"""The graph convolution on blocked activations, with the gradient equations of CAGNET's paper."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.classic.graph import BlockedGraph
from dgcn.classic.matrices import DenseMatrix, even_cuts, span
from dgcn.kernels import DropoutMask, Epilogue


def convolve(
    graph: BlockedGraph, x: DenseMatrix, weight: Tensor, bias: Tensor | None, activation: Epilogue
) -> DenseMatrix:
    """dropout(relu((Â·X)·Wᵀ + b)), recorded by autograd. The ranks' gradients of W and b add up to the whole."""
    return graph.matrix(_Convolution.apply(x.block, weight, bias, graph, activation), len(weight))


def dropout_mask(graph: BlockedGraph, width: int, rate: float, key: Tensor) -> DropoutMask:
    """This rank's block of the mask that the stationary schedule makes from the same key."""
    panel = span(even_cuts(width, graph.summa.side), graph.summa.grid.column)
    return DropoutMask(rate, key, graph.origins, panel.start)


def activate(graph: BlockedGraph, block: Tensor, activation: Epilogue) -> Tensor:
    """Outside autograd."""
    if not activation:
        return block
    with graph.summa.grid.timer.phase("activation"):
        out = graph.summa.kernel.empty(*block.shape)
        graph.summa.kernel.activate(block, out, activation)
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Tensor, weight: Tensor, bias: Tensor | None, graph: BlockedGraph, activation: Epilogue
    ) -> Tensor:
        summa = graph.summa
        z = summa.replicated_product(graph.propagate(graph.matrix(block, weight.shape[1])), weight.t())
        if bias is not None:
            with summa.grid.timer.phase("dense product"):
                z.block.add_(bias[span(z.columns, summa.grid.column)])
        out = activate(graph, z.block, activation)
        ctx.save_for_backward(block, weight, out if activation.relu else None)
        ctx.graph, ctx.activation = graph, activation
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        block, weight, rectified = ctx.saved_tensors
        graph, (outputs, inputs) = ctx.graph, weight.shape
        summa, grid = graph.summa, graph.summa.grid
        g = graph.matrix(activate(graph, upstream.contiguous(), ctx.activation.backward(rectified)), outputs)
        x, panel = graph.matrix(block, inputs), span(g.columns, grid.column)

        # Both gradients come from one sparse product: dX = (Âᵀ·G)·W and dWᵀ = Xᵀ·(Âᵀ·G).
        spread = graph.propagate(g, transposed=True)
        x_gradient = summa.replicated_product(spread, weight).block if ctx.needs_input_grad[0] else None
        own_block = summa.dense_product(summa.transpose(x), spread).block
        with grid.timer.phase("dense product"):
            weight_gradient, bias_gradient = torch.zeros_like(weight), None
            weight_gradient[panel, span(x.columns, grid.row)] = own_block.t()
            if ctx.needs_input_grad[2]:
                bias_gradient = weight.new_zeros(outputs)
                bias_gradient[panel] = summa.kernel.column_sum(g.block)
        return x_gradient, weight_gradient, bias_gradient, None, None
