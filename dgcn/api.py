"""The calls that turn a PyG script into a distributed one. All of them are collective."""

from __future__ import annotations

import json
import os
import random
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dgcn.comm import meet, require_same, together
from dgcn.comm.sharded import is_replica
from dgcn.comm.transfer import broadcast_bytes
from dgcn.errors import DataError, UsageError
from dgcn.graph import Graph, LocalGraph
from dgcn.graph.pyg_data import distribute_data
from dgcn.graph.stored import stored_graph
from dgcn.graph.vertices import check_kind
from dgcn.grid import Grid
from dgcn.launch import LaunchOptions, connect, outside_timeout
from dgcn.layout import GridShape
from dgcn.nn.convert import convert
from dgcn.nn.losses import Objective
from dgcn.nn.objective import ClassWeights, rarer_class
from dgcn.partition import GraphRequest, ensure_store
from dgcn.partition.identity import identity_of
from dgcn.partition.source import Task
from dgcn.partition.store import Store
from dgcn.reducers import Reducer
from dgcn.reducers.replicas import broadcast_from_first
from dgcn.reducers.synchroniser import attach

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
    split: int | None = 0,
    task: Task | None = None,
    seed: int | None = None,
    kernel: str = "auto",
    dtype: torch.dtype | None = None,
    activation_bits: int = 32,
    overlap: bool = True,
    keep_features: bool = True,
    assemble_limit: int = 2**30,
) -> Graph:
    """The graph in sharded tensors, which mean what they mean in PyG while each rank holds only its own rows.

    Every rank also takes rank 0's state of torch's, NumPy's and Python's generators.

    Args:
        data: a PyG `Data` or `HeteroData`, which every rank passes whole; or the path of a store, of which each reads
            only its part; or anything else that `dgcn train --graph` takes, such as a dataset's name.
        grid: from `start`.
        split: which of the store's splits, or which column of a `Data`'s two-dimensional masks; None keeps all columns.
        task: for a `Data`, "multiclass", "multilabel" or "regression"; by default, one column of integers in `y`
            is multiclass, several columns of 0 and 1 are multi-label, and the rest is regression.
        seed: of dropout and stochastic rounding; by default torch's seed, also one that is set later.
        kernel, activation_bits, overlap: as the flags of `dgcn train`.
        dtype: of `x`, such as `torch.bfloat16`; by default a `Data`'s own, and float32 for a store.
        keep_features: False saves memory by letting the first layer's product overwrite `graph.x`, which then reads
            NaN. It suits models in which one `GCNConv` is the only reader of `graph.x`.
        assemble_limit: the most bytes of a tensor that every rank assembles for an operation that has no sharded form.
    """
    check_kind(grid, Grid, "dgcn.start")
    meet(grid.world, "distribute")
    options: dict[str, Any] = {"dtype": dtype, "activation_bits": activation_bits, "overlap": overlap}
    others = {"split": split, "task": task, "seed": seed, "assemble_limit": assemble_limit}
    require_same(grid.world, "arguments", options | others)
    _share_generators(grid)
    options |= {
        "seed": seed,
        "kernel": kernel,
        "keep_features": keep_features,
    }

    if not isinstance(data, str | os.PathLike) and not hasattr(type(data), "read_edges"):
        return distribute_data(data, grid, split, task, assemble_limit, options)
    if task is not None:
        raise UsageError("a store's task is fixed when it is written; use dgcn partition --task")
    if split is None:
        raise UsageError("a store gives the masks of one split; name it by its number")
    if isinstance(data, str | os.PathLike):
        request = GraphRequest(graph=os.fspath(data))
        data = outside_timeout(grid.world, lambda: ensure_store(request, show_progress=grid.rank == 0))
    with together(grid.world):
        identity = identity_of(data, grid.world_size)
    require_same(grid.world, "graphs", identity)
    options["dtype"] = dtype or torch.float32
    local = LocalGraph(grid, data, split=split, **options)
    names = data.schema["class_names"] if isinstance(data, Store) and data.facts.task == "multiclass" else []
    if len(names) == 2 and not all(name.lstrip("-").isdecimal() for name in names):
        local.positive_class = rarer_class(local)  # The alphabet says nothing about which one matters.
    return stored_graph(local, data, assemble_limit)


def _share_generators(grid: Grid) -> None:
    """A plain tensor must be the same on all ranks, also one that is drawn."""
    if grid.world_size == 1:
        return
    on_gpu = grid.device.type == "cuda"
    torchs = [torch.get_rng_state(), *([torch.cuda.get_rng_state(grid.device)] if on_gpu else [])]
    own = [[state.tolist() for state in torchs], np.random.get_state(legacy=False), random.getstate()]
    states, numpys, (version, words, spare) = json.loads(
        broadcast_bytes(grid.world, json.dumps(own, default=np.ndarray.tolist).encode())
    )
    torch.set_rng_state(torch.tensor(states[0], dtype=torch.uint8))
    if on_gpu:
        torch.cuda.set_rng_state(torch.tensor(states[1], dtype=torch.uint8), grid.device)
    np.random.set_state(numpys)
    random.setstate((version, tuple(words), spare))


def wrap(
    model: Model, grid: Grid, reducer: Any = "dense", *, optimizer: torch.optim.Optimizer | None = None, **settings: Any
) -> Model:
    """`convert` the model, move it to the rank's device, and send its gradients through a reducer.

    A model gives the same results without this, but holds a message for each edge. Every rank starts from rank 0's
    weights, and ranks whose weights later differ raise an error.

    Args:
        model, grid: as for `convert`.
        reducer, optimizer, **settings: as for `dgcn.reducers.synchronise`.
    """
    converted = convert(model, grid).to(grid.device)
    meet(grid.world, "wrap")
    learned = [tensor for tensor in converted.parameters() if tensor.requires_grad]
    if reducer == "dense" and not settings and (not learned or any(map(nn.parameter.is_lazy, learned))):
        # There are no buckets to plan yet, so each gradient is summed by itself, as in a model that is not wrapped.
        tensors = (*converted.parameters(), *converted.buffers())
        broadcast_from_first(grid.world, (one for one in tensors if is_replica(one) and not nn.parameter.is_lazy(one)))
        return converted
    options = {name: settings.pop(name) for name in ("overlap", "double_buffer") if name in settings}
    attach(converted, Reducer(reducer, grid, **settings), optimizer, on_sharded_rows=True, **options)
    return converted


def loss(outputs: Tensor, graph: Graph, mask: Tensor | None = None, *, class_weights: ClassWeights = None) -> Tensor:
    """The task's mean loss: cross-entropy, binary cross-entropy or squared error.

    Args:
        outputs: a row for each vertex, or only for those in `mask`.
        graph, mask, class_weights: as for `dgcn.nn.Objective`.
    """
    return Objective(graph, mask, class_weights=class_weights).loss(outputs)


def score(outputs: Tensor, graph: Graph, mask: Tensor | None = None, metric: str = "auto") -> float:
    """A metric, for which no rank assembles the outputs.

    Args:
        outputs, graph, mask: as for `loss`.
        metric: as `--metric`; by default accuracy, ROC AUC, micro-F1 or RMSE, by task.
    """
    (value,) = Objective(graph, mask).scores(outputs, [metric]).values()
    return value


def mean_loss(terms: Tensor, graph: Graph) -> Tensor:
    """`terms.mean()`, in float32.

    Args:
        terms: of any shape, such as those of one of torch's losses with `reduction="none"`.
        graph: from `distribute`.
    """
    check_kind(graph, Graph, "dgcn.distribute")
    if terms.dim() == 0:
        raise UsageError("mean_loss takes the terms of a loss, not their mean or sum; pass reduction='none'")
    if not terms.numel():
        raise DataError("the loss has no terms")
    return terms.float().mean()
