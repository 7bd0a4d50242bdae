"""Dropout keyed by (seed, epoch, call, original vertex, feature), so that it is the same on every grid."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels import DropoutMask
from dgcn.nn.chain import unwatched
from dgcn.nn.steps import Activation
from dgcn.summa.hop import Slice, row_major


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UsageError(f"a dropout rate lies in [0, 1), not {rate}")
    return rate


def draw_mask(local: Slice, vertices: Tensor, rate: float) -> DropoutMask | None:
    """The next mask of the epoch. A zero rate draws no key."""
    if rate == 0:
        return None
    if in_torch_checkpoint():
        raise UsageError("torch.utils.checkpoint would not replay this model's dropout; build it with recompute=True")
    return DropoutMask(rate, local.dropout.draw(), vertices)


def in_torch_checkpoint() -> bool:
    """Whether torch will run the calling code twice, or is doing so. It rewinds only its own generators."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def activate(x: Tensor, local: Slice, mask: DropoutMask | None, *, relu: bool) -> Tensor:
    """ReLU and dropout in one pass, which keeps no mask for backward."""
    if mask is None and not relu:
        return x
    with unwatched():
        return _Activate.apply(x, local, mask, relu)


def _activated(x: Tensor, local: Slice, mask: DropoutMask | None, relu: bool) -> Tensor:
    with local.grid.timer.phase("dropout"):
        out = local.kernel.empty(len(x), x.shape[1], x.dtype)
        local.kernel.activate(row_major(x), out, relu=relu, mask=mask)
    return out


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, local: Slice, mask: DropoutMask | None, relu: bool) -> Tensor:
        out = _activated(x, local, mask, relu)
        ctx.save_for_backward(out if relu else None)
        ctx.local, ctx.mask = local, mask
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (activated,), local = ctx.saved_tensors, ctx.local
        if activated is None:
            return _activated(gradient, local, ctx.mask, False), None, None, None
        with local.grid.timer.phase("dropout"):
            out = local.kernel.empty(len(gradient), gradient.shape[1], gradient.dtype)
            local.kernel.relu_backward(row_major(gradient), activated, Activation(ctx.mask).scale, out)
        return out, None, None, None
