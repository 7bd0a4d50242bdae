"""Losses. Each rank computes its share of the global mean, so the ranks' losses and gradients add up."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Kernel
from dgcn.summa.hop import row_major


def cross_entropy_share(logits: Tensor, labels: Tensor, total: float, kernel: Kernel) -> Tensor:
    """The cross-entropy summed over rows with a non-negative label, divided by `total`."""
    return _CrossEntropy.apply(logits, labels, 1 / total, kernel)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, scale: float, kernel: Kernel) -> Tensor:
        loss, gradient = kernel.cross_entropy(row_major(logits), labels, scale)
        ctx.save_for_backward(gradient)
        return loss * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        # Looking at the value is free on a CPU only.
        unscaled = upstream.device.type == "cpu" and upstream.item() == 1
        return gradient if unscaled else gradient * upstream.to(gradient.dtype), None, None, None
