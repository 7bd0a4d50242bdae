"""The topology adaptive convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList, Parameter, init

from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, apply_linear, or_generic, reset_children, view_of, with_bias


class TAGConv(NormalisedLayer):
    """The layer of "Topology Adaptive Graph Convolutional Networks" (Du et al. 2017).

    X' = Σₖ (D^-1/2 A D^-1/2)ᵏ·X·Wₖᵀ + b, for k from 0 to K.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        K: the number of hops.
        bias: False leaves out b.
        normalize: False uses A as it is.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, out_channels]`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, K: int = 3, bias: bool = True, normalize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(False, False, normalize, False, **kwargs)
        self.in_channels, self.out_channels, self.K = self._width(in_channels), out_channels, K
        self.lins = ModuleList(Linear(self.in_channels, out_channels, bias=False) for _ in range(K + 1))
        self.bias = Parameter(torch.zeros(out_channels)) if bias else None

    def reset_parameters(self) -> None:
        reset_children(self)
        if self.bias is not None:
            init.zeros_(self.bias)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view = view_of(edge_index, edge_weight)
        terms = map(apply_linear, self.lins, self._hops(x, view), [view] * len(self.lins))
        return with_bias(sum(terms, next(terms)), self.bias)
