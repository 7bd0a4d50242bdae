"""Element-wise work that rides on the last pass of a product."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from dgcn.kernels import DropoutMask, Kernel


@dataclass(frozen=True)
class Epilogue:
    """Add `bias`, apply ReLU and dropout, then scale by `gate_scale` where `gate` is positive and zero the rest."""

    bias: Tensor | None = None
    relu: bool = False
    mask: DropoutMask | None = None
    gate: Tensor | None = None
    gate_scale: float = 1.0

    def columns(self, span: slice) -> Epilogue:
        return replace(
            self,
            bias=None if self.bias is None else self.bias[span],
            mask=None if self.mask is None else replace(self.mask, first_feature=self.mask.first_feature + span.start),
            gate=None if self.gate is None else self.gate[:, span],
        )

    def rows(self, span: slice) -> Epilogue:
        return replace(
            self,
            mask=None if self.mask is None else self.mask.rows(span),
            gate=None if self.gate is None else self.gate[span],
        )

    def apply(self, out: Tensor, kernel: Kernel) -> None:
        if self.bias is not None:
            out += self.bias
        if self.relu or self.mask is not None:
            kernel.activate(out, out, relu=self.relu, mask=self.mask)
        if self.gate is not None:
            kernel.relu_backward(out, self.gate, self.gate_scale, out)
