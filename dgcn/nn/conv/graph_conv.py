"""The layer with a weight for the neighbours and one for the vertex itself."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Linear

from dgcn.graph import Edges
from dgcn.nn.layer import Channels, GraphLayer, or_generic, reset_children, view_of


class GraphConv(GraphLayer):
    """The layer of "Weisfeiler and Leman Go Neural" (Morris et al. 2019).

    x'ᵢ = W_rel·aggr(eⱼᵢ·xⱼ) + b + W_root·xᵢ, over the edges j → i with weights eⱼᵢ.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        aggr: "add", "sum" or "mean".
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, out_channels]`.
    """

    aggregations = ("add", "sum", "mean")

    def __init__(
        self, in_channels: Channels, out_channels: int, aggr: str = "add", bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(aggr, **kwargs)
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.lin_rel = Linear(self.in_channels, out_channels, bias=bias)
        self.lin_root = Linear(self.in_channels, out_channels, bias=False)

    def reset_parameters(self) -> None:
        reset_children(self)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None, size: Any = None) -> Tensor:
        self._check(x, self.in_channels, size)
        view = view_of(edge_index, edge_weight)
        operator = self._aggregation(view, takes_weights=True)
        return self._project_with_root(x, x, view, operator, self.lin_rel, self.lin_root)
