"""The steps of a fused chain.

A shortcut takes each output's own row of a step's input past the products, and is added to the next step that `joins`
it, before that step's ReLU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from dgcn.comm import Communicator
from dgcn.kernels import NO_EPILOGUE, Epilogue
from dgcn.summa.flow import MessageFlow
from dgcn.summa.operators import Operator


@dataclass(frozen=True)
class DenseStep:
    """epilogue(x·weightᵀ)."""

    weight: Tensor
    epilogue: Epilogue = NO_EPILOGUE
    joins: bool = False


@dataclass(frozen=True)
class SparseStep:
    """epilogue(operator·x): the SUMMA product, `rows.reduce(block @ columns.gather(x))` tile by tile."""

    flow: MessageFlow
    operator: Operator
    epilogue: Epilogue = NO_EPILOGUE
    joins: bool = False


@dataclass(frozen=True)
class RootStep:
    """Leaves x as it is, and adds x·weightᵀ to the shortcut."""

    flow: MessageFlow
    weight: Tensor


@dataclass(frozen=True)
class NormStep:
    """activation(norm(x)), where the activation has only ReLU and dropout. Without a weight there is no norm."""

    activation: Epilogue
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    batch: tuple[nn.BatchNorm1d, Communicator] | None = None
    """For batch norm: what keeps the running statistics, and the ranks whose rows are the batch."""
    shortcut: MessageFlow | None = None
    """Starts a shortcut with x itself, to the outputs of this flow."""


Step = DenseStep | SparseStep | RootStep | NormStep


def parameters_of(step: Step) -> tuple[Tensor | None, Tensor | None]:
    """Its weight and its bias."""
    return getattr(step, "weight", None), getattr(getattr(step, "epilogue", step), "bias", None)


def with_parameters(step: Step, change: Callable[[Tensor], Tensor]) -> Step:
    """The step with each of its learned tensors changed."""

    def changed(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else change(tensor)

    if isinstance(step, NormStep):
        return replace(step, weight=changed(step.weight), bias=changed(step.bias))
    if isinstance(step, DenseStep | SparseStep):
        step = replace(step, epilogue=replace(step.epilogue, bias=changed(step.epilogue.bias)))
    return step if isinstance(step, SparseStep) else replace(step, weight=change(step.weight))
