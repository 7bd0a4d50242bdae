"""The functional calls in a converted model's `forward`, which no replacement of modules can reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dgcn.errors import UsageError
from dgcn.graph import Graph, GraphView, in_torch_checkpoint, view_of
from dgcn.nn.dropout import activate
from dgcn.nn.norms import batch_norm
from dgcn.summa import Pruning

_DIM_POSITION = {
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean", "std", "var", "std_mean", "var_mean", "median", "prod"), 1),
    **dict.fromkeys(("max", "min", "amax", "amin", "logsumexp", "cumsum", "softmax", "log_softmax"), 1),
    **dict.fromkeys(("norm", "normalize", "linalg_norm", "linalg_vector_norm"), 2),
}
"""The functions that combine elements along `dim`, and where that is among their arguments."""


def watched_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's `forward` under a `_Watch`, if it is given a graph."""
    graphs = [
        view_of(value, pruned=True) for value in (*args, *kwargs.values()) if isinstance(value, Graph | GraphView)
    ]
    if not graphs:
        return forward(*args, **kwargs)

    def whole(value: Any) -> Any:
        return replace(value, pruning=None) if isinstance(value, GraphView) else value

    with _Watch(graphs[0]):
        result = forward(*map(whole, args), **{name: whole(value) for name, value in kwargs.items()})
    return result if graphs[0].pruning is None else _selected(result, graphs[0].pruning)


def _selected(result: Any, pruning: Pruning) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_selected(part, pruning) for part in result)
    if not isinstance(result, Tensor) or result.shape[:1] != pruning.mask.shape:
        raise UsageError("with a pruned graph, a model must return tensors that have a row for each vertex")
    return pruning.select(result)


class _Watch(TorchFunctionMode):
    """Keys dropout by vertex, runs linear layers and ReLU on the graph's kernel, and refuses to mix vertices."""

    def __init__(self, view: GraphView) -> None:
        super().__init__()
        self._view, self._origins = view, view.graph.origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        # The second run of a checkpointed function may be unwatched, and has to repeat the first.
        if handler is not None and args and (handler is _Watch.batch_norm or not in_torch_checkpoint()):
            result = handler(self, *args, **kwargs)
            if result is not None:
                return result
        elif args and (position := _DIM_POSITION.get(getattr(func, "__name__", ""))):
            dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
            self._refuse_mixing(func.__name__, args[0], kwargs.get("other", dim))
        return func(*args, **kwargs)

    def _is_per_vertex(self, x: Any) -> bool:
        return type(x) is Tensor and x.dim() >= 2 and len(x) == len(self._origins) and x.is_floating_point()

    def _suits_kernel(self, x: Any) -> bool:
        features = self._view.x
        alike = self._is_per_vertex(x) and (x.dtype, x.device) == (features.dtype, features.device)
        return alike and x.layout == torch.strided and 0 not in x.shape[1:]

    def _refuse_mixing(self, name: str, x: Any, dim: Any) -> None:
        if not self._is_per_vertex(x) or x.dim() != 2 or isinstance(dim, Tensor):
            return
        over_everything = "softmax" not in name and (dim is None or isinstance(dim, bool))
        if over_everything or any(axis in (0, -2) for axis in (dim if isinstance(dim, tuple | list) else [dim])):
            raise UsageError(f"cannot distribute {name}() over the vertices: it would see only one rank's rows")

    def dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
        if not training or not 0 < p < 1:
            return None
        if not self._is_per_vertex(x) or x.layout != torch.strided:
            self._view.dropout_mask(self._origins, p)  # it may be per vertex on another rank, whose keys must match
            return None
        rows = x.flatten(1) if self._suits_kernel(x) else x.flatten(1).float()
        out = activate(rows, self._view, self._origins, p, relu=False).to(x.dtype)
        out = out if x.dim() == 2 else out.view(x.shape)
        return x.copy_(out) if inplace else out

    def relu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        if inplace or not self._suits_kernel(x) or x.dim() != 2 or not x.is_cpu:
            return None
        return activate(x, self._view, self._origins, 0, relu=True)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._suits_kernel(x) or x.dim() != 2 or torch.is_autocast_enabled(x.device.type):
            return None
        fits = weight.shape[1:] == x.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
        return self._view.linear(x, weight, bias) if fits and weight.dtype == torch.float32 else None

    def batch_norm(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if in_torch_checkpoint():
            raise UsageError("cannot distribute the function batch_norm in a checkpoint; use the module BatchNorm1d")
        return batch_norm(self._view.graph.grid, x, *args, **kwargs)


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.dropout: _Watch.dropout,
    functional.relu: _Watch.relu,
    torch.relu: _Watch.relu,
    Tensor.relu: _Watch.relu,
    functional.linear: _Watch.linear,
    functional.batch_norm: _Watch.batch_norm,
}
