"""A JSON object from id to class or to list, such as GraphSAINT's class_map.json, parsed a piece at a time."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.files import encoding_of, first_bytes, reading, utf8_pieces
from dgcn.partition.label_bits import LabelBits, is_binary
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import SAMPLE_ROWS, Cells, Table
from dgcn.partition.tables.typed import json_array

_LAST_COMMA = re.compile(rb'(?s).*[\]\dl]\s*(,)\s*"[^"]*"\s*:')
"""After a list, a number or null, and before a key."""


def _pieces(path: Path, flags: FileFlags) -> Iterator[tuple[list[str], list[Any]]]:
    """Some keys and their values. The file is often a single line, and Python's lists take many times its size."""
    rest, size = b"", max(flags.context.workspace.block_bytes // 8, 1 << 12)
    with reading(path):
        for piece in utf8_pieces(path, size, flags.get("encoding"), encoding_of):
            rest += piece
            if cut := _LAST_COMMA.match(rest, max(len(rest) - 2 * size, 0)):
                yield _parsed(rest[: cut.start(1)] + b"}", path)
                rest = b"{" + rest[cut.end(1) :]
        yield _parsed(rest, path)


def _parsed(text: bytes, path: Path) -> tuple[list[str], list[Any]]:
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{path} is truncated or not JSON ({getattr(error, 'msg', 'too deeply nested')})") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise DataError(f"{path} must hold an object from id to value, and not be empty")
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise DataError(f"{path} lists the key {Counter(keys).most_common(1)[0][0]!r} twice")
    return keys, [value for _, value in pairs]


def read_class_map(path: Path, count: int, flags: FileFlags) -> np.ndarray | LabelBits:
    """The keys are all the vertices, from 0."""
    placed: np.ndarray | LabelBits | None = None
    mentions = np.zeros(count, np.int32)
    for keys, values in _pieces(path, flags):
        try:
            vertices, rows = np.array(keys, np.int64), np.array(values, np.float32)
            if rows.ndim > 2 or (placed is not None and rows.shape[1:] != placed.shape[1:]):
                raise ValueError("the lists differ in length")
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"{path} must map every vertex to a class or to a list of 0 and 1 ({error})") from None
        if (outside := (vertices < 0) | (vertices >= count)).any():
            if not flags.legacy:
                raise DataError(f"{path} names vertex {vertices[outside][0]}, but the vertices are 0 to {count - 1}")
            vertices, rows = vertices[~outside], rows[~outside]
        if placed is None:
            is_matrix = rows.ndim == 2 and rows.shape[1] > 1
            shape = (count, *rows.shape[1:])
            placed = LabelBits.unlabelled(count, rows.shape[1]) if is_matrix else np.zeros(shape, np.float32)
        if isinstance(placed, LabelBits) and is_binary(rows):
            placed.set_rows(vertices, rows)
        else:
            placed = placed[:]  # From here on, other values need a float each.
            placed[vertices] = rows
        np.add.at(mentions, vertices, 1)
    if placed is None or (mentions != 1).any():
        vertex = int(np.argmax(mentions != 1))
        raise DataError(f"{path} must map every vertex once, and has {mentions[vertex]} entries for vertex {vertex}")
    return placed


def is_class_map(path: Path) -> bool:
    """It starts with a numeric id and a list of numbers, and the next key is numeric too."""
    return bool(re.match(rb'\s*\{\s*"\d+"\s*:\s*\[[-\d\s.,]*(\]\s*,\s*"\d+"|$)', first_bytes(path)))


class ClassMapTable(Table):
    has_header = has_own_ids = True

    def __init__(self, path: Path, flags: FileFlags) -> None:
        self.flags, self.names, self._path = flags, ["id", "value"], path
        flags.header(typed=True)
        self.sample = [cells.values[:SAMPLE_ROWS] for cells in next(self._chunks([0, 1]))]
        self.estimated_rows = len(self.sample[0]) * (1 + path.stat().st_size // max(self.sample[1].nbytes // 3, 1))

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        for keys, values in _pieces(self._path, self.flags):
            where = functools.partial(_where, self._path, keys)
            arrays = (json_array(values, self._path) if column else pa.array(keys) for column in columns)
            yield [Cells(array, self.title(column), where) for column, array in zip(columns, arrays, strict=True)]


def _where(path: Path, keys: list[str], row: int) -> str:
    return f"{path}, key {keys[row]!r}"
