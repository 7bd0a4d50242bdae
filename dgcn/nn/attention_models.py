"""Whole models of attention layers."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from dgcn.errors import UsageError
from dgcn.graph import Edges
from dgcn.nn.conv import GATConv, GATv2Conv, TransformerConv
from dgcn.nn.conv.attention import AttentionLayer, Weights
from dgcn.nn.layer import view_of
from dgcn.nn.models import Stack


class _AttentionStack(Stack):
    _has_constant_product = False

    def attention_weights(self, x: Tensor, edge_index: Edges) -> list[tuple[Tensor, Tensor]]:
        """For each layer, its edges as `[2, edges]` and their attention as `[edges, heads]`, before any is dropped.

        Args:
            x, edge_index: as for calling the model, on the whole graph.
        """
        view, found = view_of(edge_index), list[Weights]()

        def record(conv: nn.Module, inputs: tuple[Any, ...]) -> None:
            assert isinstance(conv, AttentionLayer)
            found.append(conv.weights(inputs[0], view))

        with ExitStack() as hooks:
            # Recomputed layers would hand the weights detached inputs.
            hooks.callback(setattr, self, "recompute", self.recompute)
            self.recompute = False
            for conv in self.convs:
                hooks.enter_context(conv.register_forward_pre_hook(record))
            self(x, view)
        return found

    def _attention_layer(
        self,
        kind: type[GATConv | GATv2Conv | TransformerConv],
        in_channels: int,
        out_channels: int,
        is_output: bool,
        *,
        heads: int = 1,
        output_heads: int | None = None,
        concat: bool = True,
        attention_dropout: float | None = None,
        **kwargs: Any,
    ) -> nn.Module:
        if is_output:
            heads, concat = heads if output_heads is None else output_heads, False
        if concat and (heads < 1 or out_channels % heads):
            raise UsageError(f"{heads} heads do not divide a width of {out_channels}, which is that of all together")
        width, rate = (
            out_channels // (heads if concat else 1),
            self.dropout if attention_dropout is None else attention_dropout,
        )
        return kind(in_channels, width, heads, concat, dropout=rate, **kwargs)


class GAT(_AttentionStack):
    """`GATConv` layers with ReLU and dropout between them, under the keys of PyG's `GAT`.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, act: as for `GCN`.
        norm, residual, input_dropout, edge_dropout, recompute: as for `GCN`.
        **kwargs: `heads`, which share a hidden layer's width; `output_heads`, which a layer to `out_channels` averages,
            by default as many; `attention_dropout`, by default `dropout`; `v2=True` for `GATv2Conv`; and any others for
            each layer.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        kind = GATv2Conv if kwargs.pop("v2", False) else GATConv
        return self._attention_layer(kind, in_channels, out_channels, is_output, **kwargs)


class GraphTransformer(_AttentionStack):
    """`TransformerConv` layers with ReLU and dropout between them.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, act: as for `GCN`.
        norm, residual, input_dropout, edge_dropout, recompute: as for `GCN`.
        **kwargs: as for `GAT`, without `v2`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        return self._attention_layer(TransformerConv, in_channels, out_channels, is_output, **kwargs)
