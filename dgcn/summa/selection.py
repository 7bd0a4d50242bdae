"""Some rows of a matrix, recorded by autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Kernel, row_major


def select_rows(x: Tensor, rows: Tensor, kernel: Kernel) -> Tensor:
    """x[rows], for rows without repeats. Torch would map fresh pages on a CPU, and add with atomics on a GPU."""
    is_matrix = x.dim() == 2 and x.dtype in (torch.float32, torch.bfloat16) and x.layout == torch.strided
    if is_matrix and x.device.type == kernel.device.type:
        return _Select.apply(x, rows, kernel)
    return x.index_select(0, rows)


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, kernel: Kernel) -> Tensor:
        ctx.choice = x.shape, rows, kernel
        return kernel.take_rows(row_major(x), rows, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, rows, kernel = ctx.choice
        if torch.is_grad_enabled():  # for a second derivative
            return gradient.new_zeros(shape).index_add(0, rows, gradient), None, None
        spread = kernel.empty(shape[0], shape[1], gradient.dtype).zero_()
        kernel.add_rows(spread, rows, row_major(gradient), None)
        return spread, None, None
