"""Matrix entries as sortable keys, and sorting more of them than fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dgcn.partition.spill import Spool, Workspace, row_spans

MAX_VERTICES = 2**31 - 1


class Entries(NamedTuple):
    keys: np.ndarray
    """uint64: destination · 2^32 + source, so that sorted keys are CSR order."""
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, sources: np.ndarray, destinations: np.ndarray, weights: np.ndarray | None = None) -> Entries:
        halves = np.empty((len(sources), 2), "<i4")
        halves[:, 0], halves[:, 1] = sources, destinations
        return cls(halves.reshape(-1).view("<u8"), None if weights is None else weights.astype(np.float32, copy=False))

    @classmethod
    def joined(cls, parts: list[Entries]) -> Entries:
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(np.concatenate([part.keys for part in parts]), np.concatenate(weights) if weights else None)

    @property
    def sources(self) -> np.ndarray:
        return self.keys.view("<i4")[0::2]

    @property
    def destinations(self) -> np.ndarray:
        return self.keys.view("<i4")[1::2]

    def select(self, which: np.ndarray | slice) -> Entries:
        return Entries(self.keys[which], None if self.weights is None else self.weights[which])

    def transposed(self) -> Entries:
        return Entries.of(self.destinations, self.sources, self.weights)

    def renumbered(self, positions: np.ndarray) -> Entries:
        return Entries(positions.astype("<i4", copy=False).take(self.keys.view("<i4")).view("<u8"), self.weights)

    def sorted(self) -> Entries:
        """May reorder this object's keys in place."""
        if self.weights is not None:
            return self.select(np.argsort(self.keys))
        self.keys.sort()
        return self

    def count_rows(self, counts: np.ndarray) -> None:
        """Adds the length of each row of these sorted entries to `counts`."""
        if len(self.keys):
            first, last = int(self.destinations[0]), int(self.destinations[-1])
            starts = np.arange(first, last + 2, dtype=np.uint64) << np.uint64(32)
            counts[first : last + 1] += np.diff(np.searchsorted(self.keys, starts))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Matrix:
    """CSR with row = destination. The offsets are in memory; the entries may be on disk."""

    offsets: np.ndarray
    columns: np.ndarray | Spool
    weights: np.ndarray | Spool | None = None

    @classmethod
    def from_sorted(cls, size: int, chunks: Iterable[Entries], workspace: Workspace) -> Matrix:
        counts, columns, weights = np.zeros(size, np.int64), workspace.spool(np.int32), workspace.spool(np.float32)
        for chunk in chunks:
            chunk.count_rows(counts)
            columns.append(chunk.sources)
            if chunk.weights is not None:
                weights.append(chunk.weights)
        return cls(offsets_of(counts), columns, weights if len(weights) else None)

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def close(self) -> None:
        """Gives back the disk space of the entries."""
        for part in (self.columns, self.weights):
            if isinstance(part, Spool):
                part.close()

    def row_chunks(self, entries: int) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
        """Each chunk's first row, offsets from 0, columns and weights."""
        for start, stop in row_spans(self.offsets, entries):
            span = slice(int(self.offsets[start]), int(self.offsets[stop]))
            weights = None if self.weights is None else self.weights[span]
            yield start, self.offsets[start : stop + 1] - span.start, self.columns[span], weights

    def chunks(self, entries: int) -> Iterator[Entries]:
        for start, offsets, columns, weights in self.row_chunks(entries):
            rows = np.arange(start, start + len(offsets) - 1, dtype=np.int32)
            yield Entries.of(columns, np.repeat(rows, np.diff(offsets)), weights)


class Sorter:
    """Spills sorted runs, then reads them back one range of keys at a time."""

    def __init__(self, workspace: Workspace) -> None:
        self.count = 0
        self._capacity = workspace.run_entries
        self._stride = max(1, self._capacity >> 12)
        self._keys, self._weights = workspace.spool(np.uint64), workspace.spool(np.float32)
        self._runs: list[tuple[int, int, np.ndarray]] = []  # Start, stop and every stride-th key.
        self._pending: list[Entries] = []

    def add(self, entries: Entries) -> None:
        if self.count - len(self._keys) + len(entries.keys) > self._capacity:
            self._spill()
        self._pending.append(entries)
        self.count += len(entries.keys)

    def add_transposes(self) -> None:
        self._spill()
        for start, stop, _ in list(self._runs):
            self.add(self._read(start, stop).transposed())

    def sorted(self) -> Iterator[Entries]:
        """All entries in ascending chunks, once. Equal keys share a chunk."""
        if self._runs:
            self._spill()
            samples = np.sort(np.concatenate([samples for _, _, samples in self._runs]))
            step = max(1, self._capacity // self._stride // 4)
            cursors = [start for start, _, _ in self._runs]
            for limit in [*np.unique(samples[step::step]), np.uint64(2**63)]:
                yield self._take_below(limit, cursors)
        elif self._pending:
            yield self._take_pending()
        self._keys.close()
        self._weights.close()

    def _take_below(self, limit: np.uint64, cursors: list[int]) -> Entries:
        parts = []
        for run, (start, stop, samples) in enumerate(self._runs):
            part = self._read(cursors[run], min(stop, start + int(np.searchsorted(samples, limit)) * self._stride))
            parts.append(part.select(slice(int(np.searchsorted(part.keys, limit)))))
            cursors[run] += len(parts[-1].keys)
        return Entries.joined(parts).sorted()

    def _take_pending(self) -> Entries:
        joined = Entries.joined(self._pending)
        self._pending.clear()
        return joined.sorted()

    def _spill(self) -> None:
        if not self._pending:
            return
        run, start = self._take_pending(), len(self._keys)
        self._keys.append(run.keys)
        if run.weights is not None:
            self._weights.append(run.weights)
        self._runs.append((start, len(self._keys), run.keys[:: self._stride].copy()))

    def _read(self, start: int, stop: int) -> Entries:
        return Entries(self._keys[start:stop], self._weights[start:stop] if len(self._weights) else None)
