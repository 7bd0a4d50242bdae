"""Tables whose files say what type each column has: Parquet and JSON."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from dgcn.errors import DataError
from dgcn.partition.files import reading, text_blocks
from dgcn.partition.raw import Context
from dgcn.partition.tables.table import Cells, Table

_SAMPLE_ROWS = 1000


class ParquetTable(Table):
    def __init__(self, name: str, parts: list[Path], context: Context) -> None:
        self.name, self.has_header, self._context = name, True, context
        self._parts, self.estimated_rows = [part for part in parts if part.stat().st_size], 0
        for part in self._parts:
            with reading(part), pyarrow.parquet.ParquetFile(part) as file:
                names = file.schema_arrow.names
                self.estimated_rows += file.metadata.num_rows
            if part == self._parts[0]:
                self.names = names
            elif sorted(names) != sorted(self.names):
                raise DataError(f"{part} has the columns {names[:12]}, but {self._parts[0]} has {self.names[:12]}")
        first = next(self._read(range(len(self.names)), _SAMPLE_ROWS), None)
        self.sample = [cells.values for cells in first] if first else [pa.array([], pa.int64())] * len(self.names)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        row_bytes = sum(self.sample[column].nbytes for column in columns) // max(len(self.sample[0]), 1)
        return self._read(columns, max(self._context.workspace.block_bytes // max(4 * row_bytes, 16), 16))

    def _read(self, columns: Sequence[int], rows: int) -> Iterator[list[Cells]]:
        names = [self.names[column] for column in columns]
        for part in self._parts:
            start = 0
            with reading(part), pyarrow.parquet.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
                for batch in file.iter_batches(rows, columns=list(dict.fromkeys(names)), use_threads=False):
                    where = functools.partial(_where, part, start)
                    if len(batch):
                        yield [Cells(_decoded(batch.column(name)), repr(name), where) for name in names]
                    start += len(batch)


class MemoryTable(Table):
    def __init__(self, name: str, columns: dict[str, pa.Array], context: Context) -> None:
        self.name, self.names, self.has_header, self._columns = name, list(columns), True, list(columns.values())
        self.sample = [column[:_SAMPLE_ROWS] for column in self._columns]
        self.estimated_rows, self._rows = len(self._columns[0]), context.workspace.block_rows(256)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        for start in range(0, self.estimated_rows, self._rows):
            where = functools.partial(_where, self.name, start)
            yield [Cells(self._columns[c][start : start + self._rows], self.title(c), where) for c in columns]


def load_json(path: Path) -> Any:
    """One document, or a list of those on the lines of a .jsonl file."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            twice = next(key for index, key in enumerate(keys) if keys[index + 1] == key)
            raise DataError(f"{path} lists the key {twice!r} twice")
        return table

    text = b"".join(text_blocks(path, 1 << 22))
    if ".jsonl" in path.suffixes:
        text = b"[%b]" % b",\n".join(line for line in text.split(b"\n") if line.strip())
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: truncated or not JSON ({error.msg})") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be a table") from None


def json_table(path: Path, context: Context) -> Table:
    """An object from id to value, a list of values, or a list of records."""
    content = load_json(path)
    if not content or not isinstance(content, dict | list):
        raise DataError(f"{path} must hold an object from id to value, or a list, and not be empty")
    columns = {"id": list(content)} if isinstance(content, dict) else {}
    values = list(content.values()) if isinstance(content, dict) else content
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(name for record in values for name in record):
            columns.setdefault(name, [record.get(name) for record in values])
    else:
        columns["value"] = values
    if not columns:
        raise DataError(f"{path} holds only empty records")
    return MemoryTable(str(path), {name: json_array(cells, path) for name, cells in columns.items()}, context)


def json_array(values: list[Any], path: Path) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(value, list | dict) for value in values):
            raise DataError(f"{path} mixes lists with other values, or numbers with text in its lists") from None
        return pa.array([None if value is None else str(value) for value in values])


def _decoded(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _where(name: object, start: int, row: int) -> str:
    return f"{name}, row {start + row + 1}"
