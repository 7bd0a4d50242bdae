"""Graph layers with the names, arguments and state-dict keys of `torch_geometric.nn`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional, init

from dgcn.errors import UsageError
from dgcn.graph.graph import EdgeWeights
from dgcn.nn.chain import dense, run_chain
from dgcn.nn.neighbours import AnyGraph, Neighbours, as_neighbours
from dgcn.nn.steps import Activation, Dense, Sparse
from dgcn.summa.operators import Operator

Channels = int | tuple[int, int]


class GraphLayer(Module):
    """Takes the arguments of PyG's `MessagePassing`, and refuses the values that cannot be distributed."""

    aggregations: tuple[str, ...] = ("add", "sum")

    def __init__(self, aggr: Any = "add", *, flow: str = "source_to_target", node_dim: int = -2, **more: Any) -> None:
        super().__init__()
        if not isinstance(aggr, str) or aggr not in self.aggregations:
            raise self._refusal(f"aggr={aggr!r}", f"it takes {' or '.join(self.aggregations)}")
        if flow != "source_to_target":
            raise self._refusal(f"flow={flow!r}", "reverse the edges before distributing the graph")
        if node_dim not in (-2, 0):
            raise self._refusal(f"node_dim={node_dim}", "vertices are the rows of a matrix")
        more.pop("decomposed_layers", None)  # it only saves memory for messages, which are never formed here
        for name, value in more.items():
            if value is not None:
                raise self._refusal(f"{name}={value!r}", "there is no such argument")
        self.aggr: str = aggr

    def _refusal(self, argument: str, advice: str) -> UsageError:
        return UsageError(f"cannot distribute {type(self).__name__} with {argument}: {advice}")

    def _width(self, channels: Channels) -> int:
        first, second = channels if isinstance(channels, tuple | list) else (channels, channels)
        if first != second:
            raise self._refusal(f"in_channels={channels}", "bipartite graphs are not supported")
        if first < 1:
            raise self._refusal(f"in_channels={channels}", "give the width, since lazy layers are not supported")
        return first

    def _check(self, x: Tensor, width: int | None = None) -> None:
        if not isinstance(x, Tensor):
            raise self._refusal(
                f"a {type(x).__name__} for x", "it takes one matrix; bipartite graphs are not supported"
            )
        if x.dim() != 2 or x.layout != torch.strided or width not in (None, x.shape[1]):
            columns = "" if width is None else f" of {width} columns"
            raise UsageError(f"{type(self).__name__} takes a dense matrix{columns}, not {x.layout} {list(x.shape)}")

    def _aggregate(self, x: Tensor, neighbours: Neighbours, operator: Operator) -> Tensor:
        return run_chain(x, [Sparse(neighbours.hop, operator)], training=self.training)

    def _project(
        self,
        x: Tensor | None,
        neighbours: Neighbours,
        operator: Operator,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
    ) -> list[Dense | Sparse]:
        """operator·x·weightᵀ + bias, aggregating on the narrower side unless the product of `x` is a constant."""
        hop = neighbours.hop
        free = x is not None and hop.has_constant_product(x, operator, training=self.training)
        if free or weight.shape[1] <= weight.shape[0]:
            return [Sparse(hop, operator), Dense(hop.local, weight, bias, activation)]
        return [Dense(hop.local, weight), Sparse(hop, operator, bias, activation)]

    def _project_with_root(
        self, x: Tensor, root_x: Tensor, neighbours: Neighbours, operator: Operator, lin: Linear, root: Linear | None
    ) -> Tensor:
        out = run_chain(x, self._project(x, neighbours, operator, lin.weight, lin.bias), training=self.training)
        return out if root is None else out + dense(neighbours.hop.keep(root_x), neighbours.hop.local, root.weight)


class _NormalisedLayer(GraphLayer):
    """A layer on D^-1/2 (A + I) D^-1/2. `cached` is accepted for PyG's sake; the graph always keeps its scales."""

    def __init__(self, cached: bool, add_self_loops: bool, normalize: bool, improved: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cached, self.add_self_loops, self.normalize, self.improved = cached, add_self_loops, normalize, improved

    def _operator(self, neighbours: Neighbours) -> Operator:
        if not self.normalize:
            return neighbours.aggregation("add", takes_weights=True)
        return neighbours.normalised(add_self_loops=self.add_self_loops, improved=self.improved)


class GCNConv(_NormalisedLayer):
    """X' = Â X Wᵀ + b, with Â = D^-1/2 (A + I) D^-1/2 (Kipf and Welling 2017)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, normalize if add_self_loops is None else add_self_loops, normalize, improved, **kwargs)
        if add_self_loops and not normalize:
            raise UsageError("GCNConv adds self-loops only with normalize=True")
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.lin = Linear(self.in_channels, out_channels, bias=False)
        self.bias = Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.xavier_uniform_(self.lin.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, edge_index: AnyGraph, edge_weight: EdgeWeights | None = None) -> Tensor:
        return run_chain(x, self.steps(x, as_neighbours(edge_index, edge_weight)), training=self.training)

    def steps(
        self, x: Tensor | None, neighbours: Neighbours, activation: Activation | None = None
    ) -> list[Dense | Sparse]:
        """This layer as part of a fused chain. `x` is None unless the layer is the first."""
        if x is not None:
            self._check(x, self.in_channels)
        return self._project(x, neighbours, self._operator(neighbours), self.lin.weight, self.bias, activation)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


class SAGEConv(GraphLayer):
    """x'ᵢ = W_l·mean(xⱼ) + b + W_r·xᵢ (Hamilton, Ying and Leskovec 2017)."""

    aggregations = ("mean", "add", "sum")

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr, **kwargs)
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        if project:
            self.lin = Linear(self.in_channels, self.in_channels)
        self.lin_l = Linear(self.in_channels, out_channels, bias=bias)
        if root_weight:
            self.lin_r = Linear(self.in_channels, out_channels, bias=False)

    def reset_parameters(self) -> None:
        reset_children(self)

    def forward(self, x: Tensor, edge_index: AnyGraph, size: None = None) -> Tensor:
        self._check(x, self.in_channels)
        neighbours = as_neighbours(edge_index)
        sent = dense(x, neighbours.hop.local, self.lin.weight, self.lin.bias).relu() if self.project else x
        operator = neighbours.aggregation(self.aggr, takes_weights=False)
        out = self._project_with_root(
            sent, x, neighbours, operator, self.lin_l, self.lin_r if self.root_weight else None
        )
        return functional.normalize(out, dim=-1) if self.normalize else out


class GraphConv(GraphLayer):
    """x'ᵢ = W_rel·Σ eⱼᵢ xⱼ + b + W_root·xᵢ (Morris et al. 2019)."""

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

    def forward(
        self, x: Tensor, edge_index: AnyGraph, edge_weight: EdgeWeights | None = None, size: None = None
    ) -> Tensor:
        self._check(x, self.in_channels)
        neighbours = as_neighbours(edge_index, edge_weight)
        operator = neighbours.aggregation(self.aggr, takes_weights=True)
        return self._project_with_root(x, x, neighbours, operator, self.lin_rel, self.lin_root)


class GINConv(GraphLayer):
    """x'ᵢ = nn((1 + ε)·xᵢ + Σ xⱼ) (Xu et al. 2019)."""

    aggregations = ("add", "sum", "mean")
    eps: Tensor

    def __init__(self, nn: Callable[..., Tensor], eps: float = 0.0, train_eps: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.nn, self.initial_eps = nn, eps
        if train_eps:
            self.eps = Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_children(self)
        init.constant_(self.eps, self.initial_eps)

    def forward(self, x: Tensor, edge_index: AnyGraph, size: None = None) -> Tensor:
        return self.nn(self.combine(x, as_neighbours(edge_index)))

    def combine(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        """The input of `nn`."""
        self._check(x)
        total = self._aggregate(x, neighbours, neighbours.aggregation(self.aggr, takes_weights=False))
        return torch.addcmul(total, neighbours.hop.keep(x), (1 + self.eps).to(x.dtype))


class SGConv(_NormalisedLayer):
    """X' = Â^K X Wᵀ + b (Wu et al. 2019). With `cached`, Â^K X is kept from the first call on a graph."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int = 1,
        cached: bool = False,
        add_self_loops: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, True, False, **kwargs)
        self.in_channels, self.out_channels, self.K = self._width(in_channels), out_channels, K
        self.lin = Linear(self.in_channels, out_channels, bias=bias)
        self._cache: tuple[Tensor, Tensor] | None = None

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        self._cache = None

    def forward(self, x: Tensor, edge_index: AnyGraph, edge_weight: EdgeWeights | None = None) -> Tensor:
        self._check(x, self.in_channels)
        neighbours = as_neighbours(edge_index, edge_weight)
        hop, operator, lin = neighbours.hop, self._operator(neighbours), self.lin
        products: list[Dense | Sparse] = [Sparse(hop, operator)] * self.K
        if self.cached:
            if self._cache is None or self._cache[0] is not hop.local.origins:
                with torch.inference_mode(False):
                    x = run_chain(x, products, training=False)
                self._cache = hop.local.origins, x.detach()
            else:
                x = self._cache[1]
            return dense(x, hop.local, lin.weight, lin.bias)
        if self.K and self.out_channels < self.in_channels:
            steps = [Dense(hop.local, lin.weight), *products[1:], Sparse(hop, operator, lin.bias)]
        else:
            steps = [*products, Dense(hop.local, lin.weight, lin.bias)]
        return run_chain(x, steps, training=self.training)


class APPNP(_NormalisedLayer):
    """K steps of X ← (1 − alpha)·Â X + alpha·X₀ (Gasteiger, Bojchevski and Günnemann 2019)."""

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
            raise self._refusal(f"dropout={dropout}", "it drops edges, and the distributed adjacency is fixed")
        self.K, self.alpha, self.dropout = K, alpha, dropout

    def reset_parameters(self) -> None:
        """There are none."""

    def forward(self, x: Tensor, edge_index: AnyGraph, edge_weight: EdgeWeights | None = None) -> Tensor:
        return self.diffuse(x, [as_neighbours(edge_index, edge_weight)] * self.K)

    def diffuse(self, x: Tensor, path: Sequence[Neighbours]) -> Tensor:
        self._check(x)
        start = x
        for neighbours in path:
            start = neighbours.hop.keep(start)
            x = torch.lerp(self._aggregate(x, neighbours, self._operator(neighbours)), start, self.alpha)
        return x

    def extra_repr(self) -> str:
        return f"K={self.K}, alpha={self.alpha}"


class GCN2Conv(_NormalisedLayer):
    """X' = ((1 − alpha)·Â X + alpha·X₀)·((1 − β)·I + β·W), with β = log(theta / layer + 1) (Chen et al. 2020)."""

    def __init__(
        self,
        channels: int,
        alpha: float,
        theta: float | None = None,
        layer: int | None = None,
        shared_weights: bool = True,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, normalize, False, **kwargs)
        if (theta is None) != (layer is None) or layer == 0:
            raise UsageError("GCN2Conv takes theta together with layer, which counts from 1")
        self.channels, self.alpha = self._width(channels), alpha
        self.beta = 1.0 if theta is None or layer is None else math.log(theta / layer + 1)
        self.weight1 = Parameter(torch.empty(channels, channels))
        self.weight2 = None if shared_weights else Parameter(torch.empty(channels, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            init.xavier_uniform_(weight)

    def forward(self, x: Tensor, x_0: Tensor, edge_index: AnyGraph, edge_weight: EdgeWeights | None = None) -> Tensor:
        self._check(x, self.channels)
        self._check(x_0, self.channels)
        neighbours = as_neighbours(edge_index, edge_weight)
        local = neighbours.hop.local
        x = self._aggregate(x, neighbours, self._operator(neighbours))
        identity = torch.eye(self.channels, device=x.device)
        first = identity.lerp(self.weight1, self.beta).t()
        if self.weight2 is None:
            return dense(torch.lerp(x, x_0, self.alpha), local, first)
        second = identity.lerp(self.weight2, self.beta).t()
        return dense(x, local, (1 - self.alpha) * first) + dense(x_0, local, self.alpha * second)

    def extra_repr(self) -> str:
        return f"{self.channels}, alpha={self.alpha}, beta={self.beta:.4g}"


def reset_children(module: Module) -> None:
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
