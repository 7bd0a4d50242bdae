"""From a PyG model to one on the fused products. Classes are told by name, so PyG is never imported."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

import dgcn.nn.conv as layers
import dgcn.nn.models as models
from dgcn.errors import UsageError
from dgcn.graph import CannotFuse
from dgcn.graph.fusing import ShardedView
from dgcn.graph.vertices import check_kind
from dgcn.grid import Grid
from dgcn.nn.attention_models import GAT
from dgcn.nn.layer import Fused, GraphLayer

Model = TypeVar("Model", bound=nn.Module)

_WIDTHS = ("in_channels", "out_channels")
_NORMALISED = ("cached", "add_self_loops", "normalize")
_ATTENTION = (*_WIDTHS, "heads", "concat", "dropout", "edge_dim")
_ARGUMENTS = {
    "APPNP": ("K", "alpha", "dropout", *_NORMALISED),
    "ARMAConv": (*_WIDTHS, "num_stacks", "num_layers", "shared_weights", "act", "dropout"),
    "ChebConv": (*_WIDTHS, "normalization"),
    "DirGNNConv": ("alpha", "root_weight"),
    "GATConv": (*_ATTENTION, "negative_slope", "add_self_loops", "residual"),
    "GATv2Conv": (*_ATTENTION, "negative_slope", "add_self_loops", "residual", "share_weights"),
    "GCN2Conv": ("channels", "alpha", *_NORMALISED),
    "GCNConv": (*_WIDTHS, "improved", *_NORMALISED),
    "GINConv": (),
    "GraphConv": _WIDTHS,
    "LGConv": ("normalize",),
    "MixHopConv": (*_WIDTHS, "powers", "add_self_loops"),
    "SAGEConv": (*_WIDTHS, "normalize", "root_weight", "project"),
    "SGConv": (*_WIDTHS, "K", "cached", "add_self_loops"),
    "SimpleConv": ("combine_root",),
    "SSGConv": (*_WIDTHS, "alpha", "K", "cached", "add_self_loops"),
    "TAGConv": (*_WIDTHS, "K", "normalize"),
    "TransformerConv": (*_ATTENTION, "beta", "root_weight"),
}
"""For each layer that has a fused twin, the arguments that PyG keeps as attributes."""


def convert(model: Model, grid: Grid) -> Model:
    """A model whose layers run on the fused products wherever they can, and as PyG's own elsewhere.

    It shares its parameters and buffers with the original, so training it trains the original, which stays plain PyG.

    Args:
        model: any `torch.nn.Module`.
        grid: from `dgcn.start`.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"a model is a torch.nn.Module, not a {type(model).__name__}")
    check_kind(grid, Grid, "dgcn.start")
    with torch.random.fork_rng(devices=[]):  # the twins' own weights are thrown away
        return cast(Model, _converted(model, {}, outermost=True))


def _converted(module: Any, done: dict[nn.Module, nn.Module], *, outermost: bool = False) -> nn.Module:
    if module in done:
        return done[module]
    if isinstance(module, torch.jit.ScriptModule):  # Its indexing overlooks sharded indices, and crashes.
        raise UsageError("TorchScript cannot run on sharded tensors; use the model that it was made from")
    # A lazy module's hook belongs to that very object.
    is_lazy = any(map(nn.parameter.is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False))))
    if is_lazy or isinstance(module, Fused):
        return module
    generic = _copy(module)
    generic._modules = {
        name: None if child is None else _converted(child, done) for name, child in module._modules.items()
    }
    twin = _fused_layer(generic) or _fused_model(generic)
    # Any module that holds a fused layer may be the one that is called, as `model.encoder(x, pruned)` is.
    may_be_called = outermost or any(isinstance(part, Fused) for part in generic.modules())
    if twin is not None:
        vars(twin)["_generic"] = generic
    elif may_be_called and type(module).forward is not nn.Module.forward:
        vars(generic)["forward"] = partial(_forward_or_prune, generic.forward)
    done[module] = generic if twin is None else twin
    return done[module]


def _forward_or_prune(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Given a pruned graph, a model of the user's computes all rows, and the wanted ones are returned."""
    view = next(
        (value for value in (*args, *kwargs.values()) if isinstance(value, ShardedView) and value.pruning), None
    )
    if view is None:
        return forward(*args, **kwargs)

    def wanted(result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(wanted, result))
        if not isinstance(result, Tensor) or result.shape[:1] != (view.num_rows,):
            raise UsageError("with a pruned graph, a model must return tensors that have a row for each vertex")
        return view.wanted(result)

    args = tuple(view.owner if value is view else value for value in args)
    return wanted(forward(*args, **{name: view.owner if value is view else value for name, value in kwargs.items()}))


def _pyg_name(module: nn.Module) -> str | None:
    """A subclass of the user's may pass other messages, and so has none."""
    is_own = type(module).__module__.partition(".")[0] == "torch_geometric" and "forward" not in vars(module)
    return type(module).__name__ if is_own else None


def _copy(module: nn.Module) -> Any:
    """With the very same tables of parameters and buffers, so that moving one module to a device moves both."""
    converted = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, converted)
        elif name == "forward" and isinstance(value, partial) and value.func is _forward_or_prune:
            continue  # converted before
        elif name.endswith("_hooks") or "_hooks_" in name:
            value = copy.copy(value)
        vars(converted)[name] = value
    return converted


def _fused_layer(layer: Any) -> nn.Module | None:
    name = _pyg_name(layer)
    if name not in _ARGUMENTS or any(map(nn.parameter.is_lazy, layer.parameters())):
        return None
    try:
        twin = getattr(layers, name)(**_arguments(layer, name))
    except CannotFuse:
        return None
    for key, value in vars(layer).items():
        if key in ("_parameters", "_buffers", "_modules", "training", "beta"):
            vars(twin)[key] = value
        elif key.startswith(("_forward_", "_backward_", "_state_dict_", "_load_state_dict_")):
            vars(twin)[key] = copy.copy(value)
    for key in (*layer._parameters, *layer._modules):
        vars(twin).pop(key, None)
    if isinstance(twin, GraphLayer):
        vars(twin)["reset_parameters"] = twin._reset_as_pyg
    return twin


def _arguments(layer: Any, name: str) -> dict[str, Any]:
    arguments = {key: getattr(layer, key) for key in _ARGUMENTS[name]}
    if name == "DirGNNConv":
        return arguments | {"conv": layer.conv_in}
    if arguments.get("in_channels") in (-1, (-1, -1)):  # The weights know the width of a lazy layer that has run.
        weights = (tensor for key, tensor in layer.named_parameters() if key.endswith(".weight"))
        arguments["in_channels"] = (layer.init_weight if name == "ARMAConv" else next(weights)).shape[1]
    if name == "GINConv":
        arguments |= {"nn": nn.Identity() if isinstance(layer.nn, nn.Module) else layer.nn, "eps": layer.initial_eps}
    if name == "ChebConv":
        arguments["K"] = len(layer.lins)
    return arguments | {key: getattr(layer, key) for key in ("aggr", "flow", "node_dim")}


def _fused_model(model: Any) -> nn.Module | None:
    """The library's own model in place of a plain one of PyG's, since it fuses across layers and prunes."""
    kinds: dict[str | None, tuple[type[models.Stack], tuple[type, ...]]] = {
        "GAT": (GAT, (layers.GATConv, layers.GATv2Conv)),
        "GCN": (models.GCN, (layers.GCNConv,)),
        "GraphSAGE": (models.GraphSAGE, (layers.SAGEConv,)),
    }
    if (name := _pyg_name(model)) not in kinds:
        return None
    kind, fused = kinds[name]
    plain = type(model.act) is nn.ReLU and model.jk_mode is None and all(type(n) is nn.Identity for n in model.norms)
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    other_layers = any(type(conv) not in fused or getattr(conv, "cached", False) for conv in model.convs)
    if not plain or hooked or other_layers or model.dropout.p == 1:
        return None
    twin = kind(
        model.convs[0].in_channels, model.hidden_channels, model.num_layers, model.out_channels, model.dropout.p
    )
    twin.convs, twin._parameters, twin._buffers = model.convs, model._parameters, model._buffers
    return twin.train(model.training)
