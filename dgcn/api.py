"""The calls that turn a PyG script into a distributed one. All of them are collective."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dgcn.comm import gather_json, require_same, together
from dgcn.errors import DataError, UsageError
from dgcn.graph import Graph
from dgcn.graph.vertices import check_kind
from dgcn.grid import Grid
from dgcn.launch import LaunchOptions, connect
from dgcn.layout import GridShape
from dgcn.nn.convert import convert
from dgcn.nn.objective import ClassWeights, Objective, rarer_class, with_total
from dgcn.partition.identity import identity_of
from dgcn.partition.source import Task
from dgcn.partition.store import Store

Model = TypeVar("Model", bound=nn.Module)


def start(
    shape: str | None = None,
    *,
    device: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    timeout: float = 600.0,
) -> Grid:
    """Join the ranks that mpirun, srun or torchrun started, or run alone.

    Args:
        shape: rows and columns, such as "2x3"; by default the nearest to a square.
        device, backend, threads, timeout: as the flags of `dgcn train`.
    """
    parsed = None if shape is None else GridShape.parse(shape)
    world = connect(LaunchOptions(device=device, backend=backend, threads=threads, timeout=timeout))
    try:
        require_same(world, "arguments", {"the grid": parsed})
        return Grid(world, parsed)
    except UsageError:
        world.close()
        raise


def distribute(
    data: Any,
    grid: Grid,
    *,
    split: int = 0,
    task: Task | None = None,
    seed: int | None = None,
    kernel: str = "auto",
    dtype: torch.dtype = torch.float32,
    activation_bits: int = 32,
    overlap: bool = True,
    keep_features: bool = True,
) -> Graph:
    """This rank's part of a graph.

    Args:
        data: a PyG `Data`, which every rank passes whole, or the path of a store, of which each reads only its part.
            A `Data` has an `edge_index` with an optional `edge_weight`, or a sparse `adj_t`.
        grid: from `start`.
        split: which of the store's splits, or which column of two-dimensional masks.
        task: for a `Data`, "multiclass", "multilabel" or "regression"; by default, one column of integers in `y`
            is multiclass, several columns of 0 and 1 are multi-label, and the rest is regression.
        seed: of dropout and stochastic rounding; by default rank 0's seed of torch.
        kernel, activation_bits, overlap: as the flags of `dgcn train`.
        dtype: of the activations, `torch.float32` or `torch.bfloat16`.
        keep_features: False saves memory by letting the first layer's product overwrite `graph.x`, which then reads
            NaN. It suits models in which one `GCNConv` is the only reader of `graph.x`.
    """
    check_kind(grid, Grid, "dgcn.start")
    options: dict[str, Any] = {"dtype": dtype, "activation_bits": activation_bits, "overlap": overlap}
    require_same(grid.world, "arguments", {**options, "split": split, "task": task, "seed": seed})
    seed = gather_json(grid.world, torch.initial_seed())[0] if seed is None else seed
    options |= {"seed": seed, "kernel": kernel, "keep_features": keep_features}

    if not isinstance(data, str | os.PathLike) and not hasattr(type(data), "read_edges"):
        from dgcn.graph.pyg_data import distribute_data

        return distribute_data(data, grid, split, task, options)
    with together(grid.world):
        if task is not None:
            raise UsageError("a store's task is fixed when it is written; use dgcn partition --task")
        if isinstance(data, str | os.PathLike):
            from dgcn.partition import open_store

            data = open_store(os.fspath(data))
        identity = identity_of(data, grid.world_size)
    require_same(grid.world, "graphs", identity)
    graph = Graph(grid, data, split=split, **options)
    names = data.schema["class_names"] if isinstance(data, Store) and data.facts.task == "multiclass" else []
    if len(names) == 2 and not all(name.lstrip("-").isdecimal() for name in names):
        graph.positive_class = rarer_class(graph)  # The alphabet says nothing about which one matters.
    return graph


def wrap(
    model: Model, grid: Grid, reducer: Any = "dense", *, optimizer: torch.optim.Optimizer | None = None, **settings: Any
) -> Model:
    """`convert` the model, move it to the rank's device, and make `backward` sum its gradients over the ranks.

    Every rank starts from rank 0's weights. Ranks whose weights later differ raise an error.

    Args:
        model, grid: as for `convert`.
        reducer, optimizer, **settings: as for `dgcn.reducers.synchronise`.
    """
    from dgcn.reducers import synchronise

    converted = convert(model, grid).to(grid.device)
    synchronise(converted, grid, reducer, optimizer=optimizer, **settings)
    return converted


def loss(outputs: Tensor, graph: Graph, mask: Tensor | None = None, *, class_weights: ClassWeights = None) -> Tensor:
    """The task's mean loss over all ranks: cross-entropy, binary cross-entropy or squared error.

    Its value is the same on every rank, and its gradient is this rank's share.

    Args:
        outputs: a row for each vertex of the slice, or only for those in `mask`.
        graph, mask, class_weights: as for `dgcn.nn.Objective`.
    """
    return Objective(graph, mask, class_weights=class_weights).loss(outputs)


def score(outputs: Tensor, graph: Graph, mask: Tensor | None = None, metric: str = "auto") -> float:
    """A metric over all ranks.

    Args:
        outputs, graph, mask: as for `loss`.
        metric: as `--metric`; by default accuracy, ROC AUC, micro-F1 or RMSE, by task.
    """
    (value,) = Objective(graph, mask).scores(outputs, [metric]).values()
    return value


def mean_loss(terms: Tensor, graph: Graph) -> Tensor:
    """The mean of all ranks' terms, for a loss of your own.

    Args:
        terms: this rank's, of any shape, such as those of one of torch's losses with `reduction="none"`.
        graph: from `distribute`.
    """
    check_kind(graph, Graph, "dgcn.distribute")
    if terms.dim() == 0:
        raise UsageError("mean_loss takes the terms of a loss, not their mean or sum; pass reduction='none'")
    count = sum(gather_json(graph.grid.world, terms.numel()))
    if not count:
        raise DataError("no rank has a term of the loss")
    return with_total(terms.float().sum() / count, graph.grid.world)
