"""`--model mlp`: what the features give without the graph."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from dgcn.graph import GraphView
from dgcn.nn.layer import apply_linear
from dgcn.nn.models import Stack


class Perceptron(Stack):
    """A stack whose layers are linear, so that it has the norms and residual blocks of the models beside it."""

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        return nn.Linear(in_channels, out_channels, **kwargs)

    def _convolve(self, index: int, x: Tensor, view: GraphView) -> Tensor:
        return apply_linear(self.convs[index], x, view)

    def _prunable(self) -> tuple[int, bool]:
        return 0, False
