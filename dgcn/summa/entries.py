"""A block's entries one by one, for layers whose messages are not a sparse product."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.routes import Route


@dataclass(frozen=True)
class BlockEntries:
    """The edges that one rank computes for a layer: those of its block, then the self-loops of its slice.

    Each edge into the layer's outputs is on one rank. A row travels to a rank once, however many entries use it.
    """

    sources: Route
    """Gathers, from a matrix over the layer's inputs, each entry's source."""
    destinations: Route
    """Reduces a row for each entry into a matrix over the layer's outputs."""
    origins: Tensor
    """int64 [2, entries]: the original ids of the two ends, as in `edge_index`. Masks on edges are keyed by them."""
    multiplicities: Tensor | None
    """float32 [entries]: for how many repeats of an edge each entry stands; None means ones."""
    weights: Tensor | None
    """float32 [entries], if the graph was given weights."""

    def positions_in(self, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """Each entry's column in the `edge_index` that the graph was made from. Repeats of an edge get one each."""
        device = self.origins.device
        weights = None if edge_weight is None or self.weights is None else edge_weight.to(device)
        keys, order = _sorted(edge_index.to(device), weights)
        own_keys, own_order = _sorted(self.origins, None if weights is None else self.weights)
        repeat = torch.arange(len(own_keys), device=device) - torch.searchsorted(own_keys, own_keys)
        found = torch.searchsorted(keys, own_keys) + repeat
        if (found >= len(keys)).any() or not torch.equal(keys[found], own_keys):
            raise UsageError("the graph has edges that this edge_index lacks")
        return torch.empty_like(found).index_copy_(0, own_order, order[found])


def list_entries(
    adjacency: Adjacency, routes: tuple[Route, Route], used_rows: Tensor, inputs: Tensor, outputs: Tensor
) -> BlockEntries:
    """Of the block's `used_rows`, for a layer whose `inputs` and `outputs` have these original ids. Collective."""
    (rows, columns), height, width = routes, adjacency.block.num_rows, adjacency.block.num_columns
    block = adjacency.wire.kernel.select(adjacency.block, used_rows, None, width)
    kept = torch.isin(adjacency.origins[adjacency.loop_rows], outputs)
    loops = adjacency.loop_rows[kept]
    sources = columns.at(torch.cat([block.columns, loops + adjacency.columns.own_start]), width)
    destinations = rows.at(torch.cat([used_rows[block.entry_rows()], loops + adjacency.rows.own_start]), height)
    origins = torch.stack([sources.gather(inputs), destinations.gather(outputs)])
    values = None if block.values is None else torch.cat([block.values, adjacency.loop_weights[kept]])
    counts, weights = (None, values) if adjacency.has_weights else (values, None)
    return BlockEntries(sources, destinations, origins, counts, weights)


def _sorted(ends: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """One key for each edge, ascending, and the edges in that order. Repeats go by weight, then as they came."""
    keys = ends[0].long() << 32 | ends[1]
    order = torch.arange(len(keys), device=keys.device) if weights is None else weights.float().argsort(stable=True)
    keys, by_key = keys[order].sort(stable=True)
    return keys, order[by_key]
