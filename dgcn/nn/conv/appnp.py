"""Propagation by personalised PageRank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.graph import Edges, GraphView
from dgcn.nn.layer import NormalisedLayer, or_generic


class APPNP(NormalisedLayer):
    """The propagation of "Predict then Propagate" (Gasteiger, Bojchevski and Günnemann 2019).

    K times X ← (1 − alpha)·Â·X + alpha·X₀, with the Â of `GCNConv` and the input X₀.

    Args:
        K: the number of hops.
        alpha: the share of X₀ in each.
        dropout: must be 0, since it would drop edges.
        cached: accepted for PyG's sake; a graph always keeps its normalisation.
        add_self_loops: False leaves out I.
        normalize: False uses A as it is.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, channels]`.
    """

    def __init__(
        self,
        K: int,
        alpha: float,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, normalize, False, **kwargs)
        if dropout:
            raise self._refusal(f"dropout={dropout}", "it drops edges, and the fused adjacency is fixed")
        self.K, self.alpha, self.dropout = K, alpha, dropout

    def reset_parameters(self) -> None:
        """There are none."""

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges | list[GraphView], edge_weight: Tensor | None = None) -> Tensor:
        self._check(x)
        start = x
        # A model that prunes passes a view for each hop.
        for edges in edge_index if isinstance(edge_index, list) else [edge_index] * self.K:
            view = self._view(edges, edge_weight)
            start = view.keep(start)
            x = torch.lerp(self._aggregate(x, view, self._operator(view)), start, self.alpha)
        return x

    def extra_repr(self) -> str:
        return f"K={self.K}, alpha={self.alpha}"
