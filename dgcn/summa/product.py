"""Chains of dense and sparse products in autograd, with bias, shortcuts, ReLU, dropout and their gradients fused in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from dgcn.summa.normalisation import Normalise
from dgcn.summa.operators import Extreme, Operator
from dgcn.summa.routes import Wire
from dgcn.summa.steps import DenseStep, NormStep, RootStep, SparseStep, Step


def run_steps(
    x: Tensor, steps: Sequence[Step], wire: Wire, *, training: bool, shortcut: Tensor | None = None
) -> Tensor:
    """Apply the steps in order. A product leaves the gradient of its ReLU and dropout to the products after it."""
    before = NO_EPILOGUE
    for group in _groups(steps, shortcut is not None):
        last = group[-1]
        if isinstance(last, NormStep):
            _require_finished(before)
            x, shortcut = Normalise.apply(last, wire, x, last.weight, last.bias)
        elif isinstance(last, RootStep):
            passed, shortcut = _Root.apply(last.flow, before, x, last.weight, shortcut)
            x = passed if x.requires_grad else x
        else:
            dense = [step for step in group if isinstance(step, DenseStep)]
            sparse = last if isinstance(last, SparseStep) else None
            stage = _Stage(before, dense, sparse, wire, wire.bits(training), torch.is_grad_enabled())
            parameters = [tensor for step in dense for tensor in (step.weight, step.epilogue.bias)]
            addend, shortcut = (shortcut, None) if last.joins else (None, shortcut)
            x = _Products.apply(stage, addend, sparse.epilogue.bias if sparse else None, x, *parameters)
            before = last.epilogue
    _require_finished(before)
    return x


def _require_finished(epilogue: Epilogue) -> None:
    if epilogue.relu or epilogue.dropout:
        raise ValueError("a product with an activation must be followed by another")


def _groups(steps: Sequence[Step], has_shortcut: bool) -> Iterator[Sequence[Step]]:
    """A product that travels in panels comes with the dense steps that feed it. Other steps go alone, which lets
    autograd free each gradient early. Only a group's last step can join a shortcut."""
    waiting: list[Step] = []
    for step in steps:
        joins = has_shortcut and isinstance(step, DenseStep | SparseStep) and step.joins
        has_shortcut = isinstance(step, RootStep | NormStep) or (has_shortcut and not joins)
        if isinstance(step, DenseStep) and not joins:
            waiting.append(step)
        elif isinstance(step, SparseStep) and step.flow.travels_in_panels:
            yield [*waiting, step]
            waiting = []
        else:
            yield from ([single] for single in (*waiting, step))
            waiting = []
    yield from ([single] for single in waiting)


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
    def forward(
        ctx: Any, stage: _Stage, addend: Tensor | None, bias: Tensor | None, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        dense, sparse, kernel = stage.dense, stage.sparse, stage.wire.kernel
        epilogues = [step.epilogue for step in (*dense, sparse) if step is not None]
        if addend is not None:
            epilogues[-1] = replace(epilogues[-1], addend=addend)
        # matrices[k] is the input of step k. Only backward needs those between two dense steps whole.
        matrices: list[Any] = [row_major(x) if dense else x]
        for step in dense:
            whole = stage.learns or step is dense[-1]
            matrices.append(kernel.empty(len(x), len(step.weight), x.dtype) if whole else None)

        def produce(rows: slice) -> None:
            panel = matrices[0][rows]
            for step, epilogue, out in zip(dense, epilogues, matrices[1:], strict=False):
                with stage.wire.timer.phase("dense product"):
                    panel = kernel.linear(panel, step.weight, epilogue.part(rows), None if out is None else out[rows])

        is_masked = sparse is not None and (dense[-1].epilogue if dense else stage.before).relu
        ctx.stage = stage
        ctx.save_for_backward(*matrices[:-1], matrices[-1] if is_masked else None, *parameters[::2])
        if sparse is None:
            produce(slice(None))
            return matrices[-1]
        feed = produce if dense else None
        return sparse.flow.multiply(matrices[-1], sparse.operator, epilogues[-1], stage.bits, produce=feed)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stage, saved, gradient = ctx.stage, ctx.saved_tensors, row_major(gradient)
        dense, sparse, kernel, timer = stage.dense, stage.sparse, stage.wire.kernel, stage.wire.timer
        inputs, weights = saved[: len(dense) + 1], saved[len(dense) + 1 :]
        makers = [stage.before, *(step.epilogue for step in dense)]
        # Of x, and then of each dense step's weight and bias.
        wants_addend, wants_bias, *wanted = ctx.needs_input_grad[1:]
        of_bias, of_parameters = None, list[Tensor | None]([None] * 2 * len(dense))
        of_x = kernel.empty(*inputs[0].shape, inputs[0].dtype) if wanted[0] and dense else None

        def consume(sums: Tensor, rows: slice) -> None:
            panel = sums[rows]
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
        return None, gradient if wants_addend else None, of_bias, of_x, *of_parameters


class _Root(torch.autograd.Function):
    """Gives x for the products, and the shortcut with x's term. Backward adds that term's gradient to the products'."""

    @staticmethod
    def forward(
        ctx: Any, flow: MessageFlow, before: Epilogue, x: Tensor, weight: Tensor, shortcut: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        wire = flow.adjacency.wire
        flow.check_rows(x)
        if not before.relu:  # Backward could not repeat dropout alone on the kept rows, or before the addend.
            _require_finished(before)
        with wire.timer.phase("dense product"):
            own = row_major(flow.keep(x))
            term = wire.kernel.linear(own, weight, Epilogue(addend=shortcut))
        ctx.flow, ctx.before = flow, before
        ctx.save_for_backward(own, weight)
        ctx.set_materialize_grads(False)
        return x, term

    @staticmethod
    @first_order
    def backward(ctx: Any, of_x: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (own, weight), flow, gradient = ctx.saved_tensors, ctx.flow, row_major(gradient)
        wants_x, wants_weight, wants_shortcut = ctx.needs_input_grad[2:]
        kernel, before = flow.adjacency.wire.kernel, ctx.before
        with flow.adjacency.wire.timer.phase("dense product"):
            of_weight = kernel.weight_gradient(gradient, own) if wants_weight else None
            if wants_x and flow.kept is None:
                of_x = kernel.linear(gradient, weight.t(), replace(before.backward(own), addend=of_x))
            elif wants_x:
                kernel.add_rows(of_x, flow.kept, kernel.linear(gradient, weight.t(), before.backward(own)), None)
        return None, None, of_x, of_weight, gradient if wants_shortcut else None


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
        adjacency, in_place = self._whole.adjacency, self._in_place and not isinstance(operator, Extreme)

        def make() -> Tensor:
            if isinstance(operator, Extreme):
                return extreme(self._whole, features, operator)
            if not in_place:
                return self._whole.multiply(features, operator)
            for panel in features.split(FEATURE_PANEL_WIDTH, 1):
                panel.copy_(self._whole.multiply(panel, operator))
            return features.detach()

        def room() -> Tensor:
            if in_place and features.is_contiguous():
                return features.detach()
            return adjacency.wire.kernel.empty(len(features), features.shape[1], features.dtype)

        if adjacency.cache is None:
            product = make()
        else:
            product = adjacency.cache.constant((features, operator, in_place, *adjacency.particulars()), room, make)
        if in_place:
            features.data = features.new_full((), torch.nan).expand_as(features)
            self._version, self._consumed = features._version, True
        return product
