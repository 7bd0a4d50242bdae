"""Norm, ReLU and dropout as one step in autograd, whose backward also takes in the gradient of a shortcut."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.comm import Communicator
from dgcn.errors import UsageError
from dgcn.kernels import Kernel, Norm, row_major
from dgcn.kernels.base import first_order
from dgcn.summa.routes import Wire
from dgcn.summa.steps import NormStep


class Normalise(torch.autograd.Function):
    """Gives the step's result, and the rows of x that any shortcut takes."""

    @staticmethod
    def forward(
        ctx: Any, step: NormStep, wire: Wire, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        kernel, rows, moments = wire.kernel, row_major(x), None
        ctx.step, ctx.wire, ctx.count = step, wire, None
        with wire.timer.phase(_phase(step)):
            if step.batch is not None:
                moments, ctx.count = _moments(rows, *step.batch, kernel)
            if weight is None or bias is None:
                kernel.activate(rows, out := kernel.empty(len(x), x.shape[1], x.dtype), step.activation)
                ctx.save_for_backward(out if step.activation.relu else None, None, None, None)
            else:
                out = kernel.normalise(rows, Norm(weight, bias, step.eps, moments), step.activation)
                ctx.save_for_backward(rows, weight, bias, moments)
            return out, None if step.shortcut is None else step.shortcut.keep(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor, of_shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        step, kernel, (x, weight, bias, moments) = ctx.step, ctx.wire.kernel, ctx.saved_tensors
        gradient, activation, shares = row_major(gradient), step.activation, [None, None]
        out = kernel.empty(*gradient.shape, gradient.dtype) if ctx.needs_input_grad[2] else None
        kept = None if step.shortcut is None else step.shortcut.kept
        # Only a norm or a ReLU's mask comes before the addend, which must have every row.
        rides = kept is None and (weight is not None or activation.relu)
        addend = row_major(of_shortcut) if rides and of_shortcut is not None else None
        with ctx.wire.timer.phase(_phase(step)):
            if weight is None:
                kernel.activate(gradient, out, replace(activation.backward(x), addend=addend))
            else:
                operands, means = (gradient, x, Norm(weight, bias, step.eps, moments), activation), None
                if ctx.count is not None and out is not None:
                    means = (kernel.norm_gradients(*operands) / ctx.count).float()
                    step.batch[1].all_reduce(means, kind="activations").wait()
                # The parameters get this rank's share, like all others.
                shares = kernel.norm_gradients(*operands, out, means, addend)
            if not (rides or of_shortcut is None or out is None):
                kernel.add_rows(out, kept, row_major(of_shortcut), None)
        return (
            None,
            None,
            out,
            *(share if need else None for share, need in zip(shares, ctx.needs_input_grad[3:], strict=True)),
        )


def _phase(step: NormStep) -> str:
    return "dropout" if step.weight is None else "normalisation"


def _moments(x: Tensor, module: nn.BatchNorm1d, world: Communicator, kernel: Kernel) -> tuple[Tensor, Tensor | None]:
    """The running mean and variance; or in training those of all ranks' rows, and the number of rows."""
    assert module.running_mean is not None and module.running_var is not None and module.momentum is not None
    assert module.num_batches_tracked is not None
    if not module.training:
        return torch.stack([module.running_mean, module.running_var]), None
    sums = kernel.column_moments(x)
    sums = torch.cat([torch.full_like(sums[:1], len(x)), sums])
    world.all_reduce(sums, kind="activations").wait()
    count = sums[0, 0]
    if x.is_cpu and count < 2:
        raise UsageError("batch norm needs at least two vertices to train on")
    mean = sums[1] / count
    variance = (sums[2] / count - mean.square()).clamp(min=0)
    module.num_batches_tracked += 1
    module.running_mean.lerp_(mean.float(), module.momentum)
    module.running_var.lerp_((variance * count / (count - 1)).float(), module.momentum)
    return torch.stack([mean, variance]).float(), count
