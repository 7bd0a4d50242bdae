"""Communities from the edges alone: label propagation on a sample, then Louvain-style grouping for their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from dgcn.partition import native
from dgcn.partition.entries import Entries, Matrix, Sorter, offsets_of
from dgcn.partition.hashing import mix
from dgcn.partition.progress import Progress
from dgcn.partition.spill import Workspace

SAMPLED_NEIGHBOURS = 24
MAX_SWEEPS = 24
SETTLED_SHARE = 0.005
# Modularity's penalty on a label's volume keeps one label from flooding the graph, but alone it leaves sparse graphs
# in tiny fragments. A slight pull towards larger labels settles the early ties, so that some grow big enough to count.
RESOLUTION = 2.0
PULL = 0.03
COARSE_ENTRIES = 1 << 21


def find_communities(
    matrix: Matrix, degrees: np.ndarray, symmetric: bool, workspace: Workspace, progress: Progress | None = None
) -> np.ndarray:
    """int32 per vertex, numbered so that related communities are near. `degrees` counts both directions."""
    sample = Matrix.from_sorted(matrix.size, _sample(matrix, workspace), workspace.spool)
    if not symmetric:
        sample = _with_transposes(sample, workspace)
    sizes = degrees.astype(np.float64)
    with (progress or Progress()).bar("finding communities", MAX_SWEEPS, " sweeps") as advance:
        labels = _propagate(sample, sizes, RESOLUTION, PULL, workspace, advance)
    labels[degrees == 0] = -1
    labels = _compact(labels)
    return _rank_by_kinship(sample, labels, sizes, workspace)[labels]


def _compact(labels: np.ndarray) -> np.ndarray:
    used = np.zeros(len(labels) + 1, np.int32)
    used[labels] = 1
    return np.cumsum(used, dtype=np.int32)[labels] - 1


def _sample(matrix: Matrix, workspace: Workspace) -> Iterator[Entries]:
    """A few evenly spaced entries of each row."""
    for first, offsets, columns, _ in matrix.row_chunks(workspace.chunk_entries):
        lengths = np.diff(offsets)
        kept = np.minimum(lengths, SAMPLED_NEIGHBOURS)
        rows = np.arange(first, first + len(lengths), dtype=np.int32)
        phases = (mix(rows) % np.maximum(lengths, 1).astype(np.uint64)).astype(np.int64)
        steps = np.arange(kept.sum()) - np.repeat(offsets_of(kept)[:-1], kept)
        spacing = np.repeat(np.maximum(lengths, SAMPLED_NEIGHBOURS), kept)
        phases[lengths <= SAMPLED_NEIGHBOURS] = 0
        picks = (steps * spacing + np.repeat(phases + offsets[:-1] * SAMPLED_NEIGHBOURS, kept)) // SAMPLED_NEIGHBOURS
        yield Entries.of(columns[picks], np.repeat(rows, kept))


def _with_transposes(matrix: Matrix, workspace: Workspace) -> Matrix:
    sorter = Sorter(workspace, workspace.spool)
    for chunk in matrix.chunks(workspace.chunk_entries):
        sorter.add(chunk)
    sorter.add_transposes()
    return Matrix.from_sorted(matrix.size, sorter.sorted(), workspace.spool)


def _propagate(
    matrix: Matrix,
    sizes: np.ndarray,
    resolution: float,
    pull: float,
    workspace: Workspace,
    advance: Callable[[int], object] = int,
) -> np.ndarray:
    labels, volumes = np.arange(matrix.size, dtype=np.int32), sizes.copy()
    tally, crowding = np.zeros(matrix.size, np.float32), resolution / max(sizes.sum(), 1)
    library, address = native.library(), native.address
    for _ in range(MAX_SWEEPS):
        moved = 0
        # The NumPy sweep's result depends on its chunks, so their size must not follow the memory cap.
        for first, offsets, columns, weights in matrix.row_chunks(workspace.chunk_entries if library else 1 << 18):
            if library is None:
                moved += _sweep(first, offsets, columns, weights, sizes, labels, volumes, crowding, pull)
                continue
            rows = address(offsets, np.int64), address(columns, np.int32), address(weights, np.float32)
            state = address(sizes, np.float64), labels.ctypes.data, volumes.ctypes.data, tally.ctypes.data
            moved += library.dgcn_propagate(*rows, first, len(offsets) - 1, *state, crowding, pull)
        advance(1)
        if moved <= SETTLED_SHARE * matrix.size:
            break
    return labels


def _sweep(
    first: int,
    offsets: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray | None,
    sizes: np.ndarray,
    labels: np.ndarray,
    volumes: np.ndarray,
    crowding: float,
    pull: float,
) -> int:
    """`dgcn_propagate` in NumPy, which moves a scattered sixteenth of the rows at a time in place of one."""
    vertices = np.arange(first, first + len(offsets) - 1)
    turns = np.repeat((mix(vertices) % np.uint64(16)).astype(np.uint8), np.diff(offsets))
    rows, moved = np.repeat(vertices, np.diff(offsets)), 0
    for turn in np.unique(turns):
        picks = np.flatnonzero(turns == turn)
        movers = np.unique(rows[picks])
        pairs = np.concatenate([rows[picks] << 32 | labels[columns[picks]], movers << 32 | labels[movers]])
        pairs, slots = np.unique(pairs, return_inverse=True)
        tally = np.bincount(slots[: len(picks)], None if weights is None else weights[picks], len(pairs))
        vertex, label = pairs >> 32, pairs & 0xFFFFFFFF
        starts, group = np.searchsorted(vertex, movers), np.searchsorted(movers, vertex)
        volume = volumes[label] - np.where(label == labels[vertex], sizes[vertex], 0)
        score = tally - crowding * np.add.reduceat(tally, starts)[group] * volume + pull * np.log2(1 + volume)
        winners = np.flatnonzero(score == np.maximum.reduceat(score, starts)[group])
        best = label[winners[np.searchsorted(winners, starts)]]
        moved += int(np.count_nonzero(best != labels[movers]))
        np.subtract.at(volumes, labels[movers], sizes[movers])
        np.add.at(volumes, best, sizes[movers])
        labels[movers] = best
    return moved


def _rank_by_kinship(sample: Matrix, labels: np.ndarray, sizes: np.ndarray, workspace: Workspace) -> np.ndarray:
    """Groups the communities, then the groups, and numbers them in the order of that tree."""
    sizes = np.bincount(labels, sizes)
    links = _some_links(sample, labels, workspace)
    ancestors = [np.arange(len(sizes), dtype=np.int32)]
    resolution = 1.0
    while len(links.keys) and resolution > 0.1:
        keys, counts = np.unique(links.keys, return_counts=True)
        coarse = Entries(keys, counts.astype(np.float32))
        lengths = np.zeros(len(sizes), np.int64)
        coarse.count_rows(lengths)
        matrix = Matrix(offsets_of(lengths), np.ascontiguousarray(coarse.sources), coarse.weights)
        groups = _compact(_propagate(matrix, sizes, resolution, 0.0, workspace))
        if groups.max() + 1 > 0.9 * len(sizes):
            resolution /= 2
        ancestors.append(groups[ancestors[-1]])
        sizes, links = np.bincount(groups, sizes), links.renumbered(groups)
        links = links.select(links.sources != links.destinations)
    ranks = np.empty(len(ancestors[0]), np.int32)
    ranks[np.lexsort(ancestors)] = np.arange(len(ranks))
    return ranks


def _some_links(sample: Matrix, labels: np.ndarray, workspace: Workspace) -> Entries:
    """A bounded number of the entries between different communities, as pairs of communities."""
    stride, seen = 1 + len(sample.columns) // COARSE_ENTRIES, 0
    parts = [Entries(np.empty(0, np.uint64))]
    for chunk in sample.chunks(workspace.chunk_entries):
        links = Entries(chunk.keys[-seen % stride :: stride].copy()).renumbered(labels)
        parts.append(links.select(links.sources != links.destinations))
        seen += len(chunk.keys)
    return Entries.joined(parts)
