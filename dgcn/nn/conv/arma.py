"""The convolution by auto-regressive moving averages."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, ReLU, functional, init

from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, or_generic, view_of

_RELU = ReLU()


class ARMAConv(NormalisedLayer):
    """The layer of "Graph Neural Networks with Convolutional ARMA Filters" (Bianchi et al. 2019).

    The mean of several stacks. In each, num_layers times H ← act(D^-1/2 A D^-1/2·H·W + X·V + b), from H = X.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        num_stacks, num_layers: how many stacks there are, and how many steps each takes.
        shared_weights: all steps of a stack after its first W have the same parameters.
        act: the activation, or None.
        dropout: the rate on the X of X·V.
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_stacks: int = 1,
        num_layers: int = 1,
        shared_weights: bool = False,
        act: Callable[[Tensor], Tensor] | None = _RELU,
        dropout: float = 0.0,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(False, False, True, False, **kwargs)
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.num_stacks, self.num_layers, self.shared_weights = num_stacks, num_layers, shared_weights
        self.act, self.dropout = act, dropout
        steps = 1 if shared_weights else num_layers
        self.weight = Parameter(torch.empty(max(1, steps - 1), num_stacks, out_channels, out_channels))
        self.init_weight = Parameter(torch.empty(num_stacks, self.in_channels, out_channels))
        self.root_weight = Parameter(torch.empty(steps, num_stacks, self.in_channels, out_channels))
        self.bias = Parameter(torch.empty(steps, num_stacks, 1, out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.weight, self.init_weight, self.root_weight):
            bound = math.sqrt(6 / sum(weight.shape[-2:]))
            init.uniform_(weight, -bound, bound)
        if self.bias is not None:
            init.zeros_(self.bias)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view = view_of(edge_index, edge_weight)
        stacks = x[None]
        for layer in range(self.num_layers):
            step = 0 if self.shared_weights else layer
            weight = self.weight[max(0, step - 1)] if layer else self.init_weight
            # The stacks lie side by side, so that one product serves them all.
            columns = (stacks @ weight.to(x.dtype)).transpose(0, 1).flatten(1)
            spread = self._aggregate(columns, view, self._operator(view)).unflatten(1, (self.num_stacks, -1))
            root = functional.dropout(x, self.dropout, self.training) @ self.root_weight[step].to(x.dtype)
            stacks = spread.transpose(0, 1) + (root if self.bias is None else root + self.bias[step].to(x.dtype))
            stacks = stacks if self.act is None else self.act(stacks)
        return stacks.mean(0)
