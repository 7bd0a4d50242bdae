"""What the attention layers share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter, init

from dgcn.errors import UsageError
from dgcn.graph import Edges, Graph, GraphView
from dgcn.kernels import EdgeDropout, Score
from dgcn.nn.layer import Channels, GraphLayer, view_of

Weights = tuple[Tensor, Tensor]
"""Edges as `[2, edges]`, and their attention as `[edges, heads]`."""


class Operands(NamedTuple):
    score: Score
    queries: Tensor
    keys: Tensor
    values: Tensor


class AttentionLayer(GraphLayer):
    """A layer whose heads each take a softmax over a vertex's incoming edges."""

    add_self_loops = False

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if edge_dim is not None:
            raise self._refusal(f"edge_dim={edge_dim}", "it keeps no value for an edge; use PyG's layer")
        if heads < 1 or out_channels < 1:
            raise UsageError(f"attention needs at least one head of one channel, not {heads} of {out_channels}")
        if not 0 <= dropout <= 1:
            raise UsageError(f"a dropout rate lies between 0 and 1, not {dropout}")
        self.in_channels, self._outputs = self._width(in_channels), out_channels * (heads if concat else 1)
        self.out_channels, self.edge_dim = out_channels, edge_dim
        self.heads, self.concat, self.dropout = heads, concat, dropout

    def weights(self, x: Tensor, view: GraphView) -> Weights:
        # Before dropout, and without the layer's output.
        return view.attention_weights(*self._operands(x, view)[:3], new_loops=self.add_self_loops)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"

    def _operands(self, x: Tensor, view: GraphView) -> Operands:
        raise NotImplementedError

    def _attend(self, x: Tensor, view: GraphView, wants_weights: bool, *, dropped: bool) -> tuple[Tensor, Any]:
        """The heads, joined or averaged, in a tensor that backward may need, and the `Weights` or None."""
        if wants_weights and not view.lists_its_edges:
            raise self._refusal(
                "return_attention_weights", "it needs the edge_index that the graph was distributed with"
            )
        dropout: EdgeDropout | None = view.attention_dropout(self.dropout if self.training else 0)
        operands, loops = self._operands(x, view), self.add_self_loops
        out = view.attend(*operands, dropout, new_loops=loops, training=self.training)
        if not self.concat and self.heads > 1:
            out = out.view(-1, self.heads, self.out_channels).mean(1)
        if not wants_weights:
            return out, None
        return out, view.attention_weights(*operands[:3], dropout if dropped else None, new_loops=loops)

    def _view_without_values(self, edge_index: Edges, edge_attr: Tensor | None) -> GraphView:
        """For the layers to which PyG hands the values of a sparse matrix as `edge_attr`."""
        view: Any = view_of(edge_index)
        is_pattern = False
        if view.graph.form == "SparseTensor":
            matrix: Any = view.owner.edge_index if isinstance(edge_index, Graph | GraphView) else edge_index
            is_pattern = matrix.storage.value() is None
        if edge_attr is not None or not (view.graph.form == "edge_index" or is_pattern):
            raise self._refusal("edge_attr, or a sparse matrix with values", "it keeps no value for an edge")
        return view


def glorot_(vectors: Parameter) -> None:
    """As PyG draws a `[1, heads, channels]` parameter."""
    bound = math.sqrt(6 / sum(vectors.shape[1:]))
    init.uniform_(vectors, -bound, bound)
