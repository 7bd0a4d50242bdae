"""The convolution with an initial residual and an identity mapping."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, init

from dgcn.errors import UsageError
from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, or_generic


class GCN2Conv(NormalisedLayer):
    """The layer of "Simple and Deep Graph Convolutional Networks" (Chen et al. 2020).

    X' = ((1 − alpha)·Â·X + alpha·X₀)·((1 − β)·I + β·W), with β = log(theta / layer + 1) and the Â of `GCNConv`.

    Args:
        channels: the width of the inputs and the output.
        alpha: the share of X₀.
        theta, layer: give β, with layers counted from 1; without them it is 1.
        shared_weights: False gives X₀ a W of its own.
        cached: accepted for PyG's sake; a graph always keeps its normalisation.
        add_self_loops: False leaves out I.
        normalize: False uses A as it is.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x, x_0 `[n, channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, channels]`.
    """

    def __init__(
        self,
        channels: int,
        alpha: float,
        theta: float | None = None,
        layer: int | None = None,
        shared_weights: bool = True,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, normalize, False, **kwargs)
        if (theta is None) != (layer is None) or layer == 0:
            raise UsageError("GCN2Conv takes theta together with layer, which counts from 1")
        self.channels, self.alpha = self._width(channels), alpha
        self.beta = 1.0 if theta is None or layer is None else math.log(theta / layer + 1)
        self.weight1 = Parameter(torch.empty(channels, channels))
        self.weight2 = None if shared_weights else Parameter(torch.empty(channels, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            init.xavier_uniform_(weight)

    @or_generic
    def forward(self, x: Tensor, x_0: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.channels)
        self._check(x_0, self.channels)
        view = self._view(edge_index, edge_weight)
        x = self._aggregate(x, view, self._operator(view))
        identity = torch.eye(self.channels, device=x.device)
        first = identity.lerp(self.weight1, self.beta).t()
        if self.weight2 is None:
            return view.linear(torch.lerp(x, x_0, self.alpha), first)
        second = identity.lerp(self.weight2, self.beta).t()
        return view.linear(x, (1 - self.alpha) * first) + view.linear(x_0, self.alpha * second)

    def extra_repr(self) -> str:
        return f"{self.channels}, alpha={self.alpha}, beta={self.beta:.4g}"
