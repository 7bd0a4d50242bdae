"""Some rows of a matrix, recorded by autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Kernel


def select_rows(x: Tensor, rows: Tensor, kernel: Kernel) -> Tensor:
    """x[rows], for rows without repeats. On a CPU, torch would map fresh pages for it and for its gradient."""
    if x.is_cpu and x.dim() == 2 and x.dtype == torch.float32 and x.layout == torch.strided:
        return _Select.apply(x, rows, kernel)
    return x.index_select(0, rows)


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, kernel: Kernel) -> Tensor:
        ctx.choice = x.shape, rows, kernel
        return kernel.take_rows(x, rows, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, rows, kernel = ctx.choice
        spread = kernel.empty(*shape).zero_()
        kernel.add_rows(spread, rows, gradient, None)
        return spread, None, None
