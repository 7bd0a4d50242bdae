"""Chains of dense and sparse products, with bias, ReLU, dropout and their gradients fused into the products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dgcn.nn.pipeline import Pipeline
from dgcn.nn.steps import Activation, Dense, Sparse, gate_of
from dgcn.summa.hop import Slice, row_major
from dgcn.summa.wire import Wire

unwatched = torch._C.DisableTorchFunction
"""Hides the library's own operations from the mode that watches a converted model."""


def run_chain(x: Tensor, steps: Sequence[Dense | Sparse], *, training: bool) -> Tensor:
    """Apply the steps in order. An activation's gradient is taken by the step after it, so the last has none."""
    if steps and steps[-1].activation is not None:
        raise ValueError("a chain cannot end with an activation")
    before: Activation | None = None
    with unwatched():
        for feeders, step in _stages(steps):
            if isinstance(step, Dense):
                x = _DenseStep.apply(x, step.weight, step.bias, step, before)
            elif feeders:
                x = Pipeline(before, feeders, step, step.hop.wire(training=training)).run(x)
            elif step.bias is None and step.activation is None and before is None:
                x = step.hop.propagate(x, step.operator, training=training)
            else:
                x = _SparseStep.apply(x, step.bias, step, before, step.hop.wire(training=training))
            before = step.activation
    return x


def dense(x: Tensor, local: Slice, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias on the graph's kernel."""
    return run_chain(x, [Dense(local, weight, bias)], training=False)


def _stages(steps: Sequence[Dense | Sparse]) -> Iterator[tuple[list[Dense], Dense | Sparse]]:
    """Each step alone, except that a product that travels in panels comes with the dense steps that feed it."""
    waiting: list[Dense] = []
    for step in steps:
        if isinstance(step, Dense):
            waiting.append(step)
            continue
        if step.hop.travels_in_panels:
            yield waiting, step
        else:
            yield from (([], single) for single in waiting)
            yield [], step
        waiting = []
    yield from (([], single) for single in waiting)


class _DenseStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, step: Dense, before: Activation | None
    ) -> Tensor:
        x = row_major(x)
        ctx.save_for_backward(x, weight)
        ctx.step, ctx.before = step, before
        return step.apply(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *ctx.step.gradients(row_major(gradient), x, weight, ctx.before, ctx.needs_input_grad), None, None


class _SparseStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, step: Sparse, before: Activation | None, wire: Wire
    ) -> Tensor:
        ctx.save_for_backward(None if before is None else x)
        ctx.step, ctx.before, ctx.wire = step, before, wire
        return step.hop.multiply(x, step.operator, wire, step.epilogue)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        step, gradient = ctx.step, row_major(gradient)
        of_x, of_bias = None, step.bias_gradient(gradient) if ctx.needs_input_grad[1] else None
        if ctx.needs_input_grad[0]:
            gate = gate_of(ctx.before, *ctx.saved_tensors)
            of_x = step.hop.multiply(gradient, step.operator, ctx.wire, gate, transposed=True)
        return of_x, of_bias, None, None, None
