"""What all graph layers share: PyG's arguments and operators, and when a product may stand in for a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.modules.module import _has_any_global_hook

from dgcn.errors import UsageError
from dgcn.graph import GraphView
from dgcn.kernels import Epilogue
from dgcn.summa import DenseStep, MeanAggregation, Normalised, Operator, SparseStep, SumAggregation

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

    def _aggregation(self, view: GraphView, *, takes_weights: bool) -> Operator:
        """A layer with no `edge_weight` argument still sees the values of a torch sparse matrix."""
        weighted = _uses_weights(view) and (takes_weights or view.graph.form == "torch.sparse")
        return MeanAggregation(weighted) if self.aggr == "mean" else SumAggregation(weighted)

    def _aggregate(self, x: Tensor, view: GraphView, operator: Operator) -> Tensor:
        return view.run(x, [SparseStep(view.flow, operator)], training=self.training)

    def _project(
        self, x: Tensor | None, view: GraphView, operator: Operator, weight: Tensor, epilogue: Epilogue
    ) -> list[DenseStep | SparseStep]:
        """epilogue(operator·x·weightᵀ), aggregating on the narrower side unless the product of `x` is a constant."""
        if weight.shape[1] <= weight.shape[0] or view.is_constant(x, operator, self.training):
            return [SparseStep(view.flow, operator), DenseStep(weight, epilogue)]
        return [DenseStep(weight), SparseStep(view.flow, operator, epilogue)]

    def _project_with_root(
        self, x: Tensor, root_x: Tensor, view: GraphView, operator: Operator, lin: Linear, root: Linear | None
    ) -> Tensor:
        if is_plain(lin):
            out = view.run(x, self._project(x, view, operator, lin.weight, Epilogue(lin.bias)), training=self.training)
        else:
            out = apply_linear(lin, self._aggregate(x, view, operator), view)
        return out if root is None else out + apply_linear(root, view.flow.keep(root_x), view)


class NormalisedLayer(GraphLayer):
    """A layer on D^-1/2 (A + I) D^-1/2. `cached` is accepted for PyG's sake; the graph always keeps its scales."""

    def __init__(self, cached: bool, add_self_loops: bool, normalize: bool, improved: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cached, self.add_self_loops, self.normalize, self.improved = cached, add_self_loops, normalize, improved

    def _operator(self, view: GraphView) -> Operator:
        """PyG's `gcn_norm`, which treats self-loops differently in each form of edges."""
        weighted, added, form = _uses_weights(view), 2.0 if self.improved else 1.0, view.graph.form
        if not self.normalize:
            return SumAggregation(weighted)
        if not self.add_self_loops:
            return Normalised(weighted, 0.0, "added")
        if form != "edge_index":
            return Normalised(weighted, added, "added" if form == "torch.sparse" else "dropped")
        return Normalised(weighted, added if weighted else 1.0)  # without weights, PyG ignores `improved`


def _uses_weights(view: GraphView) -> bool:
    return view.weighted and view.graph.facts.weights == "given"


def is_plain(module: Module, name: str = "Linear") -> bool:
    """Whether calling the module would run the `forward` of torch's, PyG's or our class `name`, and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or _has_any_global_hook() or "forward" in vars(module):
        return False
    return type(module).__name__ == name and type(module).__module__.startswith(("torch", "dgcn."))


def apply_linear(lin: Any, x: Tensor, view: GraphView) -> Tensor:
    return view.linear(x, lin.weight, lin.bias) if is_plain(lin) else lin(x.float()).to(x.dtype)


def reset_children(module: Module) -> None:
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
