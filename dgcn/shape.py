"""The shape of a process grid. Free of torch, so that planning and partitioning can use it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dgcn.errors import UsageError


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
