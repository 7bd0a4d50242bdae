"""From a store to a `Graph`. No rank reads more than its own rows."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange, gather_json, together
from dgcn.graph.graph import Graph
from dgcn.graph.local import LocalGraph
from dgcn.graph.placing import Attributes, family_of, fused_graph, named
from dgcn.layout import block_owners
from dgcn.partition.orders import even_bounds
from dgcn.partition.source import HELD_OUT, EdgeRows, GraphSource
from dgcn.partition.store import Store
from dgcn.sharded import Part, Rows, deferred
from dgcn.summa import route_to


def stored_graph(local: LocalGraph, source: GraphSource, assemble_limit: int) -> Graph:
    """Fused layers never look at `edge_index`, so the edges are listed only when something else does."""
    family, vertices = family_of(local, assemble_limit)
    names = "x", "y", "train_mask", "val_mask", "test_mask"
    tensors: dict[str, Any] = {name: named(name, Part(getattr(local, name), vertices)) for name in names}
    size = sum(gather_json(family.world, int(local.adj_t.flow.adjacency.incoming[False].count.sum())))

    @cache
    def listed() -> tuple[Rows, Tensor, Tensor]:
        family.operation = "listing the edges", 0
        family.meet()
        ids, ends, weights = _block_edges(local, source)
        return Rows.of(family, size, ids), ends, weights

    like = torch.empty(2, size, dtype=torch.int64, device="meta")
    edges = deferred(family, "edge_index", lambda: Part(listed()[1], listed()[0], 1), like)
    weights = None
    if local.facts.weights == "given":
        weights = deferred(family, "edge_weight", lambda: Part(listed()[2], listed()[0]), like[0].float())
    tensors |= {"edge_index": edges, "edge_weight": weights}
    if isinstance(source, Store) and source.facts.task == "link":
        for name, pairs in own_pairs(source, family.world).items():
            count = source.count_pairs(name)
            ids = torch.arange(*even_bounds(count, family.world.size)[family.world.rank :][:2], device=pairs.device)
            tensors[name] = named(name, Part(pairs.long(), Rows.of(family, count, ids), 1))
    if find_spec("torch_geometric") is None:
        width = local.facts.num_features
        data = Attributes(**tensors, num_nodes=vertices.size, num_features=width, num_node_features=width)
    else:
        from torch_geometric.data import Data

        data = Data(**tensors)
    return fused_graph(data, local, vertices, edges, weights)


def own_pairs(store: Store, world: Communicator) -> dict[str, Tensor]:
    """This rank's share of each list of held-out pairs. Collective."""
    with together(world):
        shares = {name: store.read_pairs(name, world.rank, world.size) for name in HELD_OUT}
    return {name: torch.from_numpy(pairs).to(world.device) for name, pairs in shares.items()}


def _block_edges(local: LocalGraph, source: GraphSource) -> tuple[Tensor, Tensor, Tensor]:
    """The number, ends and weight of each edge of this rank's block. Edges are numbered in the store's order."""
    grid, span = local.grid, local.positions
    with together(grid.world):
        rows = source.read_edges(span.start, span.stop)
    own = _one_by_one(rows, span.start, are_counts=local.facts.weights == "counts")
    sources, destinations, weights = (torch.from_numpy(array).to(grid.device) for array in own)
    first = sum(gather_json(grid.world, len(sources))[: grid.rank])
    source_ids = route_to(sources, local.layout.bounds, grid.world, local.wire).gather(local.origins)
    table = torch.stack(
        [torch.arange(len(sources), device=grid.device) + first, source_ids, local.origins[destinations]], 1
    )
    source_owners = torch.bucketize(sources, sources.new_tensor(local.layout.bounds[1:]), right=True)
    owners = block_owners(grid.shape, source_owners, grid.rank)
    masks = [owners == rank for rank in grid.shape.row_ranks(grid.row)]
    table, weights = (exchange(grid.row_group, [t[m] for m in masks], kind="adjacency")[0] for t in (table, weights))
    return table[:, 0].contiguous(), table[:, 1:].t().contiguous(), weights


def _one_by_one(rows: EdgeRows, start: int, *, are_counts: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each edge's source position, row in the slice and weight, row by row with the loops last."""
    destinations = np.concatenate([np.repeat(np.arange(len(rows.offsets) - 1), np.diff(rows.offsets)), rows.loop_rows])
    sources = np.concatenate([rows.columns, rows.loop_rows + start]).astype(np.int64)
    weights = np.ones(len(rows.columns), np.float32) if rows.weights is None else rows.weights
    weights = np.concatenate([weights, rows.loop_weights])
    order = np.argsort(destinations, kind="stable")
    order = np.repeat(order, weights[order].astype(np.int64)) if are_counts else order
    return sources[order], destinations[order], weights[order]
