"""The columns that Spark and Hive keep in the names of folders, such as split=train/."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.tables import words
from dgcn.partition.tables.table import Cells, Table

_READ_UNASKED = words.SPLIT | words.LABEL | words.SOURCE | words.TARGET


def inner_folders(name: str, part: Path) -> tuple[str, ...]:
    """Those between a part and the folder, or the fixed start of the glob, that a flag names."""
    named = Path(name).expanduser()
    fixed = named.parts if named.exists() else itertools.takewhile(lambda p: not glob.has_magic(p), named.parts)
    return part.parts[len(tuple(fixed)) : -1]


def with_folder_columns(table: Table, parts: list[Path]) -> Table:
    """Most such columns only sort the rows into files, so one is read if it has a known role or a flag names it."""
    folders = {part: inner_folders(table.name, part) for part in parts if part.stat().st_size}
    keys = dict.fromkeys(name.partition("=")[0] for names in folders.values() for name in names if "=" in name)
    context = table.flags.context
    encoding = context.schema and context.schema["features"]["encoding"]
    trained = {spec["name"] for spec in encoding["columns"]} if encoding else set()
    read = []
    for key in (key for key in keys if key not in table.names and not context.request.legacy):
        if table.flags.gives(key) or key in trained or words.plain(key) in _READ_UNASKED or words.role_of(key):
            read.append(key)
        else:
            context.note(f"the folders {key}=… in {table.name} were not read as a column, since no flag names it")
    return _FolderTable(table, read, folders) if read else table


class _FolderTable(Table):
    def __init__(self, table: Table, keys: list[str], folders: dict[Path, tuple[str, ...]]) -> None:
        import pyarrow.dataset

        self._table, self.flags, self.names, self.added = table, table.flags, [*table.names, *keys], len(keys)
        self.has_header, self.typed, self.doubts = table.has_header, table.typed, table.doubts
        self.estimated_rows = table.estimated_rows
        hive = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        self._values = {}
        for part, names in folders.items():
            found = pyarrow.dataset.get_partition_keys(hive.parse("/".join((*names, "part"))))
            if absent := [key for key in keys if key not in found]:
                raise DataError(f"{part} lies in no folder {absent[0]}=…, as other parts of {table.name} do")
            self._values[part] = [pa.scalar(found[key], pa.string()) for key in keys]
        self.sample = [*table.sample, *map(pa.array, zip(*self._values.values(), strict=True))]

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        width = len(self._table.names)
        own = [column for column in columns if column < width] or [0]
        for chunk in self._table.chunks(own):
            cells, first = dict(zip(own, chunk, strict=True)), chunk[0]
            assert first.part is not None
            for column, value in enumerate(self._values[first.part], width):
                cells[column] = replace(first, values=pa.repeat(value, len(first)), column=self.title(column))
            yield [cells[column] for column in columns]
