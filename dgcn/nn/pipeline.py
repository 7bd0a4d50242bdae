"""Dense steps and the sparse step after them as one operation, so that the dense ones run while rows travel.

Forward, a panel of rows leaves as soon as it is computed. Backward, a panel is used as soon as its sums are back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dgcn.nn.steps import Activation, Dense, Sparse, gate_of
from dgcn.summa.hop import row_major
from dgcn.summa.wire import Wire


@dataclass(frozen=True)
class Pipeline:
    before: Activation | None
    """The one that made the input."""
    steps: Sequence[Dense]
    product: Sparse
    wire: Wire

    def run(self, x: Tensor) -> Tensor:
        parameters = [tensor for step in self.steps for tensor in (step.weight, step.bias)]
        return _Pipelined.apply(self, torch.is_grad_enabled(), self.product.bias, x, *parameters)


class _Pipelined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, line: Pipeline, learns: bool, bias: Tensor | None, x: Tensor, *parameters: Tensor) -> Tensor:
        steps, product, x = line.steps, line.product, row_major(x)

        def room_for(step: Dense) -> Tensor:
            return step.local.kernel.empty(len(x), len(step.weight), x.dtype)

        hidden, operand = [room_for(step) if learns else None for step in steps[:-1]], room_for(steps[-1])

        def produce(rows: slice) -> None:
            panel = x[rows]
            for step, result in zip(steps, (*hidden, operand), strict=True):
                panel = step.apply(panel, rows, None if result is None else result[rows])

        ctx.line = line
        ctx.save_for_backward(x, *hidden, operand if steps[-1].activation else None, *parameters[::2])
        return product.hop.multiply(operand, product.operator, line.wire, product.epilogue, produce=produce)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        line, saved, gradient = ctx.line, ctx.saved_tensors, row_major(gradient)
        steps, product = line.steps, line.product
        inputs, weights = saved[: len(steps) + 1], saved[len(steps) + 1 :]
        activations = [line.before, *(step.activation for step in steps)]
        wants_bias, *wanted = ctx.needs_input_grad[2:]
        totals: list[Tensor | None] = [None] * (2 * len(steps))
        of_x = steps[0].local.kernel.empty(*inputs[0].shape, inputs[0].dtype) if wanted[0] else None

        def consume(sums: Tensor, rows: slice) -> None:
            panel: Tensor | None = sums[rows].to(gradient.dtype)
            for index in reversed(range(len(steps))):
                if panel is None:  # all earlier steps are frozen
                    return
                first = 2 * index
                needs = any(wanted[: first + 1]), *wanted[first + 1 : first + 3]
                out = of_x[rows] if of_x is not None and index == 0 else None
                panel, *terms = steps[index].gradients(
                    panel, inputs[index][rows], weights[index], activations[index], needs, out
                )
                for place, term in enumerate(terms, first):
                    totals[place] = term if (total := totals[place]) is None else total.add_(term)

        if any(wanted):
            gate = gate_of(activations[-1], inputs[-1])
            product.hop.multiply(gradient, product.operator, line.wire, gate, transposed=True, consume=consume)
        return None, None, product.bias_gradient(gradient) if wants_bias else None, of_x, *totals
