"""The graph transformer layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from dgcn.graph import Edges, GraphView
from dgcn.kernels import Score
from dgcn.nn.conv.attention import AttentionLayer, Operands
from dgcn.nn.layer import Channels, apply_linear, or_generic, reset_children, with_root


class TransformerConv(AttentionLayer):
    """The layer of "Masked Label Prediction: Unified Message Passing Model" (Shi et al. 2021).

    In each head, mᵢ = Σ αᵢⱼ·V·xⱼ, where αᵢⱼ is the softmax of Q·xᵢ·K·xⱼ / √out_channels over the edges j → i.
    Then x'ᵢ = S·xᵢ + mᵢ.

    Args:
        in_channels: the width of the input.
        out_channels, heads, concat, dropout, edge_dim, **kwargs: as for `GATConv`.
        beta: mix S·xᵢ and mᵢ by a learned gate.
        bias: False leaves out the biases of Q, K, V and S.
        root_weight: False leaves out S·xᵢ.

    Shapes:
        x, edge_index and the output are as for `GATConv`; edge_attr is None. As in PyG, any bool for
        return_attention_weights asks for the weights, which are those before dropout. No loops are added.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, **kwargs)
        self.beta, self.root_weight = beta and root_weight, root_weight
        self.lin_key, self.lin_query, self.lin_value = (
            Linear(self.in_channels, heads * out_channels, bias=bias) for _ in range(3)
        )
        self.lin_skip = Linear(self.in_channels, self._outputs, bias=bias)
        self.lin_beta = Linear(3 * self._outputs, 1, bias=False) if self.beta else None

    def reset_parameters(self) -> None:
        reset_children(self)

    @or_generic
    def forward(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        self._check(x, self.in_channels)
        view, wants_weights = self._view_without_values(edge_index, edge_attr), return_attention_weights is not None
        out, weights = self._attend(x, view, wants_weights, dropped=False)
        if not self.root_weight:
            out = out.clone()
        elif self.lin_beta is None:
            out = with_root(out, self.lin_skip, x, view)
        else:
            root = apply_linear(self.lin_skip, view.keep(x), view)
            out = out.lerp(root, apply_linear(self.lin_beta, torch.cat([out, root, out - root], 1), view).sigmoid())
        return (out, weights) if wants_weights else out

    def _operands(self, x: Tensor, view: GraphView) -> Operands:
        queries, keys, values = (apply_linear(lin, x, view) for lin in (self.lin_query, self.lin_key, self.lin_value))
        return Operands(Score("dot", self.heads), view.keep(queries), keys, values)
