"""What all graph layers share: PyG's arguments and operators, and when a product may stand in for a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.modules.module import _has_any_global_hook

from dgcn.errors import UsageError
from dgcn.graph import CannotFuse, Edges, Graph, GraphView, LocalGraph, sharded_view
from dgcn.graph.local import OWN_LOOPS
from dgcn.kernels import NO_EPILOGUE, Epilogue
from dgcn.summa import (
    BySource,
    DenseStep,
    MeanAggregation,
    Normalised,
    Operator,
    RootStep,
    SparseStep,
    Step,
    SumAggregation,
)

Channels = int | tuple[int, int]
Forward = TypeVar("Forward", bound=Callable[..., Tensor])
_ON_MESSAGES = ("_propagate_", "_message_", "_aggregate_", "_edge_update_", "_explain")


class Fused(Module):
    """A module on the fused products. One that `convert` made keeps PyG's own beside it, for what it cannot fuse."""

    _generic: Any = None
    """It has the same parameters and sub-modules, and is no sub-module itself."""

    # A script may ask a layer for its class and its attributes, or set them, and must find PyG's.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self if self._generic is None else self._generic)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._generic is None or name.startswith("__"):
                raise
        return getattr(self._generic, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._generic is not None:
            setattr(self._generic, name, value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (type(self),), self.__getstate__()


def or_generic(forward: Forward) -> Forward:
    """Leave a call that raises `CannotFuse` to PyG's module, if there is one."""

    @wraps(forward)
    def either(self: Fused, *args: Any, **kwargs: Any) -> Tensor:
        try:
            if self._generic is not None and any(map(_watches_messages, self.modules())):
                raise CannotFuse("a fused layer has no messages to hook or to explain; give it the graph's edge_index")
            return forward(self, *args, **kwargs)
        except CannotFuse:
            values = (*args, *kwargs.values())
            graphs = [value for value in values if isinstance(value, Graph)]
            has_no_tensors = any(isinstance(value, GraphView) for value in values)
            if self._generic is None or has_no_tensors or any(graph.edge_weight is not None for graph in graphs):
                raise
        for module in set(self._generic.children()) - set(self.children()):
            module.training = self.training
        return self._generic.forward(*map(_as_pyg, args), **{name: _as_pyg(value) for name, value in kwargs.items()})

    return cast(Forward, either)


def view_of(edges: Edges, edge_weight: Tensor | None = None, *, pruned: bool = False) -> GraphView:
    """From what a layer gets for `edge_index` and `edge_weight`. Only a model may get a `pruned` graph."""
    view = edges.adj_t if isinstance(edges, LocalGraph) else edges
    if not isinstance(view, GraphView) or edge_weight is not None:
        view = sharded_view(view, edge_weight)
    if view.pruning is not None and not pruned:
        raise UsageError(
            "a pruned graph goes to a model of dgcn.nn, or one from dgcn.convert or dgcn.wrap, not a layer"
        )
    return view


def _watches_messages(module: Module) -> bool:
    """Whether PyG's layer has hooks on its messages, or masks them for an explainer."""
    attributes = vars(module._generic) if isinstance(module, Fused) and module._generic is not None else {}
    return any(value for name, value in attributes.items() if name.startswith(_ON_MESSAGES))


def _as_pyg(value: Any) -> Any:
    return value.edge_index if isinstance(value, Graph) else value


class GraphLayer(Fused):
    """Takes the arguments of PyG's `MessagePassing`, and refuses the values that cannot be fused."""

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

    def _is_chainable(self) -> bool:
        """Whether `_steps` may stand in for a call, which would run any hooks."""
        return False

    def _steps(self, x: Tensor | None, view: GraphView, after: Epilogue = NO_EPILOGUE) -> list[Step]:
        """This layer and the activation `after` it in a fused chain, in which only the first layer knows its `x`."""
        raise NotImplementedError

    def _reset_as_pyg(self) -> None:
        """What `reset_parameters` is in a converted layer: the very draws of PyG's."""
        vars(self).pop("_first_view", None)
        vars(self).pop("_cache", None)
        self._generic.reset_parameters()

    def _refusal(self, argument: str, advice: str) -> UsageError:
        return CannotFuse(f"cannot fuse {type(self).__name__} with {argument}: {advice}")

    def _width(self, channels: Channels) -> int:
        first, second = channels if isinstance(channels, tuple | list) else (channels, channels)
        if first != second:
            raise self._refusal(f"in_channels={channels}", "bipartite graphs are not supported")
        if first < 1:
            raise self._refusal(f"in_channels={channels}", "give the width, since lazy layers are not supported")
        return first

    def _check(self, x: Tensor, width: int | None = None, size: Any = None) -> None:
        if size is not None:
            raise self._refusal(f"size={size}", "bipartite graphs are not supported")
        if not isinstance(x, Tensor):
            raise self._refusal(
                f"a {type(x).__name__} for x", "it takes one matrix; bipartite graphs are not supported"
            )
        if x.dim() != 2 or x.layout != torch.strided or width not in (None, x.shape[1]):
            columns = "" if width is None else f" of {width} columns"
            raise CannotFuse(f"{type(self).__name__} takes a dense matrix{columns}, not {x.layout} {list(x.shape)}")
        check_type(x)

    def _aggregation(self, view: GraphView, *, takes_weights: bool) -> Operator:
        """A layer with no `edge_weight` argument still sees the values of a torch sparse matrix."""
        weighted = uses_weights(view) and (takes_weights or view.graph.form == "torch.sparse")
        return _oriented(MeanAggregation(weighted) if self.aggr == "mean" else SumAggregation(weighted), view)

    def _aggregate(self, x: Tensor, view: GraphView, operator: Operator) -> Tensor:
        return view.run(x, [SparseStep(view.flow, operator)], training=self.training)

    def _project(
        self, x: Tensor | None, view: GraphView, operator: Operator, weight: Tensor, epilogue: Epilogue
    ) -> list[Step]:
        """epilogue(operator·x·weightᵀ + any shortcut). It aggregates on the narrower side, or a constant `x`."""
        outputs, inputs = weight.shape
        # x is None inside a chain, where it usually comes from a ReLU. Multiplying first then skips its zeros. A
        # pruned layer still aggregates first, which leaves fewer rows to multiply.
        skips_zeros = inputs == outputs and x is None and view.flow.outputs is None
        if (inputs <= outputs and not skips_zeros) or view.is_constant(x, operator, self.training):
            return [SparseStep(view.flow, operator), DenseStep(weight, epilogue, joins=True)]
        return [DenseStep(weight), SparseStep(view.flow, operator, epilogue, joins=True)]

    def _steps_with_root(
        self, x: Tensor | None, view: GraphView, operator: Operator, lin: Linear, root: Linear | None, after: Epilogue
    ) -> list[Step]:
        steps = self._project(x, view, operator, lin.weight, replace(after, bias=lin.bias))
        return steps if root is None else [RootStep(view.flow, root.weight), *steps]

    def _project_with_root(
        self, x: Tensor, root_x: Tensor, view: GraphView, operator: Operator, lin: Linear, root: Linear | None
    ) -> Tensor:
        if not is_plain(lin):
            return with_root(apply_linear(lin, self._aggregate(x, view, operator), view), root, root_x, view)
        fused, apart = (root, None) if x is root_x and is_fusable_root(root) else (None, root)
        out = view.run(x, self._steps_with_root(x, view, operator, lin, fused, NO_EPILOGUE), training=self.training)
        return with_root(out, apart, root_x, view)


class NormalisedLayer(GraphLayer):
    """A layer on D^-1/2 (A + I) D^-1/2."""

    _first_view: GraphView | None = None
    _cache: tuple[Any, Tensor] | None = None

    def __init__(self, cached: bool, add_self_loops: bool, normalize: bool, improved: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cached, self.add_self_loops, self.normalize, self.improved = cached, add_self_loops, normalize, improved

    def _view(self, edge_index: Edges, edge_weight: Tensor | None) -> GraphView:
        """With `cached`, PyG's layer stays with the edges of its first call, and so does one that stands for it."""
        if self._generic is None or not (self.cached and self.normalize):
            return view_of(edge_index, edge_weight)
        if any(value is not None for name, value in vars(self._generic).items() if name.startswith("_cached_")):
            raise self._refusal("cached=True", "it has run on other edges")
        view = vars(self)["_first_view"] = self._first_view or view_of(edge_index, edge_weight)
        return view

    def _cached(self, view: GraphView, compute: Callable[[], Tensor]) -> Tensor:
        """The result of the first call on a graph. Only that call is differentiable, as in PyG."""
        if self._cache is not None and self._cache[0] is view.graph:
            return self._cache[1]
        learns = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(learns):
            x = compute()
        vars(self)["_cache"] = view.graph, x.detach()
        return x

    def _hops(self, x: Tensor, view: GraphView) -> Iterator[Tensor]:
        """x, Â·x, Â²·x and so on, each computed when it is asked for."""
        while True:
            yield x
            x = self._aggregate(x, view, self._operator(view))

    def _operator(self, view: GraphView) -> Operator:
        return _oriented(self._gcn_norm(view), view)

    def _gcn_norm(self, view: GraphView) -> Operator:
        """PyG treats self-loops differently in each form of edges."""
        weighted, added, form = uses_weights(view), 2.0 if self.improved else 1.0, view.graph.form
        if not self.normalize:
            return SumAggregation(weighted)
        if not self.add_self_loops:
            return Normalised(weighted, 0.0, "added")
        ignores_improved = form == "edge_index" and not weighted  # as PyG does
        return Normalised(weighted, 1.0 if ignores_improved else added, OWN_LOOPS[form])


def _oriented(operator: Operator, view: GraphView) -> Operator:
    return BySource(operator, reverses=True) if view.is_reversed else operator


def check_type(x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.bfloat16):
        raise CannotFuse(f"fused layers take float32 or bfloat16, not {x.dtype}")


def uses_weights(view: GraphView) -> bool:
    return view.weighted and view.graph.facts.weights == "given"


def is_plain(module: Module, name: str = "Linear") -> bool:
    """Whether calling the module would run the `forward` of torch's, PyG's or our class `name`, and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or _has_any_global_hook() or "forward" in vars(module):
        return False
    return type(module).__name__ == name and type(module).__module__.startswith(("torch", "dgcn."))


def is_fusable_root(root: Linear | None) -> bool:
    return root is None or (is_plain(root) and root.bias is None)


def apply_linear(lin: Any, x: Tensor, view: GraphView) -> Tensor:
    return view.linear(x, lin.weight, lin.bias) if is_plain(lin) else lin(x.float()).to(x.dtype)


def with_root(out: Tensor, root: Linear | None, x: Tensor, view: GraphView) -> Tensor:
    """Plus a linear map of each output's own row of the layer's input."""
    return out if root is None else out + apply_linear(root, view.keep(x), view)


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


def reset_children(module: Module) -> None:
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
