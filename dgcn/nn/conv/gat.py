"""The two graph attention layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter, init

from dgcn.graph import Edges, GraphView
from dgcn.kernels import Score
from dgcn.nn.conv.attention import AttentionLayer, Operands, glorot_
from dgcn.nn.layer import Channels, apply_linear, or_generic, view_of, with_bias, with_root


class _GraphAttention(AttentionLayer):
    def _build(self, negative_slope: float, add_self_loops: bool, bias: bool, residual: bool) -> None:
        self.negative_slope, self.add_self_loops, self.residual = negative_slope, add_self_loops, residual
        self.res = Linear(self.in_channels, self._outputs, bias=False) if residual else None
        self.bias = Parameter(torch.empty(self._outputs)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for lin in self.children():
            assert isinstance(lin, Linear)
            lin.reset_parameters()
            init.xavier_uniform_(lin.weight)
        for name, parameter in self.named_parameters(recurse=False):
            (init.zeros_ if name == "bias" else glorot_)(parameter)

    def _layer(self, x: Tensor, view: GraphView, wants_weights: bool | None) -> Any:
        out, weights = self._attend(x, view, bool(wants_weights), dropped=True)
        out = with_root(out, self.res, x, view)
        out = out.clone() if self.bias is None else with_bias(out, self.bias)
        return (out, weights) if wants_weights else out


class GATConv(_GraphAttention):
    """The layer of "Graph Attention Networks" (Veličković et al. 2018).

    In each head, x'ᵢ = Σ αᵢⱼ·W·xⱼ + b, where αᵢⱼ is the softmax of leaky(a_dst·W·xᵢ + a_src·W·xⱼ) over the edges j → i.

    Args:
        in_channels: the width of the input. Given twice, sources and destinations each get a W.
        out_channels: the width of one head.
        heads: how many.
        concat: False averages the heads.
        negative_slope: of leaky.
        dropout: the rate on the weights αᵢⱼ. The repeats of an edge are dropped together.
        add_self_loops: give each vertex one loop, in place of its own.
        edge_dim: must be None, so `fill_value` has no effect.
        fill_value: accepted for PyG's sake.
        bias: False leaves out b.
        residual: add a linear map of xᵢ.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`; edge_attr, which
        has no effect; size, None.
        The output is `[n, heads · out_channels]`, or `[n, out_channels]` without `concat`. With
        return_attention_weights, a pair follows it: the edges with their loops, `[2, edges]`, and their weights after
        dropout, `[edges, heads]`.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, **kwargs)
        self.lin = self.lin_src = self.lin_dst = None
        for name in ("lin",) if isinstance(in_channels, int) else ("lin_src", "lin_dst"):
            setattr(self, name, Linear(self.in_channels, heads * out_channels, bias=False))
        self.att_src, self.att_dst = (Parameter(torch.empty(1, heads, out_channels)) for _ in range(2))
        self._build(negative_slope, add_self_loops, bias, residual)

    @or_generic
    def forward(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        self._check(x, self.in_channels, size)
        return self._layer(x, view_of(edge_index), return_attention_weights)

    def _operands(self, x: Tensor, view: GraphView) -> Operands:
        # A head's vector becomes a row of a weight matrix, which is zero over the other heads.
        own_head = torch.eye(self.heads, device=self.att_src.device)[:, :, None]
        of_sources, of_destinations = ((own_head * vectors).flatten(1) for vectors in (self.att_src, self.att_dst))
        if self.lin is None:
            values = apply_linear(self.lin_src, x, view)
            keys = view.linear(values.float(), of_sources)
            queries = view.linear(apply_linear(self.lin_dst, view.keep(x), view).float(), of_destinations)
        else:
            values = apply_linear(self.lin, x, view)
            both = view.linear(values.float(), torch.cat([of_sources, of_destinations]))
            keys, queries = both[:, : self.heads], view.keep(both[:, self.heads :])
        return Operands(Score("additive", self.heads, self.negative_slope), queries, keys, values)


class GATv2Conv(_GraphAttention):
    """The layer of "How Attentive are Graph Attention Networks?" (Brody, Alon and Yahav 2022).

    In each head, x'ᵢ = Σ αᵢⱼ·W_l·xⱼ + b, where αᵢⱼ is the softmax of a·leaky(W_r·xᵢ + W_l·xⱼ) over the edges j → i.

    Args:
        in_channels: the width of the input.
        out_channels, heads, concat, negative_slope, dropout, add_self_loops: as for `GATConv`.
        edge_dim, fill_value, residual, **kwargs: as for `GATConv`.
        bias: False leaves out b, and the biases of W_l and W_r.
        share_weights: W_r is W_l.

    Shapes:
        x, edge_index, return_attention_weights and the output are as for `GATConv`; edge_attr is None.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, **kwargs)
        self.share_weights = share_weights
        self.lin_l = Linear(self.in_channels, heads * out_channels, bias=bias)
        self.lin_r = self.lin_l if share_weights else Linear(self.in_channels, heads * out_channels, bias=bias)
        self.att = Parameter(torch.empty(1, heads, out_channels))
        self._build(negative_slope, add_self_loops, bias, residual)

    @or_generic
    def forward(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        self._check(x, self.in_channels)
        return self._layer(x, self._view_without_values(edge_index, edge_attr), return_attention_weights)

    def _operands(self, x: Tensor, view: GraphView) -> Operands:
        values = apply_linear(self.lin_l, x, view)
        queries = view.keep(values if self.share_weights else apply_linear(self.lin_r, x, view))
        score = Score("rectified", self.heads, self.negative_slope, self.att.flatten().float())
        return Operands(score, queries, values, values)
