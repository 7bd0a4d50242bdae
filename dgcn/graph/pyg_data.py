"""From a PyG `Data` or `HeteroData`, which every rank has whole, to a `Graph`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from dgcn.comm import bytes_of, require_same, together
from dgcn.errors import DataError, UsageError
from dgcn.graph.graph import Graph, Placement
from dgcn.graph.local import Form, LocalGraph
from dgcn.graph.placing import as_graph, family_of, fused_graph, named
from dgcn.graph.vertices import check_split
from dgcn.grid import Grid
from dgcn.layout import block_owners
from dgcn.partition import from_arrays
from dgcn.partition.orders import even_bounds, plain_order
from dgcn.partition.source import Task
from dgcn.sharded import Family, Part, Rows, unwrapped

_MASKS = ("train_mask", "val_mask", "test_mask")


def distribute_data(
    data: Any, grid: Grid, split: int | None, task: Task | None, assemble_limit: int, options: dict[str, Any]
) -> Graph:
    with together(grid.world):
        if isinstance(data, Graph):
            raise UsageError("this graph has been distributed already")
        if not hasattr(type(data), "stores"):
            hint = "; take one graph of it, as dataset[0]" if isinstance(data, torch.utils.data.Dataset) else ""
            raise UsageError(f"distribute takes a PyG Data or the path of a store, not a {type(data).__name__}{hint}")
        data = copy.copy(data)
    require_same(grid.world, "graphs (seed anything random in it)", _digests(data))
    if hasattr(type(data), "edge_types"):
        return _typed(data, grid, assemble_limit, options)

    with together(grid.world):
        form, ends, weights = _edges(data)
        size = data.num_nodes or 0
        _choose_split(data, size, split)
        is_fixed = _is_numbers(weights, len(ends[0]), 1) and weights is not None and bool(weights.isfinite().all())
        labels = _array(data.y) if _is_numbers(data.y, size, 2) else None
        sources, destinations, values = _array(ends[0]), _array(ends[1]), _array(weights) if is_fixed else None
        source = from_arrays(size, sources, destinations, values, labels=labels, task=task, order=_order(grid))
    local = LocalGraph(grid, source, form=form, **_for_kernel(options))
    family, vertices = family_of(local, assemble_limit)
    layouts = [vertices]
    if form == "edge_index":
        owners = _owners(source.read_vertices(0, size).origins, grid)
        layouts.append(_edge_rows(family, grid, owners[ends[0].cpu()], owners[ends[1].cpu()]))
    _shard(data._store, "", layouts, grid, options["dtype"])
    edges = data.adj_t if data.edge_index is None else data.edge_index
    if form != "edge_index":
        name = "adj_t" if data.edge_index is None else "edge_index"
        if weights is not None and not is_fixed:
            return fused_graph(data, local, vertices, None, None)
        data[name] = edges = edges.detach()  # so that the caller's own matrix gets no mark
    return fused_graph(data, local, vertices, edges, data.edge_weight if is_fixed and form == "edge_index" else None)


def _typed(data: Any, grid: Grid, assemble_limit: int, options: dict[str, Any]) -> Graph:
    """Each type of vertices has a layout of its own, and each type of edges a block on every rank."""
    empty = np.zeros(0, np.int64)
    family = family_of(LocalGraph(grid, from_arrays(0, empty, empty), **_for_kernel(options)), assemble_limit)[0]
    owners = {}
    for store in data.node_stores:
        size = store.num_nodes or 0
        owners[store._key] = _owners(plain_order(_order(grid), np.zeros(size, np.int64)), grid)
        own = (owners[store._key] == grid.rank).nonzero().view(-1).to(grid.device)
        _shard(store, store._key, [family.homes.setdefault(size, Rows.of(family, size, own))], grid, options["dtype"])
        family.elements += size
    for store in data.edge_stores:
        layouts, edges, types = [], store.get("edge_index"), store._key[::2]
        if _is_edge_index(edges) and all(name in owners for name in types):
            for name, ends in zip(types, edges, strict=True):
                if len(stray := ends[(ends < 0) | (ends >= len(owners[name]))]):
                    raise DataError(f"an edge of {store._key} names {name} {int(stray[0])} of {len(owners[name]):,}")
            layouts = [_edge_rows(family, grid, *(owners[n][ends.cpu()] for n, ends in zip(types, edges, strict=True)))]
            family.elements += layouts[0].size
        _shard(store, str(store._key), layouts, grid, options["dtype"])
    _shard(data._global_store, "", [], grid, options["dtype"])
    return as_graph(data, Placement(grid, family, {"grid": grid, "kernel": family.wire.kernel}))


def _order(grid: Grid) -> str:
    return "natural" if grid.world_size == 1 else "balanced"


def _for_kernel(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"dtype": torch.bfloat16 if options["dtype"] == torch.bfloat16 else torch.float32}


def _owners(origins: np.ndarray, grid: Grid) -> Tensor:
    """The rank of each vertex, for vertices that stand in this order and are cut evenly, as `from_arrays` cuts them."""
    ranks = torch.repeat_interleave(torch.tensor(even_bounds(len(origins), grid.world_size)).diff()).int()
    return torch.empty_like(ranks).index_copy_(0, torch.from_numpy(origins), ranks)


def _edge_rows(family: Family, grid: Grid, source_owners: Tensor, destination_owners: Tensor) -> Rows:
    own = block_owners(grid.shape, source_owners, destination_owners) == grid.rank
    return Rows.of(family, len(own), own.nonzero().view(-1).to(grid.device))


def _shard(store: Any, prefix: str, layouts: list[Rows], grid: Grid, dtype: torch.dtype | None) -> None:
    """Shard what is as long as one of the layouts, of which the edges' is last. All else stays whole and plain."""
    for name, value in list(store.items()):
        if name == "x" and isinstance(value, Tensor):
            value = value.to_dense().to(dtype or value.dtype)
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.requires_grad or not value.dim():
            store[name] = value.to(grid.device) if hasattr(value, "sparse_sizes") or torch.is_tensor(value) else value
            continue
        value, dim = unwrapped(value), int(name == "edge_index" and value.dim() == 2)
        fitting = [rows for rows in layouts if rows.size == value.shape[dim]]
        if not fitting:
            store[name] = value.to(grid.device)
            continue
        rows = fitting[-1 if name.startswith("edge") else 0]
        own = value.index_select(dim, rows.ids.to(value.device)).to(grid.device)
        store[name] = named(f"{prefix}.{name}", Part(own, rows, dim))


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
    elif name == "edge_index" and _is_edge_index(edges):
        ends = unwrapped(edges)
        return "edge_index", (ends[0], ends[1]), getattr(data, "edge_weight", None)
    else:
        found = f"a dense {list(edges.shape)}" if isinstance(edges, Tensor) else f"a {type(edges).__name__}"
        raise DataError(f"data.{name} is {found}; give edge_index as a [2, edges] tensor, or a sparse matrix")
    if tuple(shape) != (data.num_nodes, data.num_nodes):
        raise DataError(f"data.{name} is {list(shape)}, but the graph has {data.num_nodes} vertices")
    unweighted = weights is None or (_is_numbers(weights, len(sources), 1) and bool((weights == 1).all()))
    return form, (sources, destinations), None if unweighted else weights


def _is_edge_index(edges: Any) -> bool:
    return isinstance(edges, Tensor) and edges.layout == torch.strided and edges.dim() == 2 and len(edges) == 2


def _is_numbers(values: Any, length: int, most_dims: int) -> bool:
    """Whether it is a row of constants for each of `length` vertices or edges."""
    is_dense = isinstance(values, Tensor) and values.layout == torch.strided and not values.requires_grad
    return is_dense and 1 <= values.dim() <= most_dims and len(values) == length


def _choose_split(data: Any, size: int, split: int | None) -> None:
    """A one-dimensional mask serves every split, as WikiCS's test mask does."""
    masks = {name: data[name] for name in _MASKS if _is_numbers(getattr(data, name, None), size, 2)}
    masks = {name: mask for name, mask in masks.items() if ((mask == 0) | (mask == 1)).all()}
    if split is not None:
        check_split(split, min((mask.shape[1] for mask in masks.values() if mask.dim() == 2), default=1))
    for name, mask in masks.items():
        data[name] = (mask if split is None or mask.dim() == 1 else mask[:, split]).bool()


def _digests(data: Any) -> Mapping[str, Any]:
    return {
        f"{getattr(store, '_key', None) or 'data'}.{name}": [_digest(tensor) for tensor in _dense_parts(value)]
        for store in data.stores
        for name, value in store.items()
    }


def _dense_parts(value: Any) -> list[Tensor]:
    if hasattr(value, "sparse_sizes"):
        return [part for part in value.coo() if part is not None]
    if isinstance(value, Tensor) and value.layout != torch.strided:
        entries = value.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return [unwrapped(value)] if isinstance(value, Tensor) else []


def _digest(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} {xxh3_64_hexdigest(bytes_of(tensor.cpu().contiguous()).numpy().data)}"


def _array(tensor: Any) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
