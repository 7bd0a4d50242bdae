"""A layer that passes messages along the edges and against them."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from dgcn.graph import CannotFuse, Edges
from dgcn.nn.conv.attention import AttentionLayer
from dgcn.nn.layer import Fused, GraphLayer, apply_linear, or_generic, reset_children, view_of


class DirGNNConv(Fused):
    """The wrapper of "Edge Directionality Improves Learning on Heterophilic Graphs" (Rossi et al. 2023).

    X' = alpha·conv_out(X, reversed edges) + (1 − alpha)·conv_in(X, edges) + X·Wᵀ + b. Neither copy of `conv` adds
    self-loops or has a weight for the root. The reversed graph is the transposed product, and is never stored.

    Args:
        conv: a layer of `dgcn.nn` that takes a sum or a mean, other than `ChebConv` and the attention layers.
        alpha: the share of the reversed edges.
        root_weight: False leaves out W and b.

    Shapes:
        x `[n, conv.in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`.
        The output is that of `conv`.
    """

    def __init__(self, conv: Module, alpha: float = 0.5, root_weight: bool = True) -> None:
        super().__init__()
        is_product = isinstance(conv, GraphLayer) and not isinstance(conv, AttentionLayer)
        if not is_product or conv.aggr in ("max", "min") or type(conv).__name__ == "ChebConv":
            raise CannotFuse(f"cannot fuse DirGNNConv around {type(conv).__name__}; use PyG's DirGNNConv")
        self.alpha, self.root_weight = alpha, root_weight
        layer: Any = copy.deepcopy(conv)
        for switch in ("add_self_loops", "root_weight"):
            if isinstance(getattr(layer, switch, None), bool):
                setattr(layer, switch, False)
        self.conv_in, self.conv_out = layer, copy.deepcopy(layer)
        self.lin = Linear(layer.in_channels, layer.out_channels) if root_weight else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_children(self)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges) -> Tensor:
        view = replace(view_of(edge_index), weighted=False)
        if view.graph.form != "edge_index":
            raise CannotFuse("DirGNNConv takes the graph's edge_index, and no sparse matrix")
        out = self.conv_in(x, view).lerp(self.conv_out(x, replace(view, is_reversed=True)), self.alpha)
        return out + apply_linear(self.lin, x, view) if self.root_weight else out
