"""A graph's files, as tensors for the scorer."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tables import Row, encoded, is_default_header, is_number, numbers, read_rows

_ARRAYS = {
    "edges": ("edge_index", "edges"),
    "features": ("x", "node_features", "features"),
    "weights": ("edge_weight",),
}


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read the files."""

    encoding: str = "utf-8-sig"
    header: bool | None = None
    source_column: str | None = None
    target_column: str | None = None
    weight_column: str | None = None
    id_base: int | None = None


@dataclass(frozen=True)
class Vertices:
    ids: list[str]
    num_sources: int = 0
    """In a bipartite graph these come first, and the targets have ids of their own."""

    def rows_by_id(self, side: int) -> dict[str, int]:
        spans = (range(self.num_sources), range(self.num_sources, len(self.ids)))
        return {self.ids[row]: row for row in spans[side if self.num_sources else 1]}


def is_array(path: Path) -> bool:
    return path.suffix in (".npy", ".npz")


def read_array(path: Path, role: str) -> np.ndarray | None:
    """None if an .npz file has no such array. Nothing is unpickled."""
    try:
        if path.suffix == ".npy":
            return np.load(path)
        with np.load(path) as arrays:
            return next((arrays[name] for name in _ARRAYS[role] if name in arrays), None)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a NumPy file of numbers: {error}") from None


def read_features(path: Path, about: Mapping[str, Any], reading: Reading) -> tuple[list[str] | None, Tensor]:
    """The ids, if the file has any, and a row of features for each."""
    if is_array(path):
        if (array := read_array(path, "features")) is None or array.dtype.kind not in "biuf":
            raise ValueError(f"{path} holds no numbers named {' or '.join(_ARRAYS['features'])}")
        return None, torch.from_numpy(array.astype(np.float32).reshape(len(array), -1))
    rows = read_rows(path, reading.encoding)
    id_column, specs, rows = _feature_columns(path, rows, about["features"], reading.header)
    if not rows:
        raise ValueError(f"{path} has no rows")
    blocks = [encoded([row[column] for row in rows], spec, about["words"]["missing"]) for column, spec in specs]
    ids = None if id_column is None else [row[id_column] for row in rows]
    if ids is not None and len(set(ids) - {""}) < len(ids):
        raise ValueError(f"{path} has several rows for one vertex, or a row without an id")
    return ids, torch.from_numpy(np.concatenate(blocks, 1))


def _feature_columns(
    path: Path, rows: list[Row], features: Mapping[str, Any], header: bool | None
) -> tuple[int | None, list[tuple[int, Any]], list[Row]]:
    """The column of ids, the features' columns with their encodings, and the rows below any header."""
    trained, first = features["encoding"], rows[0]
    if trained and trained["named"]:
        for name in (*(spec["name"] for spec in trained["columns"]), *[trained["id"]] * (trained["id"] is not None)):
            if first.count(name) != 1:
                raise ValueError(f"{path} needs a header with one column {name!r}, as in training")
        if trained["id"] is None and len(first) > trained["table_width"]:
            raise ValueError(f"{path} has more columns than in training, where its rows had no ids")
        id_column = None if trained["id"] is None else first.index(trained["id"])
        return id_column, [(first.index(spec["name"]), spec) for spec in trained["columns"]], rows[1:]
    plain = [{"name": str(place), "kind": "number", "width": 1} for place in range(features["width"])]
    specs: list[Any] = trained["columns"] if trained else plain
    if trained and len(first) == trained["table_width"]:
        id_column, places = trained["id"] and int(trained["id"]), [spec["position"] for spec in specs]
    elif (extra := len(first) - len(specs)) in ((int(trained["id"] is not None),) if trained else (0, 1)):
        id_column, places = 0 if extra else None, list(range(extra, len(first)))
    else:
        raise ValueError(f"{path} has {len(first):,} columns, where the model takes {len(specs):,} and an id")
    if header is None and is_default_header(first):
        raise ValueError(f"the first row of {path} may be pandas' header or data; say --header or --no-header")
    columns = list(zip(places, specs, strict=True))
    cells = [first[place] for place, spec in columns if spec["kind"] == "number"]
    has_header = header if is_default_header(first) else bool(cells) and all(map(_is_word, cells))
    if has_header and features["columns"] not in (None, [first[place] for place in places]):
        raise ValueError(f"the columns of {path} are not named as in training")
    return id_column, columns, rows[bool(has_header) :]


def _is_word(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in ("", "nan", "na", "true", "false", "yes", "no")


def numbered(count: int, ends: Container[str], base: int | None) -> Vertices:
    """For rows without ids, which the edges number from 0 or from 1."""
    if base is None:
        if "0" not in ends and str(count) not in ends:
            raise ValueError("the edges may number the rows from 0 or from 1; say --id-base")
        base = int("0" not in ends)
    return Vertices(list(map(str, range(base, base + count))))


class EdgeFile:
    """A list of edges or of pairs."""

    def __init__(self, path: Path, about: Mapping[str, Any], reading: Reading, *, with_weights: bool) -> None:
        self._path, self._about, self._reading = path, about, reading
        asked = reading.source_column, reading.target_column, reading.weight_column
        self._asked = [own or trained for own, trained in zip(asked, about["edges"]["columns"], strict=False)]
        self._with_weights = with_weights and about["edges"]["weighted"]
        self._array = _edge_array(path) if is_array(path) else None
        self._rows = [] if is_array(path) else read_rows(path, reading.encoding)

    def mentioned(self) -> set[str]:
        """The ids at its ends, and any header's names."""
        if self._array is not None:
            return set(map(str, np.unique(self._array).tolist()))
        columns = self._columns(self._rows[0])[:2]
        return {row[column] for row in self._rows[bool(self._reading.header) :] for column in columns}

    def read(self, vertices: Vertices) -> tuple[Tensor, Tensor | None]:
        known = [vertices.rows_by_id(side) for side in (0, 1)]
        if self._array is not None:
            found = [np.unique(end, return_inverse=True) for end in self._array]
            ends = [self._look_up(ids.tolist(), known[side])[places] for side, (ids, places) in enumerate(found)]
            has_weights = self._with_weights and self._path.suffix == ".npz"
            weights = read_array(self._path, "weights") if has_weights else None
        else:
            has_header = self._has_header(known)
            columns, rows = self._columns(self._rows[0] if has_header else None), self._rows[has_header:]
            ends = [self._look_up([row[columns[side]] for row in rows], known[side]) for side in (0, 1)]
            weights = numbers([row[columns[2]] for row in rows], "the weights") if columns[2:] else None
        return torch.from_numpy(np.stack(ends)), None if weights is None else torch.from_numpy(weights)

    def _look_up(self, ids: Sequence[Any], rows: Mapping[str, int]) -> np.ndarray:
        try:
            return np.array([rows[str(each)] for each in ids], np.int64)
        except KeyError as error:
            raise ValueError(f"{self._path} names the vertex {error}, which has no features") from None

    def _has_header(self, known: Sequence[Mapping[str, int]]) -> bool:
        if self._reading.header is not None:
            return self._reading.header
        first, words = self._rows[0], self._about["words"]
        ends = [first[column] for column in self._columns(first)[:2]]
        are_known = [end in ids for end, ids in zip(ends, known, strict=True)]
        are_names = all(_plain(end) in (*words["source"], *words["target"]) for end in ends)
        if is_default_header(first) or (are_names and all(are_known)):
            raise ValueError(f"the first row of {self._path} may be a header or an edge; say --header or --no-header")
        is_header = are_names or not any([*are_known, *map(is_number, ends)])
        if is_header and not are_names:
            print(f"note: the first row of {self._path} was taken as its header", file=sys.stderr)
        return is_header

    def _columns(self, header: Row | None) -> list[int]:
        """The source's, the target's, and any weight's."""
        width, names = len(self._rows[0]), header or []
        source, target, weight = (None if text is None else self._column(text, names) for text in self._asked[:3])
        free = [
            column for column in range(width) if column not in (source, target, weight) and names[column:][:1] != [""]
        ]
        ends = [source, target]
        for side, role in enumerate(("source", "target")):
            wanted = (*self._about["words"][role], *map(_plain, self._about["edges"]["sides"][side : side + 1]))
            named = [column for column in free if names and _plain(names[column]) in wanted]
            if ends[side] is None and len(named) == 1:
                ends[side] = free.pop(free.index(named[0]))
        if ends.count(None) not in (0, len(free)):
            raise ValueError(f"say with --source-column and --target-column where {self._path} has the edges' ends")
        columns = [free.pop(0) if end is None else end for end in ends]
        return [*columns, weight] if self._with_weights and weight is not None else columns

    def _column(self, text: str, names: Row) -> int | None:
        width = len(self._rows[0])
        if text in names:
            return names.index(text)
        if re.fullmatch("-?[0-9]+", text) and -width <= int(text) < width:
            return int(text) % width
        if text == self._asked[2] and not self._with_weights:
            return None
        raise ValueError(f"{self._path} has no column {text!r}")


def _edge_array(path: Path) -> np.ndarray:
    array = read_array(path, "edges")
    if array is None or array.ndim != 2 or 2 not in array.shape or array.dtype.kind not in "iu":
        raise ValueError(f"{path} holds no whole numbers of shape 2×E or E×2 named {' or '.join(_ARRAYS['edges'])}")
    return array if len(array) == 2 else array.T


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
