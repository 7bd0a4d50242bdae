"""Counts for a real graph in its real order, from all edges into and out of a sample of its vertices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.local import LocalCommunicator
from dgcn.comm.owners import ask_owners, to_owners
from dgcn.cost.scanning import FAR, count, find_distances, own_slice, pieces, read_roles
from dgcn.cost.statistics import ReachCounts
from dgcn.cost.workload import Sizes, Workload
from dgcn.errors import UsageError
from dgcn.layout import GridShape, Layout
from dgcn.partition.hashing import among
from dgcn.partition.source import TRAIN, VALIDATION, GraphSource

START_UP_ENTRIES = 1_500_000
"""The size of a sample that a job can wait for."""
_RUNS = 1024
_FILTER_BITS = 20
_NOTHING = np.empty(0, np.int32)


class _Edges(NamedTuple):
    slots: np.ndarray
    """Which of this rank's sampled vertices is at one end."""
    neighbours: np.ndarray


def _choose_runs(size: int, fraction: float) -> list[range]:
    """Consecutive vertices read quickly. One run lies at a random place in each of many equal parts of the order."""
    if fraction >= 1 or size <= _RUNS:
        return [range(size)]
    bounds = np.arange(_RUNS + 1) * size // _RUNS
    length = max(1, int(fraction * (size // _RUNS)))
    starts = np.random.default_rng(0).integers(bounds[:-1], bounds[1:] - length, endpoint=True)
    return [range(start, start + length) for start in starts.tolist()]


def _read_incoming(source: GraphSource, runs: list[range], rows: range, vertices: np.ndarray) -> _Edges:
    slots, neighbours = [_NOTHING], [_NOTHING]
    for run in filter(None, (range(max(run.start, rows.start), min(run.stop, rows.stop)) for run in runs)):
        edges, first = source.read_edges(run.start, run.stop), np.searchsorted(vertices, np.int32(run.start))
        slots.append(np.repeat(np.arange(first, first + len(run), dtype=np.int32), np.diff(edges.offsets)))
        neighbours.append(edges.columns)
    return _Edges(np.concatenate(slots), np.concatenate(neighbours))


def _read_outgoing(source: GraphSource, rows: range, vertices: np.ndarray) -> np.ndarray:
    """The entries of these rows that come from the sample, each as its source · 2^32 + its destination."""
    # A table of bounded size, with one flag for many vertices, leaves few entries to be searched for.
    shift = max(0, source.facts.num_vertices.bit_length() - _FILTER_BITS)
    near = np.zeros((source.facts.num_vertices >> shift) + 1, bool)
    near[vertices >> shift] = True
    found = [np.empty(0, np.int64)]
    for start, edges in pieces(source, rows):
        kept = np.flatnonzero(near[edges.columns >> shift])
        kept = kept[among(edges.columns[kept], vertices)]
        found.append(
            edges.columns[kept].astype(np.int64) << 32 | np.searchsorted(edges.offsets, kept, "right") + start - 1
        )
    return np.concatenate(found)


@dataclass(frozen=True)
class _Contacts:
    """The distinct pairs of a sampled vertex and a rank that owns some of its neighbours."""

    slots: np.ndarray
    ranks: np.ndarray
    edges: np.ndarray


class SampledGraph:
    """Exact for a graph of at most `sample` entries and vertices; otherwise from a sample of about that size.

    With a `world`, it serves grids of that many ranks, and building it and `counts` are collective. A rank holds the
    sampled vertices of its slice, and a few bytes for each of the others there.
    """

    def __init__(
        self, source: GraphSource, workload: Workload, sample: int = 4_000_000, world: Communicator | None = None
    ) -> None:
        facts, world, size = source.facts, world or LocalCommunicator(), source.facts.num_vertices
        if not 0 <= workload.split < max(1, facts.num_splits):
            raise UsageError(f"there is no split {workload.split}: the graph has {facts.num_splits}, counted from 0")
        roles = read_roles(source, workload.split, world)
        train, validation = (count(world, roles == role) / max(1, size) for role in (TRAIN, VALIDATION))
        dimensions = size, facts.num_edges, facts.num_features, facts.num_classes
        self.sizes = Sizes(
            *dimensions, train, validation, facts.symmetric, facts.weights != "none", bool(facts.num_sources)
        )
        self.workload, self._source, self._world = workload, source, world
        farthest = max(operation.reach or 0 for operation in workload.trace.setup + workload.trace.step)
        hops, self._whole_from = find_distances(source, (roles == TRAIN) | (facts.task == "link"), farthest, world)
        own, bounds = own_slice(source, world), source.slice_bounds(world.size)
        self._own_hops, self._census = hops, gather_json(world, _census(hops, farthest))
        self._farthest = farthest

        runs = _choose_runs(size, sample / max(1, facts.num_edges, size))
        everywhere = np.concatenate([np.arange(run.start, run.stop, dtype=np.int32) for run in runs])
        is_own = slice(*np.searchsorted(everywhere, [own.start, own.stop]))
        self._vertices = vertices = everywhere[is_own].copy()
        self._halves = np.repeat(np.arange(len(runs)) % 2 == 1, [len(run) for run in runs])[is_own]
        self._exact = len(everywhere) == size
        self.basis = "every edge" if self._exact else f"the edges of {len(everywhere):,} sampled vertices"
        with together(world):
            self._incoming = self._outgoing = _read_incoming(source, runs, own, vertices)
            found = None if facts.symmetric else _read_outgoing(source, own, everywhere)
        if found is not None:
            found = to_owners(world, found, [bound << 32 for bound in bounds])
            self._outgoing = _Edges(np.searchsorted(vertices, found >> 32).astype(np.int32), found.astype(np.int32))
        self._hops = hops[vertices - own.start]
        self._outgoing_hops = ask_owners(world, self._outgoing.neighbours, bounds, lambda at: hops[at - own.start])
        self._contacts: dict[tuple[int, int | None], tuple[_Contacts, _Contacts]] = {}

        # Each sampled vertex stands for those at its distance, whose number is known.
        stands_for = np.sum(self._census, axis=0) / np.maximum(self._over_ranks(_census(self._hops, farthest)), 1)
        self._weights = stands_for.take(self._hops, mode="clip")
        self._entry_scale = facts.num_edges / max(1, *self._over_ranks([self._weights[self._incoming.slots].sum()]))

    def _over_ranks(self, values: ArrayLike) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64, device=self._world.device)
        self._world.all_reduce(total, kind="control").wait()
        return total.cpu().numpy()

    def layout(self, shape: GridShape) -> Layout:
        return Layout(shape, tuple(self._source.slice_bounds(shape.size)), self.sizes.entries)

    def pruned(self, reach: int | None) -> int | None:
        return None if reach is None or reach >= self._whole_from else reach

    def counts(self, shape: GridShape, reach: int | None) -> ReachCounts:
        bounds = np.array(self.layout(shape).bounds, np.int32)
        sources, readers = self._contacts_of(bounds, reach)
        owners, columns = _owners(self._vertices, bounds), shape.columns

        def total(ranks: np.ndarray, slots: np.ndarray, amounts: np.ndarray | int = 1) -> np.ndarray:
            cells = ranks * 2 + self._halves[slots]
            by_half = self._over_ranks(np.bincount(cells, self._weights[slots] * amounts, 2 * shape.size)).reshape(
                -1, 2
            )
            return by_half.sum(1) if self._exact else _without_noise(by_half)

        def travelling(slots: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Rows by owner and by block. A row travels once between its owner and each other rank that uses it."""
            apart = blocks != owners[slots]
            pairs = _count_pairs(slots[apart], blocks[apart], shape.size)
            return total(owners[pairs.slots], pairs.slots), total(pairs.ranks, pairs.slots)

        holders = owners[sources.slots] // columns * columns + sources.ranks % columns
        entries = sources.edges * self._entry_scale
        sums_received, sums_sent = travelling(sources.slots, holders)
        operands = travelling(readers.slots, readers.ranks // columns * columns + owners[readers.slots] % columns)
        held = total(holders, sources.slots, entries)
        foreign = total(holders, sources.slots, entries * (holders != owners[sources.slots]))
        census = self._census
        if len(census) != shape.size:  # One process has read all the slices.
            census = [_census(hops, self._farthest) for hops in np.split(self._own_hops, bounds[1:-1])]
        vertices = np.array(census)[:, : None if reach is None else min(reach, self._farthest) + 1].sum(1)
        return ReachCounts(vertices, held, foreign, *operands, sums_sent, sums_received)

    def _contacts_of(self, bounds: np.ndarray, reach: int | None) -> tuple[_Contacts, _Contacts]:
        """Through the edges into and out of the sample that end in the reach. All grids of one size share them."""
        ranks = len(bounds) - 1

        def contacts(edges: _Edges, kept: np.ndarray | slice) -> _Contacts:
            return _count_pairs(edges.slots[kept], _owners(edges.neighbours[kept], bounds), ranks)

        if (ranks, reach) not in self._contacts:
            self._contacts = {key: known for key, known in self._contacts.items() if key[0] == ranks}
            if reach is None:
                sources = contacts(self._incoming, slice(None))
                readers = sources if self.sizes.symmetric else contacts(self._outgoing, slice(None))
            else:
                sources = contacts(self._incoming, (self._hops <= reach)[self._incoming.slots])
                readers = contacts(self._outgoing, self._outgoing_hops <= reach)
            self._contacts[ranks, reach] = sources, readers
        return self._contacts[ranks, reach]


def _census(hops: np.ndarray, farthest: int) -> list[int]:
    """How many vertices lie at each distance up to `farthest`, and then how many beyond."""
    return [int(np.count_nonzero(hops == distance)) for distance in (*range(farthest + 1), FAR)]


def _owners(positions: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.searchsorted(bounds[1:], positions, "right")


def _count_pairs(slots: np.ndarray, ranks: np.ndarray, size: int) -> _Contacts:
    keys, counts = np.unique(slots.astype(np.int64) * size + ranks, return_counts=True)
    return _Contacts(keys // size, keys % size, counts)


def _without_noise(by_half: np.ndarray) -> np.ndarray:
    """Each rank's sum of two estimates, drawn towards the mean as far as the two disagree about who is above it.

    On a large grid few sampled vertices fall to a rank, and the largest raw estimate would be mostly luck.
    """
    first, second = (by_half - by_half.mean(0)).T
    spread = np.square(first + second).sum()
    trust = max(0.0, 4 * (first @ second) / spread) if spread else 0.0
    return by_half.sum(1).mean() + trust * (first + second)
