"""Whole models, which can prune their work to the vertices that a loss reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.errors import UsageError
from dgcn.graph import CannotFuse, Edges, GraphView, LocalGraph
from dgcn.layout import DEEP_PRUNING
from dgcn.nn.conv import APPNP, GCN2Conv, GCNConv, GINConv, LGConv, SAGEConv
from dgcn.nn.layer import Fused, GraphLayer, apply_linear, check_type, is_plain, or_generic, reset_children, view_of
from dgcn.nn.mlp import MLP
from dgcn.nn.norms import is_fusable, make_norms, norm_and_activation
from dgcn.nn.recompute import State, run_stages
from dgcn.summa import Step


class Model(Fused):
    """`model(x, graph)` gives a row per vertex; `model(x, graph.prune(mask))` gives those in `mask`."""

    relu = True

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        dropout: float,
        norm: str | None,
        input_dropout: float,
        edge_dropout: float,
        recompute: bool,
    ) -> None:
        super().__init__()
        self.in_channels, self.hidden_channels, self.num_layers = in_channels, hidden_channels, num_layers
        self.out_channels = hidden_channels if out_channels is None else out_channels
        for name in ("in_channels", "hidden_channels", "num_layers", "out_channels"):
            if getattr(self, name) < 1:
                raise UsageError(f"a model needs {name} of at least 1, not {getattr(self, name)}")
        for rate in (dropout, input_dropout, edge_dropout):
            if not 0 <= rate < 1:
                raise UsageError(f"a dropout rate lies in [0, 1), not {rate}")
        self.dropout, self.input_dropout, self.edge_dropout = dropout, input_dropout, edge_dropout
        self.norm, self.recompute = norm, recompute

    def reset_parameters(self) -> None:
        reset_children(self)

    @or_generic
    def forward(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        num_sampled_nodes_per_hop: list[int] | None = None,
        num_sampled_edges_per_hop: list[int] | None = None,
    ) -> Tensor:
        if num_sampled_nodes_per_hop is not None or num_sampled_edges_per_hop is not None:
            raise CannotFuse("a fused model runs on the whole graph, which has no sampled hops")
        view = view_of(edge_index, edge_weight, pruned=True)
        path = view.layers(self._depth, *self._prunable(), self._edge_rate)
        out = self._outputs(self._inputs(x, path[0]), path)
        return out if path[-1].flow.outputs is not None else view.wanted(out)

    def embed(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """The last hidden layer, which is the input of the output layer.

        Args:
            x, edge_index, edge_weight: as for calling the model.
        """
        view = view_of(edge_index, edge_weight, pruned=True)
        if not self._has_hidden_layer:
            raise UsageError("a model of one layer has no hidden layer to take embeddings from")
        path = view.layers(self._depth, edge_dropout=self._edge_rate)
        return view.wanted(self._hidden(self._inputs(x, path[0]), path))

    @property
    def _depth(self) -> int:
        return self.num_layers

    @property
    def _has_hidden_layer(self) -> bool:
        return self.num_layers > 1

    @property
    def _rate(self) -> float:
        return self.dropout if self.training else 0.0

    @property
    def _edge_rate(self) -> float:
        return self.edge_dropout if self.training else 0.0

    @property
    def _needs_all_rows(self) -> bool:
        """Batch statistics are over every vertex, so nothing before the last batch norm can be pruned."""
        return self.norm == "batch" and self.training

    def _prunable(self) -> tuple[int, bool]:
        """How many of the last layers are pruned, and whether the first of them may drop rows of its input."""
        raise NotImplementedError

    def _hidden(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        raise NotImplementedError

    def _outputs(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        raise NotImplementedError

    def _inputs(self, x: Tensor, view: GraphView) -> Tensor:
        expected = (view.num_rows, self.in_channels)
        if not isinstance(x, Tensor) or x.shape != expected:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise CannotFuse(f"the model takes features of shape {list(expected)}, not {found}")
        check_type(x)
        x = view.inputs_of(x)
        if not (self.training and self.input_dropout):
            return x
        return view.activate(x, view.flow.input_origins, self.input_dropout, relu=False)

    def _activate(self, x: Tensor, norm: nn.Module, view: GraphView, origins: Tensor) -> Tensor:
        return norm_and_activation(x, norm, view, origins, self._rate, relu=self.relu)


class Network:
    """A `Model` on one rank's part of a graph, as the commands run it. Every call is collective."""

    on_sharded_rows = False

    def __init__(
        self,
        model: Any,
        graph: LocalGraph,
        embedding: nn.Module | None = None,
        decoder: Any = None,
    ) -> None:
        self.model, self.graph = model, graph
        self.decoder = decoder
        """For links: scores a pair of outputs. None stands for their dot product."""
        self._embedding = embedding

    def outputs(self, pruned: GraphView | None = None) -> Tensor:
        """A row for each vertex of the slice, or perhaps only for those that the edges are `pruned` to."""
        return self.model(self.inputs(), pruned or self.graph)

    def embeddings(self) -> Tensor:
        return self.model.embed(self.inputs(), self.graph)

    def inputs(self) -> Tensor:
        """The rank's features, and beside them any embedding."""
        x = self.graph.x
        if self._embedding is None:
            return x
        learned = self._embedding().to(x.dtype)
        return torch.cat([x, learned], 1) if x.shape[1] else learned


class Stack(Model):
    """Layers of one kind with norm, ReLU and dropout between them."""

    _has_constant_product = True
    """Whether the first layer can aggregate untouched features once, which is cheaper than any pruning."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        act: str | None = "relu",
        *,
        norm: str | None = None,
        residual: bool = False,
        input_dropout: float = 0.0,
        edge_dropout: float = 0.0,
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm, input_dropout, edge_dropout, recompute)
        if act not in ("relu", None):
            raise UsageError(f"act is 'relu' or None, not {act!r}; for others, use dgcn.convert on PyG's model")
        self.relu, self.residual = act is not None, residual
        widths = [in_channels, *[hidden_channels] * (num_layers - 1), self.out_channels]
        if residual:
            widths = [hidden_channels] * (num_layers + 1)
            self.lin_in = nn.Linear(in_channels, hidden_channels)
        output = None if residual or out_channels is None else num_layers - 1
        self.convs = nn.ModuleList(
            self._make_conv(*pair, index == output, **kwargs) for index, pair in enumerate(pairwise(widths))
        )
        self.norms = make_norms(norm, hidden_channels, num_layers + 1 if residual else num_layers - 1)
        if residual:
            self.lin_out = nn.Linear(hidden_channels, self.out_channels)

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        raise NotImplementedError

    @property
    def _has_hidden_layer(self) -> bool:
        return self.residual or self.num_layers > 1

    def _prunable(self) -> tuple[int, bool]:
        if self._needs_all_rows:
            return (0 if self.residual else 1), False
        if self.residual:
            return min(self.num_layers, DEEP_PRUNING), True
        changes = self.training and (self.input_dropout > 0 or self.edge_dropout > 0)
        return self.num_layers, changes or not self._has_constant_product

    def _layer(self, index: int, view: GraphView, x: Tensor) -> State:
        """A convolution, with the norm and the activation before it."""
        conv, flow = self.convs[index], view.flow
        if index == 0 and not self.residual:
            return (self._convolve(index, x, view),)
        norm: Any = self.norms[index if self.residual else index - 1]
        if isinstance(conv, GraphLayer) and conv._is_chainable() and is_fusable(norm):
            first = norm.step(view, view.activation(flow.input_origins, self._rate, relu=self.relu))
            steps = [replace(first, shortcut=flow if self.residual else None), *conv._steps(None, view)]
            return (view.run(x, steps, training=self.training),)
        out = self._convolve(index, self._activate(x, norm, view, flow.input_origins), view)
        return (view.keep(x) + out if self.residual else out,)

    def _convolve(self, index: int, x: Tensor, view: GraphView) -> Tensor:
        return self.convs[index](x, view)

    def _layers(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        stages = [partial(self._layer, index, view) for index, view in enumerate(path)]
        return run_stages(stages, (x,), self, path[0].graph, self.recompute)[0]

    def _hidden(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        if self.residual:
            x = apply_linear(self.lin_in, x, path[-1])
        else:
            path = path[:-1]  # the last convolution is the output layer
        return self._activate(self._layers(x, path), self.norms[-1], path[-1], path[-1].flow.output_origins)

    def _outputs(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        if self.residual:
            return apply_linear(self.lin_out, self._hidden(x, path), path[-1])
        return self._chain(x, path) if self._is_one_chain() else self._layers(x, path)

    def _is_one_chain(self) -> bool:
        """Whether ReLU and dropout can ride on the products."""
        if not self.relu or (self.recompute and torch.is_grad_enabled()):
            return False
        has_no_norms = all(is_plain(norm, "_NoNorm") for norm in self.norms)
        return has_no_norms and all(isinstance(conv, GraphLayer) and conv._is_chainable() for conv in self.convs)

    def _chain(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        steps: list[Step] = []
        convs: Any = self.convs
        for depth, (conv, view) in enumerate(zip(convs, path, strict=True), 1):
            hidden = depth < self.num_layers
            after = view.activation(view.flow.output_origins, self._rate if hidden else 0, relu=hidden)
            steps += conv._steps(None if steps else x, view, after)
        return path[0].run(x, steps, training=self.training)


class GCN(Stack):
    """`GCNConv` layers with ReLU and dropout between them, under the keys of PyG's `GCN`.

    Args:
        in_channels, hidden_channels, out_channels: the widths; the last is by default that of the hidden layers.
        num_layers: the number of graph layers.
        dropout: the rate after each hidden layer.
        input_dropout: the rate on the features.
        edge_dropout: the rate on the edges. All layers of a call lose the same ones, and go by the degrees that are
            left. Self-loops stay, and the repeats of an edge go together.
        norm: "layer", "batch" or None, before each ReLU.
        recompute: keep few activations, and compute the others again in backward.
        act: "relu" or None.
        residual: use blocks x + conv(dropout(relu(norm(x)))), between two linear layers.
        **kwargs: for each layer.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph`, its `edge_index` or
        `graph.prune(mask)`; edge_weight, the graph's `edge_weight` or None. As in PyG's models of these layers and
        norms, edge_attr, batch and batch_size have no effect. num_sampled_nodes_per_hop and num_sampled_edges_per_hop
        must be None.
        The output is `[n, out_channels]`, or only the rows in `mask`.
    """

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        return GCNConv(in_channels, out_channels, **kwargs)


class GraphSAGE(Stack):
    """`SAGEConv` layers with ReLU and dropout between them, under the keys of PyG's `GraphSAGE`.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, act: as for `GCN`.
        norm, residual, input_dropout, edge_dropout, recompute, **kwargs: as for `GCN`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        return SAGEConv(in_channels, out_channels, **kwargs)


class GIN(Stack):
    """`GINConv` layers, each with a perceptron of two layers, under the keys of PyG's `GIN`.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, act: as for `GCN`.
        norm, residual, input_dropout, edge_dropout, recompute, **kwargs: as for `GCN`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def _make_conv(self, in_channels: int, out_channels: int, is_output: bool, **kwargs: Any) -> nn.Module:
        return GINConv(MLP([in_channels, out_channels, out_channels], self.norm, relu=self.relu), **kwargs)

    def _prunable(self) -> tuple[int, bool]:
        return (0, False) if self._needs_all_rows else super()._prunable()


class APPNPNet(Model):
    """A perceptron of `num_layers` layers, whose outputs `APPNP` then spreads over the graph.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, norm: as for `GCN`.
        input_dropout, edge_dropout, recompute: as for `GCN`.
        K, alpha: as for `APPNP`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        K: int = 10,
        alpha: float = 0.1,
        norm: str | None = None,
        input_dropout: float = 0.0,
        edge_dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm, input_dropout, edge_dropout, recompute)
        if K < 1:
            raise UsageError(f"a model needs K of at least 1, not {K}")
        self.mlp = MLP([in_channels, *[hidden_channels] * (num_layers - 1), self.out_channels], norm)
        self.prop = APPNP(K, alpha)

    @property
    def _depth(self) -> int:
        return self.prop.K

    def _prunable(self) -> tuple[int, bool]:
        return min(self._depth, DEEP_PRUNING), not self._needs_all_rows

    def _hidden(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        return self.mlp.hidden(x, path[0], path[0].flow.input_origins, self._rate, self.recompute)

    def _outputs(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        return self.prop(self.mlp(x, path[0], path[0].flow.input_origins, self._rate, self.recompute), path)


class GCNII(Model):
    """`GCN2Conv` layers, each followed by norm, ReLU and dropout, between two linear layers.

    Args:
        in_channels, hidden_channels, num_layers, out_channels, dropout, norm: as for `GCN`.
        input_dropout, edge_dropout, recompute: as for `GCN`.
        alpha, theta: as for `GCN2Conv`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        alpha: float = 0.1,
        theta: float = 0.5,
        norm: str | None = None,
        input_dropout: float = 0.0,
        edge_dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm, input_dropout, edge_dropout, recompute)
        self.lin_in = nn.Linear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(GCN2Conv(hidden_channels, alpha, theta, layer + 1) for layer in range(num_layers))
        self.norms = make_norms(norm, hidden_channels, num_layers)
        self.lin_out = nn.Linear(hidden_channels, self.out_channels)

    @property
    def _has_hidden_layer(self) -> bool:
        return True

    def _prunable(self) -> tuple[int, bool]:
        return (0 if self._needs_all_rows else min(self.num_layers, DEEP_PRUNING)), True

    def _layer(self, index: int, view: GraphView, x: Tensor, start: Tensor) -> State:
        start = view.keep(start)
        out = self.convs[index](x, start, view)
        return self._activate(out, self.norms[index], view, view.flow.output_origins), start

    def _hidden(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        first, origins = path[0], path[0].flow.input_origins
        start = first.activate(apply_linear(self.lin_in, x, first), origins, 0.0, relu=True)
        state = first.activate(start, origins, self._rate, relu=False), start
        stages = [partial(self._layer, index, view) for index, view in enumerate(path)]
        return run_stages(stages, state, self, first.graph, self.recompute)[0]

    def _outputs(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        return apply_linear(self.lin_out, self._hidden(x, path), path[-1])


class LightGCN(Model):
    """The mean of x and of what each of `num_layers` `LGConv` layers makes of it (He et al. 2020). It has no weights.

    With a `VertexEmbedding` for x, it is `get_embedding` of PyG's `LightGCN`.

    Args:
        channels: the width of x and of the output.
        num_layers, input_dropout, edge_dropout: as for `GCN`.

    Shapes:
        x, edge_index, edge_weight, edge_attr, batch, batch_size, num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        and the output are as for `GCN`.
    """

    def __init__(
        self, channels: int, num_layers: int, *, input_dropout: float = 0.0, edge_dropout: float = 0.0
    ) -> None:
        super().__init__(channels, channels, num_layers, channels, 0.0, None, input_dropout, edge_dropout, False)
        self.convs = nn.ModuleList(LGConv() for _ in range(num_layers))

    @property
    def _has_hidden_layer(self) -> bool:
        return True

    def _prunable(self) -> tuple[int, bool]:
        return 0, False

    def _hidden(self, x: Tensor, path: Sequence[GraphView]) -> Tensor:
        total = x
        for conv, view in zip(self.convs, path, strict=True):
            total = total + (x := conv(x, view))
        return total / (self.num_layers + 1)

    _outputs = _hidden
