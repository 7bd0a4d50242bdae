"""The steps of a fused chain: dense and sparse products, each with its bias and activation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dgcn.kernels import DropoutMask
from dgcn.summa.epilogue import Epilogue
from dgcn.summa.hop import Hop, Slice
from dgcn.summa.operators import Operator

_ALL = slice(None)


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

    def apply(self, x: Tensor, rows: slice = _ALL, out: Tensor | None = None) -> Tensor:
        """`x` holds only `rows` of the step's input."""
        mask = None if self.activation is None else self.activation.mask
        mask = mask if mask is None or rows is _ALL else mask.rows(rows)
        with self.local.grid.timer.phase("dense product"):
            return self.local.kernel.linear(x, self.weight, self.bias, relu=bool(self.activation), mask=mask, out=out)

    def gradients(
        self,
        gradient: Tensor,
        x: Tensor,
        weight: Tensor,
        before: Activation | None,
        wanted: Sequence[bool],
        out: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Those `wanted` of x (through the activation `before` it, into `out`), the weight and the bias."""
        kernel = self.local.kernel
        of_x = of_weight = of_bias = None
        with self.local.grid.timer.phase("dense product"):
            if wanted[2]:
                of_weight, of_bias = kernel.linear_gradients(gradient, x)
            elif wanted[1]:
                of_weight = kernel.weight_gradient(gradient, x)
            if wanted[0]:
                gate = gate_of(before, x)
                of_x = kernel.linear(gradient, weight.t(), gate=gate.gate, gate_scale=gate.gate_scale, out=out)
        return of_x, of_weight, of_bias


@dataclass(frozen=True)
class Sparse:
    hop: Hop
    operator: Operator
    bias: Tensor | None = None
    activation: Activation | None = None

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.bias) if self.activation is None else Epilogue(self.bias, True, self.activation.mask)

    def bias_gradient(self, gradient: Tensor) -> Tensor:
        with self.hop.local.grid.timer.phase("dense product"):
            return self.hop.local.kernel.column_sum(gradient)


def gate_of(activation: Activation | None, activated: Tensor | None) -> Epilogue:
    """The activation's gradient. A dropped element is zero like a rectified one, so the output says where it passes."""
    return Epilogue() if activation is None else Epilogue(gate=activated, gate_scale=activation.scale)
