"""Whole models, which can prune their work to the vertices that a loss reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.errors import UsageError
from dgcn.graph.graph import Edges, EdgeWeights, Graph, as_edges, as_hop
from dgcn.layout import DEEP_PRUNING
from dgcn.nn.chain import dense, run_chain
from dgcn.nn.dropout import activate, check_rate, draw_mask
from dgcn.nn.layers import APPNP, GCN2Conv, GCNConv, GINConv, SAGEConv, reset_children
from dgcn.nn.neighbours import Neighbours
from dgcn.nn.norms import make_norms
from dgcn.nn.recompute import Stage, State, run_recomputed, run_stages
from dgcn.nn.steps import Activation, Dense, Sparse
from dgcn.summa.hop import Slice
from dgcn.summa.selection import select_rows


@dataclass(frozen=True)
class _Rows:
    """The vertices that a matrix has rows for."""

    local: Slice
    origins: Tensor

    @classmethod
    def before(cls, neighbours: Neighbours) -> _Rows:
        return cls(neighbours.hop.local, neighbours.hop.input_origins)

    @classmethod
    def after(cls, neighbours: Neighbours) -> _Rows:
        return cls(neighbours.hop.local, neighbours.hop.output_origins)

    def linear(self, x: Tensor, lin: Any) -> Tensor:
        return dense(x, self.local, lin.weight, lin.bias)

    def activate(self, x: Tensor, norm: nn.Module | None, dropout: float, *, relu: bool = True) -> Tensor:
        x = x if norm is None else norm(x, self.local.grid)
        return activate(x, self.local, draw_mask(self.local, self.origins, dropout), relu=relu)


class Model(nn.Module):
    """`model(x, graph)` gives a row per vertex of the slice; `model(x, graph.prune(mask))` gives those in `mask`."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        dropout: float,
        *,
        norm: str | None = None,
        input_dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.hidden_channels, self.num_layers = in_channels, hidden_channels, num_layers
        self.out_channels = hidden_channels if out_channels is None else out_channels
        for name in ("in_channels", "hidden_channels", "num_layers", "out_channels"):
            if getattr(self, name) < 1:
                raise UsageError(f"a model needs {name} of at least 1, not {getattr(self, name)}")
        self.dropout, self.input_dropout = check_rate(dropout), check_rate(input_dropout)
        self.norm, self.recompute = norm, recompute

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(self, x: Tensor, edge_index: Graph | Edges, edge_weight: EdgeWeights | None = None) -> Tensor:
        edges = as_edges(edge_index, edge_weight)
        path = self._path(edges)
        out = self._outputs(self._inputs(x, path), path)
        return out if edges.pruning is None or path[-1].hop.outputs is not None else edges.pruning.select(out)

    def embed(self, x: Tensor, edge_index: Graph | Edges, edge_weight: EdgeWeights | None = None) -> Tensor:
        """The last hidden layer, which is the input of the output layer."""
        edges = as_edges(edge_index, edge_weight)
        if not self._has_hidden_layer:
            raise UsageError("a model of one layer has no hidden layer to take embeddings from")
        path = [Neighbours.along(as_hop(edges.graph), edges)] * self._depth
        hidden = self._hidden(self._inputs(x, path), path)
        return hidden if edges.pruning is None else edges.pruning.select(hidden)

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
    def _needs_all_rows(self) -> bool:
        """Batch statistics are over every vertex, so nothing before the last batch norm can be pruned."""
        return self.norm == "batch" and self.training

    def _prunable(self) -> tuple[int, bool]:
        """How many of the last hops are pruned, and whether the first of them may drop rows of its input."""
        raise NotImplementedError

    def _hidden(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        raise NotImplementedError

    def _outputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        raise NotImplementedError

    def _path(self, edges: Edges) -> list[Neighbours]:
        count, narrow = self._prunable()
        pruned = edges.pruning.hops(count, narrow and count == self._depth) if edges.pruning and count else []
        return [Neighbours.along(hop, edges) for hop in [as_hop(edges.graph)] * (self._depth - len(pruned)) + pruned]

    def _inputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        hop = path[0].hop
        expected = (len(hop.local.origins), self.in_channels)
        if not isinstance(x, Tensor) or x.shape != expected:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(f"the model takes this rank's features, of shape {list(expected)}, not {found}")
        if hop.input_rows is not None:
            x = select_rows(x, hop.input_rows, hop.local.kernel)
        return _Rows.before(path[0]).activate(x, None, self.input_dropout if self.training else 0.0, relu=False)

    def _through(self, stages: Sequence[Stage], path: Sequence[Neighbours], *state: Tensor) -> State:
        if self.recompute and torch.is_grad_enabled():
            return run_recomputed(stages, state, self, path[0].hop.local)
        return run_stages(stages, state)


class _Stack(Model):
    """Layers of one kind with norm, ReLU and dropout between them, under the keys of PyG's model of the same name.

    With `residual` they form blocks x + conv(dropout(relu(norm(x)))), between two linear layers. Further keyword
    arguments go to each layer.
    """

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
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm=norm, input_dropout=input_dropout, recompute=recompute)
        if act not in ("relu", None):
            raise UsageError(f"act is 'relu' or None, not {act!r}; for others, use dgcn.convert on PyG's model")
        self.relu, self.residual = act is not None, residual
        widths = [in_channels, *[hidden_channels] * (num_layers - 1), self.out_channels]
        if residual:
            widths = [hidden_channels] * (num_layers + 1)
            self.lin_in = nn.Linear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(self._make_conv(*pair, **kwargs) for pair in pairwise(widths))
        self.norms = make_norms(norm, hidden_channels, num_layers + 1 if residual else num_layers - 1)
        if residual:
            self.lin_out = nn.Linear(hidden_channels, self.out_channels)

    def _make_conv(self, in_channels: int, out_channels: int, **kwargs: Any) -> nn.Module:
        raise NotImplementedError

    def _convolve(self, index: int, x: Tensor, neighbours: Neighbours) -> Tensor:
        return self.convs[index](x, neighbours)

    @property
    def _has_hidden_layer(self) -> bool:
        return self.residual or self.num_layers > 1

    def _prunable(self) -> tuple[int, bool]:
        if self._needs_all_rows:
            return (0 if self.residual else 1), False
        if self.residual:
            return min(self.num_layers, DEEP_PRUNING), True
        # Untouched features have a constant product, which is cheaper than any pruning.
        return self.num_layers, self.training and self.input_dropout > 0

    def _layer(self, index: int, neighbours: Neighbours, x: Tensor) -> State:
        norm = self.norms[index]
        if not self.residual:
            out = self._convolve(index, x, neighbours)
            return (_Rows.after(neighbours).activate(out, norm, self._rate, relu=self.relu),)
        activated = _Rows.before(neighbours).activate(x, norm, self._rate, relu=self.relu)
        return (neighbours.hop.keep(x) + self._convolve(index, activated, neighbours),)

    def _hidden(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        stages = [partial(self._layer, index, neighbours) for index, neighbours in enumerate(path)]
        if not self.residual:
            return self._through(stages[:-1], path, x)[0]
        (x,) = self._through(stages, path, _Rows.before(path[0]).linear(x, self.lin_in))
        return _Rows.after(path[-1]).activate(x, self.norms[-1], self._rate, relu=self.relu)

    def _outputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        hidden = self._hidden(x, path)
        if self.residual:
            return _Rows.after(path[-1]).linear(hidden, self.lin_out)
        return self._convolve(-1, hidden, path[-1])


class GCN(_Stack):
    """`GCNConv` layers. Without norm, residuals or recomputation, ReLU and dropout are fused into the products."""

    def _make_conv(self, in_channels: int, out_channels: int, **kwargs: Any) -> nn.Module:
        return GCNConv(in_channels, out_channels, **kwargs)

    def _outputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        if self.norm or self.residual or not self.relu or (self.recompute and torch.is_grad_enabled()):
            return super()._outputs(x, path)
        steps: list[Dense | Sparse] = []
        for depth, (conv, neighbours) in enumerate(zip(self.convs, path, strict=True), 1):
            assert isinstance(conv, GCNConv)
            hop = neighbours.hop
            last = depth == self.num_layers
            activation = None if last else Activation(draw_mask(hop.local, hop.output_origins, self._rate))
            steps += conv.steps(None if steps else x, neighbours, activation)
        return run_chain(x, steps, training=self.training)


class GraphSAGE(_Stack):
    """`SAGEConv` layers."""

    def _make_conv(self, in_channels: int, out_channels: int, **kwargs: Any) -> nn.Module:
        return SAGEConv(in_channels, out_channels, **kwargs)


class _Perceptron(nn.Module):
    """Linear layers with norm, ReLU and dropout between them, under the keys of PyG's `MLP`."""

    def __init__(self, widths: Sequence[int], norm: str | None) -> None:
        super().__init__()
        self.lins = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.norms = make_norms(norm, widths[1], len(widths) - 2)

    def layer(self, index: int, rows: _Rows, dropout: float, x: Tensor, *, relu: bool = True) -> State:
        return (rows.activate(rows.linear(x, self.lins[index]), self.norms[index], dropout, relu=relu),)


class GIN(_Stack):
    """`GINConv` layers, each with a perceptron of two layers."""

    def _make_conv(self, in_channels: int, out_channels: int, **kwargs: Any) -> nn.Module:
        return GINConv(_Perceptron([in_channels, out_channels, out_channels], self.norm), **kwargs)

    def _prunable(self) -> tuple[int, bool]:
        return (0, False) if self._needs_all_rows else super()._prunable()

    def _convolve(self, index: int, x: Tensor, neighbours: Neighbours) -> Tensor:
        conv, rows = self.convs[index], _Rows.after(neighbours)
        assert isinstance(conv, GINConv) and isinstance(conv.nn, _Perceptron)
        (x,) = conv.nn.layer(0, rows, 0.0, conv.combine(x, neighbours), relu=self.relu)
        return rows.linear(x, conv.nn.lins[1])


class APPNPNet(Model):
    """A perceptron of `num_layers` layers, whose outputs `APPNP` then spreads over `K` hops."""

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
        recompute: bool = False,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm=norm, input_dropout=input_dropout, recompute=recompute)
        if K < 1:
            raise UsageError(f"a model needs K of at least 1, not {K}")
        self.mlp = _Perceptron([in_channels, *[hidden_channels] * (num_layers - 1), self.out_channels], norm)
        self.prop = APPNP(K, alpha)

    @property
    def _depth(self) -> int:
        return self.prop.K

    def _prunable(self) -> tuple[int, bool]:
        return min(self._depth, DEEP_PRUNING), not self._needs_all_rows

    def _hidden(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        rows = _Rows.before(path[0])
        stages = [partial(self.mlp.layer, index, rows, self._rate) for index in range(self.num_layers - 1)]
        return self._through(stages, path, x)[0]

    def _outputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        return self.prop.diffuse(_Rows.before(path[0]).linear(self._hidden(x, path), self.mlp.lins[-1]), path)


class GCNII(Model):
    """`GCN2Conv` layers, each followed by norm, ReLU and dropout, between two linear layers."""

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
        recompute: bool = False,
    ) -> None:
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(*sizes, dropout, norm=norm, input_dropout=input_dropout, recompute=recompute)
        self.lin_in = nn.Linear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(GCN2Conv(hidden_channels, alpha, theta, layer + 1) for layer in range(num_layers))
        self.norms = make_norms(norm, hidden_channels, num_layers)
        self.lin_out = nn.Linear(hidden_channels, self.out_channels)

    @property
    def _has_hidden_layer(self) -> bool:
        return True

    def _prunable(self) -> tuple[int, bool]:
        return (0 if self._needs_all_rows else min(self.num_layers, DEEP_PRUNING)), True

    def _layer(self, index: int, neighbours: Neighbours, x: Tensor, start: Tensor) -> State:
        start = neighbours.hop.keep(start)
        out = self.convs[index](x, start, neighbours)
        return _Rows.after(neighbours).activate(out, self.norms[index], self._rate), start

    def _hidden(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        rows = _Rows.before(path[0])
        start = rows.activate(rows.linear(x, self.lin_in), None, 0.0)
        stages = [partial(self._layer, index, neighbours) for index, neighbours in enumerate(path)]
        return self._through(stages, path, rows.activate(start, None, self._rate, relu=False), start)[0]

    def _outputs(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        return _Rows.after(path[-1]).linear(self._hidden(x, path), self.lin_out)
