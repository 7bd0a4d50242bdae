"""Features, labels and splits in files of their own, before it is known which vertices the graph has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.ids import Ids, VertexIds, joined
from dgcn.partition.raw import Context
from dgcn.partition.tables import words
from dgcn.partition.tables.cells import has_fractions, is_list, read_ids
from dgcn.partition.tables.table import Cells, Doubt, Table

Part = TypeVar("Part")


@dataclass(frozen=True)
class VertexFile(Generic[Part]):
    name: str
    rows: int
    keys: Ids | None
    """Each row's id. Without them, row k belongs to the k-th vertex."""
    place: Callable[[VertexIds, np.ndarray], Part]
    """Takes the vertices and each row's position among them, which is −1 for a row to drop."""
    doubt: Doubt | None = None
    complete: bool = True
    """As features, it lists every vertex."""


@dataclass(frozen=True, eq=False)
class KeyedTable:
    table: Table
    keys: Ids | None
    rows: int
    others: list[int]
    """The columns that are neither the id nor a row number."""
    id_column: int | None

    @classmethod
    def of(cls, table: Table, role: str, context: Context) -> KeyedTable:
        column = _id_column(table, role, context)
        row_numbers = table.named(words.ROW_NUMBER) if len(table.names) > 1 else []
        others = [other for other in range(len(table.names)) if other != column and other not in row_numbers]
        if column is None:
            context.note(f"{table.name} has no id column, so its rows are the vertices in order (see --id-column)")
            keys, rows = None, sum(len(cells) for (cells,) in table.chunks([0]))
        else:
            context.note(f"the ids in {table.name} are column {table.title(column)}")
            keys = joined([read_ids(cells) for (cells,) in table.chunks([column])])
            rows = len(keys)
        for ignored in (other for other in row_numbers if other != column):
            context.note(f"column {ignored} of {table.name} has no name, so it was taken for row numbers and ignored")
        if not rows:
            raise DataError(f"{table.name} has no rows")
        return cls(table, keys, rows, others, column)

    def file(self, place: Callable[[VertexIds, np.ndarray], Part]) -> VertexFile[Part]:
        table, column, request = self.table, self.id_column, self.table.flags.context.request
        # Where every vertex must have one row, a row too many is noticed.
        is_whole = table.flags.role == "features" and not request.impute and request.unknown_vertices != "drop"
        doubt = table.doubt([] if column is None else [column], settles_numbers=column is None or is_whole)
        return VertexFile(table.name, self.rows, self.keys, place, doubt)

    def named(self, names: frozenset[str]) -> list[int]:
        return sorted(set(self.table.named(names)).intersection(self.others))

    def whole_column(self, column: int) -> Cells:
        """For the few columns that may stay in memory."""
        chunks = [cells for (cells,) in self.table.chunks([column])]
        kinds = {cells.values.type for cells in chunks} - {pa.null()}
        kind = kinds.pop() if len(kinds) == 1 else pa.string()
        values = pa.concat_arrays([cells.values.cast(kind) for cells in chunks])
        decimal, table = chunks[0].decimal, self.table

        def where(row: int) -> str:
            for (cells,) in table.chunks([column]):
                if row < len(cells):
                    return cells.where(row)
                row -= len(cells)
            return table.name

        return Cells(values, table.title(column), where, decimal)


def _id_column(table: Table, role: str, context: Context) -> int | None:
    if (chosen := table.flags.get("id_column", only_scoped=True)) is None:
        # A flag for all files binds only those that can have the column.
        chosen = table.flags.peek("id_column")
        fits = chosen is not None and (chosen in table.names if table.has_own_ids else table.lookup(chosen) is not None)
        must = not table.has_own_ids and (role == "features" or (table.has_header and not context.request.features))
        binds = chosen is not None and (chosen.lower() == "none" or (len(table.names) > 1 and (fits or must)))
        chosen = table.flags.get("id_column") if binds else None
    if chosen is not None:
        return None if chosen.lower() == "none" else table.column(chosen, "--id-column")
    if len(table.names) == 1:
        return 0 if table.has_own_ids else None
    trained = _trained_id(context)
    if trained in table.names and table.has_header:
        return table.names.index(trained)
    if named := table.named(words.ID):
        if len(named) > 1:
            titles = " and ".join(map(table.title, named[:2]))
            raise DataError(f"{table.name}: both {titles} may hold the ids; choose with --id-column")
        return named[0]
    row_numbers = table.named(words.ROW_NUMBER)
    first = next((column for column in range(len(table.names)) if column not in row_numbers), 0)
    suffixed = [column for column, name in enumerate(table.names) if name.lower().endswith(("_id", " id"))]
    if first in suffixed or first in table.named(words.WEAK_ID):
        return first
    if candidates := [column for column in suffixed if _could_be_ids(table.sample[column], 1.0)]:
        return candidates[0]
    if row_numbers and first != table.index and _rivals_row_numbers(table, first, role):
        table.flags.ask(
            f"{table.name}: the ids may be the unnamed column {row_numbers[0]} or column {table.title(first)}; choose"
            " with --id-column"
        )
    if row_numbers or table.index is not None:
        return row_numbers[0] if row_numbers else table.index
    if 0 in table.named(words.LABEL | words.SPLIT) or (table.has_header and words.role_of(table.names[0])):
        return None
    return 0 if _could_be_ids(table.sample[0], 0.9 if role == "features" else 0.0) else None


def _rivals_row_numbers(table: Table, column: int, role: str) -> bool:
    """Among features, ids that are no row numbers would match no edge if they were passed over, and be noticed."""
    cells = list(map(str, table.sample[column].to_pylist()))
    is_small = all(cell.isdecimal() and len(cell) < 12 and int(cell) <= 1.1 * table.estimated_rows for cell in cells)
    is_key = len(table.names) > 2 and len(cells) > 3 and _could_be_ids(table.sample[column], 1.0)
    return is_key and (is_small or role != "features") and column not in table.named(words.LABEL)


def _trained_id(context: Context) -> Any:
    encoding = context.schema and context.schema["features"]["encoding"]
    return encoding and encoding["id"]


def _could_be_ids(values: pa.Array, least_share: float) -> bool:
    if (
        is_list(values)
        or pa.types.is_floating(values.type)
        or pa.types.is_boolean(values.type)
        or has_fractions(values)
    ):
        return False
    distinct = len(values.unique())
    return distinct >= least_share * len(values) and distinct >= min(3, len(values))


def same_file(first: str | None, second: str | None) -> bool:
    return (
        bool(first and second) and Path(str(first)).expanduser().resolve() == Path(str(second)).expanduser().resolve()
    )


def scattered(values: np.ndarray, positions: np.ndarray, count: int, missing: float) -> np.ndarray:
    """One row per vertex, from rows in the file's order."""
    placed, kept = np.full((count, *values.shape[1:]), missing, values.dtype), positions >= 0
    placed[positions[kept]] = values[kept]
    return placed


def first_conflict(values: np.ndarray, placed: np.ndarray, positions: np.ndarray) -> int | None:
    """The first row that another row of the same vertex overwrote with something else."""
    theirs = placed[positions]
    same = ((theirs == values) | ((theirs != theirs) & (values != values))).reshape(len(values), -1).all(axis=1)
    differs = ~same & (positions >= 0)
    return int(np.argmax(differs)) if differs.any() else None
