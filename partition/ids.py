"""The users' vertex ids, and each one's position in the natural order.

Integers sort by value. Text sorts by length and then by bytes, which puts n9 before n10, so that the natural order
depends neither on the order of rows in a file nor on how the same numbering is spelled.
"""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from dgcn._util.units import readable_memory
from dgcn.errors import DataError
from dgcn.partition.entries import MAX_VERTICES
from dgcn.partition.hashing import distinct
from dgcn.partition.id_keys import sided_keys
from dgcn.partition.source import SIDES

Ids: TypeAlias = np.ndarray | pa.Array
"""int64 in NumPy, or Arrow's large strings."""

_DENSE_TABLE_SLACK = 4
_BYTES_PER_VERTEX = 80
"""The per-vertex arrays that are in memory at once while a store is written."""


class VertexIds:
    """Distinct ids in the natural order."""

    num_sources = 0
    """As in `GraphFacts`."""

    def __init__(self, values: range | Ids) -> None:
        if isinstance(values, np.ndarray) and len(values) and int(values[-1]) - int(values[0]) == len(values) - 1:
            values = range(int(values[0]), int(values[-1]) + 1)
        self.values = values

    @classmethod
    def numbered(cls, count: int, name: object, base: int = 0) -> VertexIds:
        if not 0 < count <= MAX_VERTICES:
            raise DataError(f"{name} gives the graph {count:,} vertices; a graph has 1 to {MAX_VERTICES:,}")
        if count * _BYTES_PER_VERTEX > (memory := psutil.virtual_memory().total):
            raise DataError(
                f"{name} gives the graph {count:,} vertices, which need about"
                f" {readable_memory(count * _BYTES_PER_VERTEX)} of memory; this machine has {readable_memory(memory)}"
            )
        return cls(range(base, base + count))

    @classmethod
    def among(cls, parts: Iterable[Ids]) -> VertexIds:
        """Holds a few times the distinct ids in memory, however many pass through."""
        held: list[Ids] = []
        known = waiting = 0
        for part in parts:
            held.append(part)
            waiting += len(part)
            if waiting > max(2 * known, 1 << 20):
                held = [_distinct(joined(held))]
                known, waiting = len(held[0]), 0
        values = _distinct(joined(held))
        return cls(values if isinstance(values, np.ndarray) else values.take(text_order(values)))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, pa.Array)

    def spell(self, position: int) -> str:
        return spell(self.values, position)

    def take(self, positions: np.ndarray) -> Ids:
        if isinstance(self.values, range):
            return positions.astype(np.int64) + self.values.start
        return self.values.take(positions)

    def keys(self, positions: np.ndarray) -> np.ndarray:
        """uint64, from which whatever is drawn for a vertex follows."""
        return sided_keys(self.take(positions), positions, self.num_sources)

    def find(self, ids: Ids, sides: np.ndarray | int = 0) -> np.ndarray:
        """Each id's position, or −1. In a bipartite graph, `sides` is 0 for a source and 1 for a target."""
        values = self.values
        if self.is_text or not isinstance(ids, np.ndarray):
            known = as_text(self.take(np.arange(len(self))) if isinstance(values, range) else values)
            return pc.index_in(as_text(ids), value_set=known).fill_null(-1).to_numpy(zero_copy_only=False).copy()
        if not len(values):
            return np.full(len(ids), -1)
        first, last = int(values[0]), int(values[-1])
        inside = np.clip(ids, first, last)
        if isinstance(values, range):
            return np.where(inside == ids, inside - first, -1)
        if last - first < _DENSE_TABLE_SLACK * len(values):
            return np.where(inside == ids, self._table[inside - first], -1)
        positions = np.searchsorted(values, inside)
        return np.where(values[positions] == ids, positions, -1)

    def explain_missing(self, ids: Ids, index: int, cause: str) -> str:
        """`cause`, unless the id is here in a form that looks the same."""
        if self.is_text and isinstance(ids, pa.Array):
            forms = [unicodedata.normalize(form, ids[index].as_py()) for form in ("NFC", "NFD")]
            if (self.find(pa.array(forms, pa.large_string())) >= 0).any():
                cause = "is spelled in two Unicode forms; save all the files in one, such as NFC"
        return f"vertex {spell(ids, index)} {cause}"

    @functools.cached_property
    def _table(self) -> np.ndarray:
        values = np.asarray(self.values)
        table = np.full(values[-1] - values[0] + 1, -1, np.int32)
        table[values - values[0]] = np.arange(len(values))
        return table


class TwoSides(VertexIds):
    """The sources of a bipartite graph, and then its targets. An id may stand once on each side."""

    def __init__(self, sources: VertexIds, targets: VertexIds) -> None:
        self.sides, self.num_sources = (sources, targets), len(sources)
        self.values = joined([side.take(np.arange(len(side))) for side in self.sides])

    def spell(self, position: int) -> str:
        return f"{SIDES[bool(position >= self.num_sources)]} {super().spell(position)}"

    def find(self, ids: Ids, sides: np.ndarray | int = 0) -> np.ndarray:
        positions = np.empty(len(ids), np.int64)
        for number, side in enumerate(self.sides):
            chosen = np.flatnonzero(np.broadcast_to(sides, len(ids)) == number)
            found = side.find(ids.take(chosen))
            positions[chosen] = np.where(found < 0, -1, found + number * self.num_sources)
        return positions


def stored_ids(ids: np.ndarray, num_sources: int) -> VertexIds:
    """From a store's, in the natural order."""
    values = as_text(ids) if ids.dtype == object else ids
    return (
        TwoSides(VertexIds(values[:num_sources]), VertexIds(values[num_sources:])) if num_sources else VertexIds(values)
    )


def spell(ids: range | Ids, index: int) -> str:
    """One id as a message quotes it."""
    return repr(ids[int(index)].as_py()) if isinstance(ids, pa.Array) else str(ids[index])


def as_text(ids: Ids) -> pa.Array:
    return (pa.array(ids) if isinstance(ids, np.ndarray) else ids).cast(pa.large_string())


def joined(parts: list[Ids]) -> Ids:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate([np.empty(0, np.int64), *parts])
    return pa.concat_arrays([as_text(part) for part in parts])


def text_order(values: pa.Array) -> pa.Array:
    keys = pa.table({"length": pc.binary_length(values), "text": values})
    return pc.sort_indices(keys, [("length", "ascending"), ("text", "ascending")])


def _distinct(ids: Ids) -> Ids:
    return distinct(ids) if isinstance(ids, np.ndarray) else pc.unique(ids)
