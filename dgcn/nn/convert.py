"""From a PyG model to one that runs on a distributed graph. Classes are told by name, so PyG is never imported."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

import dgcn.nn.conv as layers
import dgcn.nn.models as models
from dgcn.errors import UsageError
from dgcn.graph.vertices import check_kind
from dgcn.grid import Grid
from dgcn.nn.layer import GraphLayer
from dgcn.nn.norms import graph_layer_norm, run_batch_norm
from dgcn.nn.watch import watched_forward

Model = TypeVar("Model", bound=nn.Module)

_NORMALISED = ("cached", "add_self_loops", "normalize")
_ARGUMENTS = {
    "GCNConv": ("in_channels", "out_channels", "improved", *_NORMALISED),
    "SAGEConv": ("in_channels", "out_channels", "normalize", "root_weight", "project"),
    "GraphConv": ("in_channels", "out_channels"),
    "GINConv": (),
    "SGConv": ("in_channels", "out_channels", "K", "cached", "add_self_loops"),
    "APPNP": ("K", "alpha", "dropout", *_NORMALISED),
    "GCN2Conv": ("channels", "alpha", *_NORMALISED),
}
"""For each layer, the arguments that PyG keeps as attributes."""

_HARMLESS = frozenset(
    {
        *("Linear", "MLP", "Identity", "BatchNorm", "LayerNorm", "MessageNorm", "JumpingKnowledge", "TrimToLayer"),
        *("Sequential", "DeepGCNLayer", "BasicGNN", "GCN", "GraphSAGE", "GIN", "GAT", "PNA", "EdgeCNN"),
    }
)
"""PyG's modules that treat each vertex alone, are handled here, or only hold other modules."""

_MIXES_ROWS = (
    nn.modules.instancenorm._InstanceNorm,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.MultiheadAttention,
    nn.DataParallel,
    nn.parallel.DistributedDataParallel,
    torch.jit.ScriptModule,
)


def convert(model: Model, grid: Grid) -> Model:
    """A model that takes a `Graph` for `edge_index`, with global norms and dropout keyed by vertex.

    It shares its parameters and buffers with the original, so training it trains the original, which stays plain PyG.
    One `UsageError` names every layer and argument that cannot be distributed.

    Args:
        model: any `torch.nn.Module`.
        grid: from `dgcn.start`.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"a model is a torch.nn.Module, not a {type(model).__name__}")
    check_kind(grid, Grid, "dgcn.start")
    conversion = _Conversion(grid)
    with torch.random.fork_rng(devices=[]):
        converted = conversion.of(model, "model")
    if conversion.problems:
        raise UsageError("\n  ".join(["parts of the model cannot be distributed:", *conversion.problems]))
    return cast(Model, converted)


@dataclass(frozen=True)
class _GlobalNorm:
    """The `forward` of a norm, over all ranks."""

    module: Any
    grid: Grid

    def __call__(self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None) -> Tensor:
        if batch is not None:
            raise UsageError("cannot distribute the argument batch of a norm: there is only one graph")
        if _pyg_class(self.module) == "LayerNorm":
            return graph_layer_norm(self.grid, x, self.module.weight, self.module.bias, self.module.eps)
        return run_batch_norm(self.module, x, self.grid)


class _Conversion:
    def __init__(self, grid: Grid) -> None:
        self.problems: list[str] = []
        self._grid = grid
        self._converted: dict[nn.Module, nn.Module] = {}

    def of(self, module: nn.Module, path: str) -> nn.Module:
        if module not in self._converted:
            try:
                self._converted[module] = self._convert(module, path)
            except UsageError as error:
                self.problems.append(f"{path}: {error}")
                self._converted[module] = module
        return self._converted[module]

    def _convert(self, module: Any, path: str) -> nn.Module:
        if isinstance(module, models.Model):
            return module
        origin = _pyg_class(module)
        _refuse_unsupported(module, origin)
        converted = _distributed_layer(module, origin) if origin in _ARGUMENTS else _copy(module)
        converted._modules = {
            name: None if child is None else self.of(child, f"{path}.{name}")
            for name, child in module._modules.items()
            if not (origin in _ARGUMENTS and name == "aggr_module")
        }
        is_batch_norm = isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm)
        if is_batch_norm or (origin == "LayerNorm" and module.mode == "graph"):
            if not type(module).forward.__module__.startswith(("torch.", "torch_geometric.")):
                raise UsageError(f"{type(module).__name__} is a norm over the vertices with a forward of its own")
            vars(converted)["forward"] = _GlobalNorm(converted, self._grid)
        elif origin == "BatchNorm":
            vars(converted)["allow_single_element"] = False  # it would count one rank's rows
        elif (fused := _fused_model(converted, origin)) is not None:
            return fused
        elif _should_watch(converted, path):
            vars(converted)["forward"] = partial(watched_forward, converted.forward)
        return converted


def _pyg_class(module: nn.Module) -> str | None:
    """The nearest of PyG's classes that the module derives from."""
    return next((kind.__name__ for kind in type(module).__mro__ if _is_pyg(kind)), None)


def _is_pyg(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch_geometric"


def _refuse_unsupported(module: Any, origin: str | None) -> None:
    name = type(module).__name__
    if origin in _ARGUMENTS and not _is_pyg(type(module)):
        raise UsageError(f"{name} is a subclass of {origin}, and may pass other messages; derive from dgcn.nn.{origin}")
    if origin is not None and origin not in _ARGUMENTS and origin not in _HARMLESS:
        passes_messages = hasattr(module, "propagate")
        raise UsageError(
            f"{name} has no distributed version"
            + (f"; the layers are {', '.join(_ARGUMENTS)}" if passes_messages else "")
        )
    if isinstance(module, _MIXES_ROWS):
        raise UsageError(f"{name} has no distributed version")
    if isinstance(module, nn.Softmax | nn.LogSoftmax) and module.dim in (0, -2):
        raise UsageError(f"{name} with dim={module.dim} would see only one rank's vertices")
    if origin == "DeepGCNLayer" and module.ckpt_grad:
        raise UsageError("DeepGCNLayer with ckpt_grad=True would not replay dropout and batch statistics")
    if any(map(nn.parameter.is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
        raise UsageError(f"{name} is lazy; give its input width, or run the model once before converting it")


def _copy(module: nn.Module) -> nn.Module:
    """With the very same tables of parameters and buffers, so that moving one module to a device moves both."""
    converted = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, converted)
        elif name == "forward" and isinstance(value, partial) and value.func is watched_forward:
            value = MethodType(value.args[0].__func__, converted)  # converted before
        elif name.endswith("_hooks") or "_hooks_" in name:
            value = copy.copy(value)
        vars(converted)[name] = value
    return converted


def _distributed_layer(layer: Any, name: str) -> nn.Module:
    arguments = {key: getattr(layer, key) for key in (*_ARGUMENTS[name], "aggr", "flow", "node_dim")}
    if "in_channels" in arguments:
        # The weights know the width of a lazy layer that has run.
        weight = next(child.weight for key, child in layer.named_children() if key.startswith("lin"))
        if not nn.parameter.is_lazy(weight) and layer.in_channels in (-1, (-1, -1)):
            arguments["in_channels"] = weight.shape[1]
    if name == "GINConv":
        arguments |= {"nn": nn.Identity() if isinstance(layer.nn, nn.Module) else layer.nn, "eps": layer.initial_eps}
    converted = getattr(layers, name)(**arguments)
    for key, value in vars(layer).items():
        if key in ("_parameters", "_buffers", "training", "beta"):
            vars(converted)[key] = value
        elif key.startswith(("_forward_", "_backward_")):
            vars(converted)[key] = copy.copy(value)
    for key in layer._parameters:
        vars(converted).pop(key, None)
    return converted


def _fused_model(converted: Any, origin: str | None) -> nn.Module | None:
    """The library's own model in place of a plain one of PyG's, since it fuses and prunes."""
    kinds = {"GCN": (models.GCN, layers.GCNConv), "GraphSAGE": (models.GraphSAGE, layers.SAGEConv)}
    if origin not in kinds or not _is_pyg(type(converted)):
        return None
    kind, layer = kinds[origin]
    plain = (
        type(converted.act) is nn.ReLU
        and converted.jk_mode is None
        and all(type(norm) is nn.Identity for norm in converted.norms)
    )
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in converted.modules())
    if not plain or hooked or converted.dropout.p == 1 or any(type(conv) is not layer for conv in converted.convs):
        return None
    model = kind(
        converted.convs[0].in_channels,
        converted.hidden_channels,
        converted.num_layers,
        converted.out_channels,
        converted.dropout.p,
    )
    model.convs = converted.convs
    return model.train(converted.training)


def _should_watch(converted: nn.Module, path: str) -> bool:
    """Any module that holds a graph layer may be the one that is called, as `model.encoder(x, graph)` is."""
    if isinstance(converted, GraphLayer):
        return path == "model" and isinstance(converted, layers.GINConv)
    if type(converted).forward is nn.Module.forward:
        return False
    return path == "model" or any(isinstance(part, GraphLayer | models.Model) for part in converted.modules())
