"""A block's entries one by one, for work that needs a value for each edge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dgcn.summa.neighbourhoods import Neighbourhoods
from dgcn.summa.routes import Route


@dataclass(frozen=True)
class BlockEntries:
    """The edges that one rank computes for a layer: those of its block, and the self-loops of its slice.

    Each edge into the layer's outputs is on one rank. A row travels to a rank once, however many entries use it.
    """

    sources: Route
    """Gathers, from a matrix over the layer's inputs, each entry's source."""
    destinations: Route
    """Reduces a row for each entry into a matrix over the layer's outputs."""
    origins: Tensor
    """int64 [2, entries]: the original ids of the two ends, as in `edge_index`."""
    multiplicities: Tensor | None = None
    """float32 [entries]: for how many repeats of an edge each entry stands; None means ones."""

    @classmethod
    def of(cls, neighbourhoods: Neighbourhoods) -> BlockEntries:
        """Collective."""
        neighbours, moves = neighbourhoods.by_destination(), neighbourhoods.exchanges
        rows, columns = neighbours.rows[neighbours.block.entry_rows()], neighbours.columns[neighbours.block.columns]
        row_origins, column_origins = neighbourhoods.ordered.origins
        routes = replace(moves.sources, index=columns), replace(moves.destinations, index=rows)
        return cls(*routes, torch.stack([column_origins[columns], row_origins[rows]]), neighbours.block.values)
