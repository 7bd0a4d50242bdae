"""Aggregation without parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.graph import Edges
from dgcn.nn.layer import GraphLayer, or_generic, view_of


class SimpleConv(GraphLayer):
    """x'ᵢ = aggr(eⱼᵢ·xⱼ), over the edges j → i with weights eⱼᵢ.

    Args:
        aggr: "sum", "add" or "mean".
        combine_root: "sum" adds xᵢ, "cat" puts it in front, and "self_loop" gives each vertex one more edge, for a sum.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None; size, None.
        The output is `[n, channels]`, or twice as wide with "cat".
    """

    aggregations = ("sum", "add", "mean")

    def __init__(self, aggr: Any = "sum", combine_root: str | None = None, **kwargs: Any) -> None:
        super().__init__(aggr, **kwargs)
        if combine_root not in ("sum", "cat", "self_loop", None):
            raise UsageError(f"combine_root is 'sum', 'cat', 'self_loop' or None, not {combine_root!r}")
        if combine_root == "self_loop" and aggr == "mean":
            raise self._refusal("combine_root='self_loop'", "it takes aggr='sum' only")
        self.combine_root = combine_root

    def reset_parameters(self) -> None:
        """There are none."""

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None, size: Any = None) -> Tensor:
        self._check(x, size=size)
        view = view_of(edge_index, edge_weight)
        if self.combine_root == "self_loop" and view.graph.form != "edge_index":
            raise self._refusal("combine_root='self_loop'", "it takes the graph's edge_index, and no sparse matrix")
        out = self._aggregate(x, view, self._aggregation(view, takes_weights=True))
        if self.combine_root is None:
            return out.clone()  # it may be the cached product of the features
        return torch.cat([x, out], 1) if self.combine_root == "cat" else out + x
