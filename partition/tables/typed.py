"""Tables whose files say what type each column has: Parquet and JSON."""

from __future__ import annotations

import functools
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from dgcn.errors import DataError
from dgcn.partition.files import reading, text_blocks
from dgcn.partition.spill import spans
from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import SAMPLE_ROWS, Cells, Table, refuse_width
from dgcn.partition.tables.vectors import dense_lists, is_vectors

_SAMPLE_VECTORS = 8
"""A sparse one may stand for a million values."""


class _TypedTable(Table):
    has_header = True

    @abstractmethod
    def _batches(self, columns: Sequence[int], rows: int) -> Iterator[tuple[Path, int, list[pa.Array]]]:
        """A part, the number of its rows before these, and the columns."""

    def _take_sample(self) -> None:
        first = next(self._batches(range(len(self.names)), SAMPLE_ROWS), None)
        arrays = first[2] if first else [pa.array([], pa.int64())] * len(self.names)
        self.sample = [self._plain(array[: _SAMPLE_VECTORS if is_vectors(array) else None]) for array in arrays]

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        row_bytes = sum(self.sample[column].nbytes // max(len(self.sample[column]), 1) for column in columns)
        rows = max(self.flags.context.workspace.block_bytes // max(4 * row_bytes, 16), 16)
        for part, start, arrays in self._batches(columns, rows):
            where, pairs = functools.partial(_where, part, start), zip(columns, arrays, strict=True)
            yield [Cells(self._plain(array), self.title(column), where, None, part) for column, array in pairs]

    def _plain(self, values: pa.Array) -> pa.Array:
        if is_vectors(values):
            return dense_lists(values, self.name)
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


class ParquetTable(_TypedTable):
    def __init__(self, parts: list[Path], flags: FileFlags) -> None:
        self.flags, self._parts, self.estimated_rows = flags, parts, 0
        for part in parts:
            with reading(part), pyarrow.parquet.ParquetFile(part) as file:
                refuse_width(part, file.metadata.num_columns)
                schema, names = file.schema_arrow, file.schema_arrow.names
                self.estimated_rows += file.metadata.num_rows
            if part == parts[0]:
                self.names, indexes = names, (schema.pandas_metadata or {}).get("index_columns", [])
                if len(indexes) == 1 and indexes[0] in names and not flags.legacy:
                    self.index = names.index(indexes[0])
            elif sorted(names) != sorted(self.names):
                raise DataError(f"{part} has the columns {names[:12]}, but {parts[0]} has {self.names[:12]}")
        self._take_sample()

    def _batches(self, columns: Sequence[int], rows: int) -> Iterator[tuple[Path, int, list[pa.Array]]]:
        names = [self.names[column] for column in columns]
        for part in self._parts:
            start = 0
            with reading(part), pyarrow.parquet.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
                for batch in file.iter_batches(rows, columns=list(dict.fromkeys(names)), use_threads=False):
                    if len(batch):
                        yield part, start, [batch.column(name) for name in names]
                    start += len(batch)


class JsonTable(_TypedTable):
    """Records, in any number of parts; a list of values; or an object from id to value, or from name to column."""

    def __init__(self, parts: list[Path], flags: FileFlags, contents: list[Any] | None = None) -> None:
        """`contents` are the parts', if they are parsed already."""
        contents = contents or [load_json(part, flags.text_blocks) for part in parts]
        if len(parts) > 1:  # A part of one line is one record.
            contents = [content if isinstance(content, list) else [content] for content in contents]
        content = contents[0] if len(parts) == 1 else [record for records in contents for record in records]
        if not content or not isinstance(content, dict | list):
            raise DataError(f"{flags.name} must hold an object from id to value, or a list, and not be empty")
        self.has_own_ids = isinstance(content, dict) and not _is_by_column(content, flags)
        if isinstance(content, list) or self.has_own_ids:
            columns = _columns_of_rows(content, flags)
        else:
            columns = _columns_by_name(content)
        if len(lengths := {len(cells) for cells in columns.values()}) != 1:
            raise DataError(f"{flags.name} holds {'columns of different lengths' if columns else 'only empty records'}")
        refuse_width(flags.name, len(columns))
        self.flags, self.names, self.estimated_rows = flags, list(columns), lengths.pop()
        self._columns = [json_array(cells, parts[0]) for cells in columns.values()]
        self._parts = dict(zip(parts, map(len, contents) if len(parts) > 1 else [self.estimated_rows], strict=True))
        self._take_sample()

    def _batches(self, columns: Sequence[int], rows: int) -> Iterator[tuple[Path, int, list[pa.Array]]]:
        offset = 0
        for part, count in self._parts.items():
            for start, stop in spans(count, rows):
                yield part, start, [self._columns[column][offset + start : offset + stop] for column in columns]
            offset += count


def _is_by_column(content: dict[str, Any], flags: FileFlags) -> bool:
    """pandas saves a table by column unless told otherwise, and then each column by row."""
    first = next(iter(content.values()))
    if flags.legacy or not all(isinstance(value, dict | list) for value in content.values()):
        return False
    if flags.role == "edges" or content.keys() - {"index"} == {"columns", "data"}:
        return True
    if isinstance(first, list):  # A vertex may be called id too, among more vertices than features.
        return not words.ID.isdisjoint(content) and len(content) <= max(len(first), 2)
    inner = list(first)
    if all(key.isdecimal() for key in inner) != all(key.isdecimal() for key in content):
        return all(key.isdecimal() for key in inner)
    return any(map(flags.is_column_name, content)) and not any(map(flags.is_column_name, inner))


def _columns_by_name(content: dict[str, Any]) -> dict[str, list[Any]]:
    if content.keys() - {"index"} == {"columns", "data"}:
        columns = zip(map(str, content["columns"]), map(list, zip(*content["data"], strict=False)), strict=False)
        return _with_index(content.get("index", []), dict(columns))
    index = list({key: None for cells in content.values() if isinstance(cells, dict) for key in cells})
    columns_by_name = {
        name: [cells.get(key) for key in index] if isinstance(cells, dict) else cells for name, cells in content.items()
    }
    return _with_index(index, columns_by_name)


def _with_index(index: Any, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """It has the empty name, as in pandas' CSV, and is left out if it only counts the rows."""
    is_own = isinstance(index, list) and any(str(key) != str(row) for row, key in enumerate(index))
    return {"": index} | columns if is_own else columns


def _columns_of_rows(content: dict[str, Any] | list[Any], flags: FileFlags) -> dict[str, list[Any]]:
    columns = {"id": list(content)} if isinstance(content, dict) else {}
    values = list(content.values()) if isinstance(content, dict) else content
    if flags.role == "edges" and all(isinstance(value, list) for value in values):
        values = [{str(place): cell for place, cell in enumerate(value)} for value in values]
    if not all(isinstance(value, dict) for value in values):
        return columns | {"value": values}
    for name in dict.fromkeys(name for record in values for name in record):
        columns.setdefault(name, [record.get(name) for record in values])
    return columns


def load_json(path: Path, blocks: Callable[[Path, int], Iterator[bytes]] = text_blocks) -> Any:
    """One document, or a list of those on the file's lines."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            twice = next(key for index, key in enumerate(keys) if keys[index + 1] == key)
            raise DataError(f"{path} lists the key {twice!r} twice")
        return table

    text = b"".join(blocks(path, 1 << 22))
    try:
        if ".jsonl" not in path.suffixes:
            try:
                return json.loads(text, object_pairs_hook=without_repeats)
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":
                    raise
        return json.loads(b"[%b]" % re.sub(rb"(?<=\S)(?=[ \t]*\n\s*\S)", b",", text), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: truncated or not JSON ({error.msg})") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be a table") from None


def json_array(values: list[Any], path: Path) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(value, list | dict) for value in values):
            raise DataError(f"{path} mixes lists with other values, or numbers with text in its lists") from None
        return pa.array([None if value is None else str(value) for value in values])


def _where(name: object, start: int, row: int) -> str:
    return f"{name}, row {start + row + 1}"
