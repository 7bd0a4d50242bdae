"""The layer of LightGCN."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, or_generic, view_of


class LGConv(NormalisedLayer):
    """The layer of "LightGCN: Simplifying and Powering Graph Convolution Network for Recommendation" (He et al. 2020).

    X' = D^-1/2 A D^-1/2·X, with no added loops.

    Args:
        normalize: False uses A as it is.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, channels]`.
    """

    def __init__(self, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__(False, False, normalize, False, **kwargs)

    def reset_parameters(self) -> None:
        """There are none."""

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x)
        view = view_of(edge_index, edge_weight)
        return self._aggregate(x, view, self._operator(view)).clone()  # it may be the cached product of the features
