"""Dropout keyed by (seed, epoch, call, original vertex, feature), so that it is the same on every grid."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels import DropoutMask
from dgcn.summa.hop import Slice, row_major


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UsageError(f"a dropout rate lies in [0, 1), not {rate}")
    return rate


def draw_mask(local: Slice, vertices: Tensor, rate: float) -> DropoutMask | None:
    """The next mask of the epoch. A zero rate draws no key."""
    return DropoutMask(rate, local.dropout.draw(), vertices) if rate > 0 else None


def apply_mask(x: Tensor, local: Slice, mask: DropoutMask | None) -> Tensor:
    return x if mask is None else _Dropout.apply(x, local, mask)


def _drop(x: Tensor, local: Slice, mask: DropoutMask) -> Tensor:
    with local.grid.timer.phase("dropout"):
        out = local.kernel.empty(len(x), x.shape[1], x.dtype)
        local.kernel.activate(row_major(x), out, relu=False, mask=mask)
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, local: Slice, mask: DropoutMask) -> Tensor:
        ctx.arguments = local, mask
        return _drop(x, local, mask)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _drop(gradient, *ctx.arguments), None, None
