"""Matrix entries as sortable keys, and sorting more of them than fit in memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from dgcn.partition.spill import Spool, Spools, Workspace, row_spans, spans

T = TypeVar("T")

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
    def from_sorted(cls, size: int, chunks: Iterable[Entries], spools: Spools) -> Matrix:
        counts, columns, weights = np.zeros(size, np.int64), spools(np.int32), spools(np.float32)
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


@dataclass(frozen=True)
class Runs:
    """Sorted stretches of entries, end to end."""

    keys: Spool
    weights: Spool
    samples: Spool
    """Every `stride`-th key of each run."""
    stride: int
    lengths: list[int]


class Sorter:
    """Spills sorted runs, then reads them back one range of keys at a time. The workspace's threads do the sorting."""

    def __init__(self, workspace: Workspace, runs: Runs | Spools) -> None:
        """Goes on from `runs`, or starts new ones."""
        self._workspace, self._capacity, self._lock = workspace, workspace.run_entries, threading.Lock()
        if not isinstance(runs, Runs):
            runs = Runs(runs(np.uint64), runs(np.float32), runs(np.uint64), max(1, self._capacity >> 12), [])
        self._runs = runs
        self.count = self._spilled = len(runs.keys)
        self._pending: list[Entries] = []
        self._under_way: deque[Future[None]] = deque()

    def add(self, entries: Entries) -> None:
        if self.count - self._spilled + len(entries.keys) > self._capacity:
            self._spill()
        self._pending.append(entries)
        self.count += len(entries.keys)

    def add_transposes(self) -> None:
        for span in spans(len(self.runs().keys), self._workspace.chunk_entries):
            self.add(self._read(*span).transposed())

    def runs(self) -> Runs:
        """With all that has been added."""
        self._spill()
        while self._under_way:
            self._under_way.popleft().result()
        return self._runs

    def sorted(self) -> Iterator[Entries]:
        return self.map_sorted(lambda chunk: chunk)

    def map_sorted(self, work: Callable[[Entries], T]) -> Iterator[T]:
        """What the threads make of all entries in ascending chunks, once. Equal keys share a chunk."""
        runs = self.runs()
        samples, stride = runs.samples[:], runs.stride
        by_run = np.split(samples, np.cumsum([-(-length // stride) for length in runs.lengths[:-1]], dtype=int))
        step = max(1, self._capacity // stride // 4)
        limits = np.concatenate([np.zeros(1, np.uint64), np.unique(np.sort(samples)[step::step]), [np.uint64(2**63)]])
        starts = offsets_of(np.array(runs.lengths))
        # In each run, the first key from a limit on lies between these places and a stride before them.
        places = [start + np.searchsorted(own, limits) * stride for start, own in zip(starts, by_run, strict=False)]

        def between(number: int) -> T:
            parts = []
            for near, (start, stop) in zip(places, pairwise(starts), strict=True):
                part = self._read(max(start, near[number] - stride), min(stop, near[number + 1]))
                parts.append(part.select(slice(*np.searchsorted(part.keys, limits[number : number + 2]))))
            filled = [part for part in parts if len(part.keys)] or parts[:1]
            return work(filled[0] if len(filled) == 1 else Entries.joined(filled).sorted())

        yield from self._workspace.map(between, range(len(limits) - 1) if self.count else ())
        for spool in (runs.keys, runs.weights, runs.samples):
            spool.close()

    def _spill(self) -> None:
        if self.count > self._spilled:
            if len(self._under_way) == self._workspace.threads:
                self._under_way.popleft().result()
            self._under_way.append(self._workspace.pool.submit(self._write_run, self._pending))
            self._pending, self._spilled = [], self.count

    def _write_run(self, parts: list[Entries]) -> None:
        run, runs = Entries.joined(parts), self._runs
        parts.clear()
        run = run.sorted()
        with self._lock:
            runs.keys.append(run.keys)
            if run.weights is not None:
                runs.weights.append(run.weights)
            runs.samples.append(run.keys[:: runs.stride])
            runs.lengths.append(len(run.keys))

    def _read(self, start: int, stop: int) -> Entries:
        runs = self._runs
        return Entries(runs.keys[start:stop], runs.weights[start:stop] if len(runs.weights) else None)
