"""Dropout keyed by (seed, epoch, call, original vertex, feature), so that it is the same on every grid."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.graph import Graph, GraphView
from dgcn.kernels import Epilogue, row_major
from dgcn.summa import unwatched


def activate(x: Tensor, view: GraphView, origins: Tensor, rate: float, *, relu: bool) -> Tensor:
    """ReLU and dropout in one pass, which keeps no mask for backward. The rows of `x` are the vertices `origins`."""
    epilogue = Epilogue(relu=relu, dropout=view.dropout_mask(origins, rate))
    with unwatched():
        return _Activate.apply(x, view.graph, epilogue) if epilogue else x


def _activated(x: Tensor, graph: Graph, epilogue: Epilogue) -> Tensor:
    with graph.grid.timer.phase("dropout"):
        out = graph.kernel.empty(len(x), x.shape[1], x.dtype)
        graph.kernel.activate(row_major(x), out, epilogue)
    return out


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: Graph, epilogue: Epilogue) -> Tensor:
        out = _activated(x, graph, epilogue)
        ctx.save_for_backward(out if epilogue.relu else None)
        ctx.graph, ctx.epilogue = graph, epilogue
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _activated(gradient, ctx.graph, ctx.epilogue.backward(*ctx.saved_tensors)), None, None
