"""Chains of dense and sparse products in autograd, with bias, ReLU, dropout and their gradients fused in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels import NO_EPILOGUE, Epilogue, row_major
from dgcn.kernels.base import first_order
from dgcn.layout import FEATURE_PANEL_WIDTH
from dgcn.summa.extremes import extreme
from dgcn.summa.flow import MessageFlow
from dgcn.summa.operators import Extreme, Operator
from dgcn.summa.routes import Wire


@dataclass(frozen=True)
class DenseStep:
    """epilogue(x·weightᵀ)."""

    weight: Tensor
    epilogue: Epilogue = NO_EPILOGUE


@dataclass(frozen=True)
class SparseStep:
    """epilogue(operator·x): the SUMMA product, `rows.reduce(block @ columns.gather(x))` tile by tile."""

    flow: MessageFlow
    operator: Operator
    epilogue: Epilogue = NO_EPILOGUE


def run_steps(x: Tensor, steps: Sequence[DenseStep | SparseStep], wire: Wire, *, training: bool) -> Tensor:
    """Apply the steps in order. Each takes the gradient of the ReLU and dropout before it, so the last has none."""
    if steps and (steps[-1].epilogue.relu or steps[-1].epilogue.dropout):
        raise ValueError("a chain cannot end with an activation")
    before = NO_EPILOGUE
    for dense, sparse in _stages(steps):
        stage = _Stage(before, dense, sparse, wire, wire.bits(training), torch.is_grad_enabled())
        parameters = [tensor for step in dense for tensor in (step.weight, step.epilogue.bias)]
        x = _Products.apply(stage, sparse.epilogue.bias if sparse else None, x, *parameters)
        before = (sparse or dense[-1]).epilogue
    return x


def _stages(steps: Sequence[DenseStep | SparseStep]) -> Iterator[tuple[list[DenseStep], SparseStep | None]]:
    """A product that travels in panels comes with the dense steps that feed it. Other steps go alone, which lets
    autograd free each gradient early."""
    waiting: list[DenseStep] = []
    for step in steps:
        if isinstance(step, DenseStep):
            waiting.append(step)
            continue
        if not step.flow.travels_in_panels:
            yield from (([single], None) for single in waiting)
        yield waiting if step.flow.travels_in_panels else [], step
        waiting = []
    yield from (([single], None) for single in waiting)


@dataclass(frozen=True)
class _Stage:
    before: Epilogue
    """The one that made the stage's input."""
    dense: list[DenseStep]
    sparse: SparseStep | None
    wire: Wire
    bits: int
    learns: bool


class _Products(torch.autograd.Function):
    """Any number of dense steps, then at most one sparse step, during whose exchanges the dense ones run.

    Forward, a panel of rows leaves as soon as it is computed. Backward, a panel is used as soon as its sums are back.
    """

    @staticmethod
    def forward(ctx: Any, stage: _Stage, bias: Tensor | None, x: Tensor, *parameters: Tensor) -> Tensor:
        dense, sparse, kernel = stage.dense, stage.sparse, stage.wire.kernel
        # matrices[k] is the input of step k. Only backward needs those between two dense steps whole.
        matrices: list[Any] = [row_major(x) if dense else x]
        for step in dense:
            whole = stage.learns or step is dense[-1]
            matrices.append(kernel.empty(len(x), len(step.weight), x.dtype) if whole else None)

        def produce(rows: slice) -> None:
            panel = matrices[0][rows]
            for step, out in zip(dense, matrices[1:], strict=True):
                with stage.wire.timer.phase("dense product"):
                    panel = kernel.linear(
                        panel, step.weight, step.epilogue.part(rows), None if out is None else out[rows]
                    )

        is_masked = sparse is not None and (dense[-1].epilogue if dense else stage.before).relu
        ctx.stage = stage
        ctx.save_for_backward(*matrices[:-1], matrices[-1] if is_masked else None, *parameters[::2])
        if sparse is None:
            produce(slice(None))
            return matrices[-1]
        feed = produce if dense else None
        return sparse.flow.multiply(matrices[-1], sparse.operator, sparse.epilogue, stage.bits, produce=feed)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stage, saved, gradient = ctx.stage, ctx.saved_tensors, row_major(gradient)
        dense, sparse, kernel, timer = stage.dense, stage.sparse, stage.wire.kernel, stage.wire.timer
        inputs, weights = saved[: len(dense) + 1], saved[len(dense) + 1 :]
        makers = [stage.before, *(step.epilogue for step in dense)]
        # Of x, and then of each dense step's weight and bias.
        wants_bias, *wanted = ctx.needs_input_grad[1:]
        of_bias, of_parameters = None, list[Tensor | None]([None] * 2 * len(dense))
        of_x = kernel.empty(*inputs[0].shape, inputs[0].dtype) if wanted[0] and dense else None

        def consume(sums: Tensor, rows: slice) -> None:
            panel = sums[rows].to(gradient.dtype)
            for index in reversed(range(len(dense))):
                x, first, terms = inputs[index][rows], 2 * index, list[Tensor]()
                with timer.phase("dense product"):
                    if wanted[first + 2]:
                        terms += kernel.linear_gradients(panel, x)
                    elif wanted[first + 1]:
                        terms.append(kernel.weight_gradient(panel, x))
                    for place, term in enumerate(terms, first):
                        of_parameters[place] = term if (total := of_parameters[place]) is None else total.add_(term)
                    if not any(wanted[: first + 1]):  # x and all earlier steps are frozen
                        return
                    out = of_x[rows] if of_x is not None and index == 0 else None
                    panel = kernel.linear(panel, weights[index].t(), makers[index].part(rows).backward(x), out)

        if wants_bias:
            with timer.phase("dense product"):
                of_bias = kernel.column_sum(gradient)
        if sparse is None:
            consume(gradient, slice(None))
        elif any(wanted):
            epilogue, drain = makers[-1].backward(inputs[-1]), consume if dense else None
            sums = sparse.flow.multiply(gradient, sparse.operator, epilogue, stage.bits, transposed=True, consume=drain)
            of_x = of_x if dense else sums
        return None, of_bias, of_x, *of_parameters


class ConstantProducts:
    """Products of the input features, which are the same in every epoch for as long as the features are."""

    def __init__(self, whole: MessageFlow, *, in_place: bool) -> None:
        """In place, the first product takes over the features' memory and leaves them NaN, so that misuse shows."""
        self._whole, self._in_place = whole, in_place
        self._features: Tensor | None = None
        self._version, self._consumed = 0, False
        self._products = WeakKeyDictionary[MessageFlow, dict[Operator | Extreme, Tensor]]()

    def has(self, features: Tensor, operator: Operator | Extreme) -> bool:
        if features is not self._features or features._version != self._version:
            self._features, self._version, self._consumed = features, features._version, False
            self._products.clear()
        return operator in self._products.setdefault(self._whole, {})

    def of(self, features: Tensor, flow: MessageFlow, operator: Operator | Extreme) -> Tensor:
        """Shared, so do not change it. Collective at first use."""
        with torch.inference_mode(False):
            if not self.has(features, operator):
                with self._whole.used_once():
                    self._products[self._whole][operator] = self._compute(features, operator)
            products = self._products.setdefault(flow, {})
            if operator not in products:
                products[operator] = flow.keep(self._products[self._whole][operator])
        return products[operator]

    def _compute(self, features: Tensor, operator: Operator | Extreme) -> Tensor:
        if self._consumed:
            raise UsageError("the features were given up for another layer's product; pass keep_features=True")
        if isinstance(operator, Extreme):
            return extreme(self._whole, features, operator)
        if not self._in_place:
            return self._whole.multiply(features, operator)
        for panel in features.split(FEATURE_PANEL_WIDTH, 1):
            panel.copy_(self._whole.multiply(panel, operator))
        product = features.detach()
        features.data = features.new_full((), torch.nan).expand_as(features)
        self._version, self._consumed = features._version, True
        return product
