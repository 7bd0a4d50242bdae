"""From a PyG `Data` to a distributed graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgcn.comm import require_same, together
from dgcn.errors import DataError, UsageError
from dgcn.graph.graph import Form, Graph
from dgcn.graph.vertices import check_split
from dgcn.grid import Grid
from dgcn.partition import from_arrays
from dgcn.partition.source import Task

_MASKS = ("train_mask", "val_mask", "test_mask")


def distribute_data(data: Any, grid: Grid, split: int, task: Task | None, options: dict[str, Any]) -> Graph:
    with together(grid.world):
        if hasattr(type(data), "edge_types") or not hasattr(type(data), "num_nodes"):
            hint = "; take one graph of it, as dataset[0]" if isinstance(data, torch.utils.data.Dataset) else ""
            raise UsageError(f"distribute takes a PyG Data or the path of a store, not a {type(data).__name__}{hint}")
        form, edges, weights = _edges(data)
        size = data.num_nodes or 0
        x, y = _tensor(data, "x"), _tensor(data, "y")
        masks = _masks(data, size, split)
        # Alone, a rank keeps the original order, so that a stray data.y or data.train_mask still lines up.
        order = "natural" if grid.world_size == 1 else "balanced"
        sources, destinations, values, features, labels = map(_array, (*edges, weights, x, y))
        source = from_arrays(size, sources, destinations, values, features, labels, task=task, order=order)
    digests = {name: int((mask * torch.arange(1, size + 1).square()).sum()) for name, mask in masks.items()}
    require_same(grid.world, "graphs (seed anything random in it)", {**vars(source.facts), **digests, "form": form})

    graph = Graph(grid, source, form=form, **options)
    # Labels keep their own shape and type, and masks may overlap, neither of which a source can say.
    origins = graph.origins.cpu()
    for name, values in {**masks, **({} if y is None else {"y": y})}.items():
        setattr(graph, name, values[origins].to(grid.device))
    return graph


def _edges(data: Any) -> tuple[Form, tuple[Tensor, Tensor], Tensor | None]:
    """The sources, destinations and weights. As in PyG's layers, a matrix has a row for each destination."""
    name = next((name for name in ("edge_index", "adj_t") if getattr(data, name, None) is not None), None)
    if name is None:
        raise DataError("the Data has neither edge_index nor adj_t")
    edges = getattr(data, name)
    form: Form
    if type(edges).__name__ == "SparseTensor" and hasattr(edges, "coo"):
        form, shape = "SparseTensor", edges.sparse_sizes()
        destinations, sources, weights = edges.coo()
    elif isinstance(edges, Tensor) and edges.layout != torch.strided:
        form, shape, entries = "torch.sparse", edges.shape, edges.to_sparse_coo().coalesce()
        (destinations, sources), weights = entries.indices()[:2], entries.values()
    elif name == "edge_index" and isinstance(edges, Tensor) and edges.dim() == 2 and len(edges) == 2:
        ends = getattr(edges, "as_tensor", lambda: edges)()  # PyG's EdgeIndex
        return "edge_index", (ends[0], ends[1]), _fixed(_tensor(data, "edge_weight", detach=False))
    else:
        found = f"a dense {list(edges.shape)}" if isinstance(edges, Tensor) else f"a {type(edges).__name__}"
        raise DataError(f"data.{name} is {found}; give edge_index as a [2, edges] tensor, or a sparse matrix")
    if tuple(shape) != (data.num_nodes, data.num_nodes):
        raise DataError(f"data.{name} is {list(shape)}, but the graph has {data.num_nodes} vertices")
    unweighted = weights is None or (weights.dim() == 1 and bool((weights == 1).all()))
    return form, (sources, destinations), None if unweighted else _fixed(weights)


def _fixed(weights: Tensor | None) -> Tensor | None:
    if weights is not None and weights.requires_grad:
        raise UsageError("cannot distribute edge weights that require a gradient; detach them")
    return weights


def _masks(data: Any, size: int, split: int) -> dict[str, Tensor]:
    """A one-dimensional mask serves every split, as WikiCS's test mask does."""
    masks = {name: mask for name in _MASKS if (mask := _tensor(data, name)) is not None}
    for name, mask in masks.items():
        if mask.dim() not in (1, 2) or len(mask) != size or not ((mask == 0) | (mask == 1)).all():
            raise DataError(
                f"data.{name} must be a bool for each of {size} vertices, not {mask.dtype}{list(mask.shape)}"
            )
    check_split(split, min((mask.shape[1] for mask in masks.values() if mask.dim() == 2), default=1))
    return {name: (mask[:, split] if mask.dim() == 2 else mask).bool() for name, mask in masks.items()}


def _tensor(data: Any, name: str, *, detach: bool = True) -> Tensor | None:
    value = getattr(data, name, None)
    if value is None:
        return None
    if not isinstance(value, Tensor | np.ndarray):
        raise DataError(f"data.{name} must be a tensor, not a {type(value).__name__}")
    tensor = torch.as_tensor(value).cpu()
    return (tensor.detach() if detach else tensor).to_dense()


def _array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
