"""Chains of dense and sparse products, with bias, ReLU, dropout and their gradients fused into the products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import DropoutMask
from dgcn.summa.epilogue import Epilogue
from dgcn.summa.hop import Hop, Slice, row_major
from dgcn.summa.operators import Operator
from dgcn.summa.wire import Wire

unwatched = torch._C.DisableTorchFunction
"""Hides the library's own operations from the mode that watches a converted model."""


@dataclass(frozen=True)
class Activation:
    """ReLU, then dropout."""

    mask: DropoutMask | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.mask is None else 1 / (1 - self.mask.rate)


@dataclass(frozen=True)
class Dense:
    local: Slice
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class Sparse:
    hop: Hop
    operator: Operator
    bias: Tensor | None = None
    activation: Activation | None = None


def run_chain(x: Tensor, steps: Sequence[Dense | Sparse], *, training: bool) -> Tensor:
    """Apply the steps in order. An activation's gradient is taken by the step after it, so the last has none."""
    if steps and steps[-1].activation is not None:
        raise ValueError("a chain cannot end with an activation")
    before: Activation | None = None
    with unwatched():
        for step in steps:
            if isinstance(step, Dense):
                x = _DenseStep.apply(x, step.weight, step.bias, step, before)
            elif step.bias is None and step.activation is None and before is None:
                x = step.hop.propagate(x, step.operator, training=training)
            else:
                x = _SparseStep.apply(x, step.bias, step, before, step.hop.wire(training=training))
            before = step.activation
    return x


def dense(x: Tensor, local: Slice, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias on the graph's kernel."""
    return run_chain(x, [Dense(local, weight, bias)], training=False)


def _activation_options(activation: Activation | None) -> dict[str, Any]:
    return {} if activation is None else {"relu": True, "mask": activation.mask}


def _gate_options(before: Activation | None, activated: Tensor) -> dict[str, Any]:
    # A dropped element is zero like a rectified one, so the output alone says where gradients pass.
    return {} if before is None else {"gate": activated, "gate_scale": before.scale}


class _DenseStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, step: Dense, before: Activation | None
    ) -> Tensor:
        x = row_major(x)
        ctx.save_for_backward(x, weight)
        ctx.step, ctx.before = step, before
        with step.local.grid.timer.phase("dense product"):
            return step.local.kernel.linear(x, weight, bias, **_activation_options(step.activation))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        local, gradient = ctx.step.local, row_major(gradient)
        x_gradient = weight_gradient = bias_gradient = None
        with local.grid.timer.phase("dense product"):
            if ctx.needs_input_grad[2]:
                weight_gradient, bias_gradient = local.kernel.linear_gradients(gradient, x)
            elif ctx.needs_input_grad[1]:
                weight_gradient = local.kernel.weight_gradient(gradient, x)
            if ctx.needs_input_grad[0]:
                x_gradient = local.kernel.linear(gradient, weight.t(), **_gate_options(ctx.before, x))
        return x_gradient, weight_gradient, bias_gradient, None, None


class _SparseStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, step: Sparse, before: Activation | None, wire: Wire
    ) -> Tensor:
        ctx.save_for_backward(None if before is None else x)
        ctx.step, ctx.before, ctx.wire = step, before, wire
        return step.hop.multiply(x, step.operator, wire, Epilogue(bias, **_activation_options(step.activation)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hop, gradient = ctx.step.hop, row_major(gradient)
        x_gradient = bias_gradient = None
        if ctx.needs_input_grad[1]:
            with hop.local.grid.timer.phase("dense product"):
                bias_gradient = hop.local.kernel.column_sum(gradient)
        if ctx.needs_input_grad[0]:
            epilogue = Epilogue(**_gate_options(ctx.before, *ctx.saved_tensors))
            x_gradient = hop.multiply(gradient, ctx.step.operator, ctx.wire, epilogue, transposed=True)
        return x_gradient, bias_gradient, None, None, None
