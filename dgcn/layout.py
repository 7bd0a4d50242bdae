"""The shape of a grid, who owns which vertices, and the sizes in which products travel. Free of torch and NumPy."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import Any

from dgcn.errors import UsageError

WHOLE_GRAPH_SHARE = 0.95
"""A layer that needs this share of the vertices takes them all, and so shares the unpruned plan."""
DEEP_PRUNING = 3
"""A pruned layer has its own copy of the adjacency, so models that are meant to be deep prune only their last few."""
FEATURE_PANEL_WIDTH = 64
"""How many of the features' columns their constant product replaces at a time."""

KEPT_DECODER_BYTES = 128 << 20
"""Of a perceptron decoder's hidden layer, for the edges and again for the negatives, from forward to backward."""

_BUFFER_BYTES = 128 << 20
_WIDTH_STEP = 64
_ONE_PEER_WIDTH = 2 * _WIDTH_STEP
"""Scattered rows are read faster in long pieces, and one peer's take no more room than two peers' short ones."""
_MOST_PANELS = 3
_LEAST_PANEL_ROWS = 2048
_LEAST_PANEL_ENTRIES = 48
"""Per row of a tile. Every tile passes over its rows again, which only long rows can afford."""
_LEAST_MESSAGE_WORK = 1 << 20
"""In entries of a block, of which a row counts as eight. Multiplying fewer takes about as long as sending a message."""


@dataclass(frozen=True)
class GridShape:
    """R×C ranks, numbered row by row: rank (i, j) is i·C + j."""

    rows: int
    columns: int

    def __post_init__(self) -> None:
        if self.rows < 1 or self.columns < 1:
            raise UsageError(f"a grid needs at least one row and one column, not {self}")

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def row_ranks(self, row: int) -> list[int]:
        return list(range(row * self.columns, (row + 1) * self.columns))

    def column_ranks(self, column: int) -> list[int]:
        return list(range(column, self.size, self.columns))

    def require_size(self, ranks: int) -> None:
        if self.size != ranks:
            fitting = ", ".join(map(str, self.all_for(ranks)))
            raise UsageError(f"grid {self} needs {self.size} ranks, but the job has {ranks}; it fits {fitting}")

    @classmethod
    def parse(cls, text: str) -> GridShape:
        match = re.fullmatch(r"\s*(\d+)\s*[xX×]\s*(\d+)\s*", text)
        if match is None:
            raise UsageError(f"a grid is written ROWSxCOLUMNS, such as 2x3, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def all_for(cls, ranks: int) -> list[GridShape]:
        return [cls(rows, ranks // rows) for rows in range(1, ranks + 1) if ranks % rows == 0]

    @classmethod
    def near_square(cls, ranks: int) -> GridShape:
        return min(cls.all_for(ranks), key=lambda shape: shape.rows + shape.columns)


@dataclass(frozen=True)
class Layout:
    """Rank p owns the vertices at positions bounds[p] to bounds[p + 1]."""

    shape: GridShape
    bounds: tuple[int, ...]
    num_edges: int = 0

    @property
    def num_vertices(self) -> int:
        return self.bounds[-1]

    def sizes(self, ranks: list[int]) -> list[int]:
        return [self.bounds[rank + 1] - self.bounds[rank] for rank in ranks]

    def widest_pass(self) -> int:
        least = _ONE_PEER_WIDTH if self._peers == 1 else 0
        return max(least, widest_pass(8 * self._peers * self.num_vertices // self.shape.size))

    def passes(self, width: int) -> list[range]:
        """The feature columns of each pass of a product."""
        step = self.widest_pass()
        return [range(start, min(width, start + step)) for start in range(0, width, step)]

    def panels(self, group_size: int) -> int:
        """Into how many messages an overlapped exchange is cut. A rank's own rows are one more stage, for free."""
        rows = (group_size - 1) * self.num_vertices // self.shape.size
        entries = (group_size - 1) * self.num_edges // max(1, self.num_vertices * self.shape.size)
        affordable = max(group_size - 1, entries // _LEAST_PANEL_ENTRIES)
        work = (self.num_edges + 8 * self.num_vertices) // self.shape.size
        worthwhile = min(rows // _LEAST_PANEL_ROWS, work // _LEAST_MESSAGE_WORK // max(1, self._peers))
        return max(1, min(affordable, worthwhile, _MOST_PANELS))

    @property
    def _peers(self) -> int:
        return self.shape.rows + self.shape.columns - 2


def block_owners(shape: GridShape, source_owners: Any, destination_owners: Any) -> Any:
    """An edge lies in its destination's row of the grid, and in its source's column."""
    return destination_owners // shape.columns * shape.columns + source_owners % shape.columns


def widest_pass(bytes_per_column: int) -> int:
    """How many columns one pass of an exchange takes, so that its buffers stay bounded."""
    return max(1, _BUFFER_BYTES // bytes_per_column // _WIDTH_STEP) * _WIDTH_STEP if bytes_per_column else sys.maxsize
