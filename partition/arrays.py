"""A graph source over arrays in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dgcn.errors import DataError, UsageError
from dgcn.partition.communities import find_communities
from dgcn.partition.entries import MAX_VERTICES, Entries, Matrix, offsets_of
from dgcn.partition.hashing import EntryHash, fingerprint, hash_rows
from dgcn.partition.orders import even_bounds, plain_order, positions_of
from dgcn.partition.source import EdgeRows, GraphFacts, GraphSource, Task, VertexRows
from dgcn.partition.spill import Workspace, spans


@dataclass(frozen=True, eq=False, repr=False)
class _ArraySource:
    facts: GraphFacts
    matrix: Matrix
    loop_rows: np.ndarray
    loop_weights: np.ndarray
    features: np.ndarray
    """The caller's own array, in the natural order."""
    vertices: VertexRows

    def slice_bounds(self, slices: int) -> list[int]:
        return even_bounds(self.facts.num_vertices, slices)

    def read_edges(self, start: int, stop: int) -> EdgeRows:
        offsets, weights = self.matrix.offsets[start : stop + 1], self.matrix.weights
        span, loops = slice(offsets[0], offsets[-1]), slice(*np.searchsorted(self.loop_rows, [start, stop]))
        return EdgeRows(
            offsets - offsets[0],
            self.matrix.columns[span].copy(),
            None if weights is None else weights[span].copy(),
            self.loop_rows[loops] - start,
            self.loop_weights[loops].copy(),
        )

    def read_features(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.features[self.vertices.origins[start:stop]], np.float32)

    def read_vertices(self, start: int, stop: int) -> VertexRows:
        return VertexRows(**{name: values[start:stop].copy() for name, values in vars(self.vertices).items()})


def from_arrays(
    num_vertices: int,
    sources: ArrayLike,
    destinations: ArrayLike,
    weights: ArrayLike | None = None,
    features: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    splits: ArrayLike | None = None,
    task: Task | None = None,
    order: str = "balanced",
    merge_duplicates: bool = False,
) -> GraphSource:
    """A graph in memory, which needs no store.

    As in PyG, edge k carries a message from `sources[k]` to `destinations[k]`, so an undirected edge is listed both
    ways. Equal arguments give an equal graph, so every rank can build its own.

    Args:
        num_vertices: the vertices are numbered from 0.
        sources, destinations: integers [edges].
        weights: finite numbers [edges]. None gives an unweighted graph.
        features: [vertices, width]; not copied. None gives width 0.
        labels: class numbers [vertices], negative if missing; or [vertices, targets], NaN if missing.
        splits: [vertices] or [vertices, splits] of 0 (none), 1 (train), 2 (validation) and 3 (test).
            By default every labelled vertex trains.
        task: by default multiclass for a column of integers, multilabel for several columns of 0 and 1, and
            otherwise regression.
        order: "balanced", "natural" or "random".
        merge_duplicates: store a repeated edge once, with its count or the sum of its weights, not as repeated
            entries. Weighted self-loops stay apart in their input order, since layers differ in which they use.

    Returns:
        A graph to pass to `dgcn.distribute`.
    """
    if not 0 <= num_vertices <= MAX_VERTICES:
        raise DataError(f"a graph has 0 to {MAX_VERTICES:,} vertices, not {num_vertices:,}")
    edges, loops = _checked_edges(num_vertices, np.asarray(sources), np.asarray(destinations), weights)
    kind: Literal["none", "given", "counts"] = "none" if weights is None else "given"
    if merge_duplicates:
        edges = _summed(edges)
        loops = _summed(loops) if weights is None else loops
        if weights is None and all(np.all(part.weights == 1) for part in (edges, loops)):
            edges, loops = Entries(edges.keys), Entries(loops.keys)
        elif weights is None:
            kind = "counts"
    features = np.zeros((num_vertices, 0), np.float32) if features is None else _per_vertex(features, num_vertices)
    targets, task, classes = _checked_labels(labels, task, num_vertices)
    roles = _checked_splits(splits, targets)

    edge_hash, loop_hash = EntryHash(), EntryHash()
    edge_hash.add(*edges)
    loop_hash.add(*loops)
    identity = fingerprint(edge_hash, loop_hash, _hash_features(features), features.shape[1], targets, roles)
    sizes = num_vertices, len(edges.keys), features.shape[1], classes, roles.shape[1]
    facts = GraphFacts(*sizes, task, edge_hash.symmetric, kind, identity)

    degrees = _degrees(edges, num_vertices, facts.symmetric)
    origins = plain_order(order, degrees)
    positions = positions_of(origins)
    matrix = _as_matrix(edges, positions)
    with Workspace(None, 1 << 30) as workspace:
        communities = find_communities(matrix, degrees[origins], facts.symmetric, workspace)
    vertices = VertexRows(targets[origins], roles[origins], origins, communities)
    return _ArraySource(facts, matrix, *placed_loops(loops, positions), features, vertices)


def placed_loops(loops: Entries, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ascending positions of the self-loops, and their weights."""
    rows = positions[loops.sources].astype(np.int64)
    order = np.argsort(rows, kind="stable")
    return rows[order], np.ones(len(rows), np.float32) if loops.weights is None else loops.weights[order]


def labelled(labels: np.ndarray) -> np.ndarray:
    return labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(axis=1)


def _checked_edges(
    size: int, sources: np.ndarray, destinations: np.ndarray, weights: ArrayLike | None
) -> tuple[Entries, Entries]:
    if sources.ndim != 1 or sources.shape != destinations.shape:
        raise DataError(f"sources {sources.shape} and destinations {destinations.shape} must be vectors of one length")
    for ends in (sources, destinations) if len(sources) else ():
        if ends.dtype.kind not in "iu":
            raise DataError(f"edges must be integers, not {ends.dtype}")
        for extreme in (ends.min(), ends.max()):
            if not 0 <= extreme < size:
                raise DataError(f"an edge names vertex {extreme}, but the graph has {size:,} vertices")
    if weights is not None:
        weights = np.asarray(weights).astype(np.float32)
        if weights.shape != sources.shape:
            raise DataError(f"there are {len(sources):,} edges, but the weights have the shape {weights.shape}")
        if not np.isfinite(weights).all():
            raise DataError(f"the weight of edge {np.argmin(np.isfinite(weights))} is not finite")
    entries, is_loop = Entries.of(sources, destinations, weights), sources == destinations
    return entries.select(~is_loop) if is_loop.any() else entries, entries.select(is_loop)


def _summed(entries: Entries) -> Entries:
    keys, slots = np.unique(entries.keys, return_inverse=True)
    return Entries(keys, np.bincount(slots, entries.weights, len(keys)).astype(np.float32))


def _degrees(edges: Entries, size: int, symmetric: bool) -> np.ndarray:
    degrees = np.zeros(size, np.int64)
    for start, stop in spans(len(edges.keys), max(size, 1 << 18)):
        part = edges.select(slice(start, stop))
        degrees += np.bincount(part.destinations if symmetric else part.keys.view("<i4"), minlength=size)
    return degrees


def _as_matrix(edges: Entries, positions: np.ndarray) -> Matrix:
    """Reuses the memory of `edges`."""
    for start, stop in spans(len(edges.keys), 1 << 16):
        edges.keys[start:stop] = Entries(edges.keys[start:stop]).renumbered(positions).keys
    edges, lengths = edges.sorted(), np.zeros(len(positions), np.int64)
    edges.count_rows(lengths)
    return Matrix(offsets_of(lengths), np.ascontiguousarray(edges.sources), edges.weights)


def _per_vertex(values: ArrayLike, size: int, name: str = "features") -> np.ndarray:
    array = np.asarray(values)
    if array.ndim not in (1, 2) or len(array) != size or array.dtype.kind not in "biuf":
        raise DataError(f"{name} must be numbers in {size:,} rows, one per vertex, not {array.dtype} {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def _hash_features(features: np.ndarray) -> int:
    total = 0
    for start, stop in spans(len(features), 4096):
        block = features[start:stop].astype(np.float32, copy=False)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise DataError(f"feature {column} of vertex {start + row} is {block[row, column]}")
        total += hash_rows(np.arange(start, stop), block)
    return total


def _checked_labels(labels: ArrayLike | None, task: Task | None, size: int) -> tuple[np.ndarray, Task, int]:
    if task == "link":
        raise UsageError("a graph in memory needs no task for links: give it the training edges, and use dgcn.nn.Links")
    if task is not None and task not in get_args(Task):
        raise UsageError(f"the task must be one of multiclass, multilabel, regression, unlabelled, not {task!r}")
    if labels is None or task == "unlabelled":
        return np.full(size, -1, np.int64), "unlabelled", 0
    table = _per_vertex(labels, size, "labels")
    known = table[~np.isnan(table)]
    if task is None and table.shape[1] == 1:
        task = "regression" if table.dtype.kind == "f" else "multiclass"
    elif task is None:
        task = "multilabel" if np.isin(known, (0, 1)).all() else "regression"
    if task != "multiclass":
        return table.astype(np.float32), task, table.shape[1]
    if table.shape[1] != 1 or np.any(known % 1):
        raise DataError(f"multiclass labels must be one whole number per vertex, not {table.dtype} {table.shape}")
    classes = np.maximum(np.nan_to_num(table[:, 0], nan=-1).astype(np.int64), -1)
    return classes, task, int(classes.max(initial=-1)) + 1


def _checked_splits(splits: ArrayLike | None, labels: np.ndarray) -> np.ndarray:
    table = np.ones((len(labels), 1), np.uint8) if splits is None else _per_vertex(splits, len(labels), "splits")
    if not np.isin(table, (0, 1, 2, 3)).all():
        raise DataError("splits must hold only 0 (none), 1 (train), 2 (validation) and 3 (test)")
    return np.ascontiguousarray(table * labelled(labels)[:, None], np.uint8)
