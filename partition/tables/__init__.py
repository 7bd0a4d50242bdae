"""Tables in text, Parquet and JSON, behind one interface that reads them a chunk at a time."""

from __future__ import annotations

from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.files import kind_of
from dgcn.partition.raw import Context
from dgcn.partition.tables.delimited import TextTable
from dgcn.partition.tables.table import Table
from dgcn.partition.tables.typed import ParquetTable, json_table


def open_table(name: str, parts: list[Path], role: str, context: Context) -> Table:
    """`role` is edges, features, labels or splits."""
    kinds = {kind_of(part): part for part in parts if part.stat().st_size}
    if set(kinds) <= {"text"}:
        context.used |= {"delimiter", "decimal", "no_header all", f"no_header {role}"}
    context.used |= {"header all", f"header {role}"}
    if set(kinds) == {"parquet"}:
        return ParquetTable(name, parts, context)
    if set(kinds) == {"json"} and len(parts) == 1:
        return json_table(parts[0], context)
    if odd := [part for kind, part in kinds.items() if kind != "text"]:
        raise DataError(f"the parts of {name} must be all text or all Parquet, and {odd[0]} is {kind_of(odd[0])}")
    return TextTable.sniffed(name, parts, role, context)
