"""Tables in text, Parquet and JSON, behind one interface that reads them a chunk at a time."""

from __future__ import annotations

from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.files import kind_of
from dgcn.partition.raw import Context
from dgcn.partition.tables.delimited import TextTable
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.hive import with_folder_columns
from dgcn.partition.tables.table import Table
from dgcn.partition.tables.typed import JsonTable, ParquetTable

_GLANCED_PARTS = 8


def open_table(name: str, parts: list[Path], role: str, context: Context) -> Table:
    """`role` is edges, features, labels or splits."""
    flags = FileFlags(context, role, name)
    parts = [part for part in parts if part.stat().st_size][: _GLANCED_PARTS if context.glance else None]
    kinds = {kind_of(part): part for part in parts}
    if len(kinds) > 1 or not set(kinds) <= {"text", "parquet", "json"}:
        kind, part = next((kind, part) for kind, part in reversed(kinds.items()) if kind != "text")
        raise DataError(f"the parts of {name} must be all text, all Parquet or all JSON, and {part} is {kind}")
    if set(kinds) <= {"text"}:
        return with_folder_columns(TextTable.sniffed(parts, flags), parts)
    flags.header(typed=True)
    return with_folder_columns((ParquetTable if "parquet" in kinds else JsonTable)(parts, flags), parts)
