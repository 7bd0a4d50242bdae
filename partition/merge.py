"""From edges as they were listed to a matrix in the natural order: direction, repeats and self-loops settled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dgcn._util.units import readable_memory
from dgcn.errors import DataError, UsageError
from dgcn.partition.entries import Entries, Matrix, Runs, Sorter
from dgcn.partition.hashing import EntryHash
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges
from dgcn.partition.spill import Spools

# Merging reads a piece of every run for each range of keys, so its time grows with the square of the runs.
_MOST_RUNS = 2000


@dataclass(frozen=True)
class MergedEdges:
    matrix: Matrix
    loops: Entries
    degrees: np.ndarray
    """Entries in each vertex's row, and in its column too unless the matrix is symmetric."""
    weights: Literal["none", "given", "counts"]
    directed: bool
    edge_hash: EntryHash
    loop_hash: EntryHash


@dataclass(frozen=True)
class ListedEdges:
    """As the files have them, but sorted."""

    runs: Runs
    loops: Entries
    symmetric: bool


def list_edges(edges: Edges, ids: VertexIds, context: Context, spools: Spools) -> ListedEdges:
    return _Merge(edges, ids, context, spools).collect()


def merge_edges(edges: Edges, listed: ListedEdges, ids: VertexIds, context: Context, spools: Spools) -> MergedEdges:
    return _Merge(edges, ids, context, spools).merge(listed)


class _Merge:
    def __init__(self, edges: Edges, ids: VertexIds, context: Context, spools: Spools) -> None:
        self.edges, self.ids, self.context, self.spools = edges, ids, context, spools
        request = context.request
        self.as_given = edges.meaning in ("pyg", "stored")
        self.directed = self.as_given if request.directed is None else request.directed
        self.edge_hash, self.all_ones = EntryHash(), True
        self.column_counts = np.zeros(len(ids) if self.directed else 0, np.int64)

    def merge(self, found: ListedEdges) -> MergedEdges:
        edges, context = self.edges, self.context
        sorter, listed_loops, symmetric = Sorter(context.workspace, found.runs), found.loops, found.symmetric
        listed, mirrored = sorter.count, not self.directed and not symmetric
        keeps_meaning = self.as_given and not mirrored and context.request.duplicates is None
        sums = keeps_meaning or (edges.weighted and edges.meaning != "list")
        rule = self.rule = context.request.duplicates or ("sum" if sums else "merge")
        if mirrored and edges.weighted and edges.meaning != "list" and context.request.duplicates is None:
            sorter, rule = self._merged_within_directions(sorter), "max"
            context.note(
                "an edge that weighs differently each way took the larger weight (see --duplicates, --directed)"
            )
        if mirrored:
            sorter.add_transposes()
        matrix = Matrix.from_sorted(len(self.ids), self._merged(sorter, rule), self.spools)
        # Layers differ in which of a vertex's weighted loops they use, so PyG's meaning keeps them all.
        apart = keeps_meaning and edges.weighted and not edges.counted
        loops = listed_loops if apart else self._without_repeats(listed_loops.sorted(), self.rule)
        self._describe(listed, mirrored, len(matrix.columns), len(listed_loops.keys), len(loops.keys))

        weights: Literal["none", "given", "counts"] = "given" if edges.weighted and not edges.counted else "counts"
        if self.all_ones and not apart and (loops.weights is None or np.all(loops.weights == 1)):
            matrix, loops, weights = Matrix(matrix.offsets, matrix.columns), Entries(loops.keys), "none"
        degrees = np.diff(matrix.offsets) + (0 if self.edge_hash.symmetric else self.column_counts)
        directed = bool(context.request.directed) or not self.edge_hash.symmetric
        return MergedEdges(matrix, loops, degrees, weights, directed, self.edge_hash, EntryHash.of(*loops))

    def _check_memory(self) -> None:
        workspace = self.context.workspace
        shortfall = self.edges.count / (_MOST_RUNS * workspace.run_entries)
        if shortfall > 1 and workspace.memory < 1 << 30:
            least = readable_memory(workspace.memory * math.ceil(shortfall))
            raise UsageError(f"--memory is too small to sort {self.edges.count:,} edges; give it at least {least}")

    def collect(self) -> ListedEdges:
        self._check_memory()
        workspace = self.context.workspace
        sorter, listed = Sorter(workspace, self.spools), EntryHash()
        loops = [Entries(np.empty(0, np.uint64), np.empty(0, np.float32) if self.edges.weighted else None)]
        with self.context.progress.bar("reading edges", self.edges.count, " edges") as advance:
            for chunk in self.edges.chunks():
                advance(len(chunk.keys))
                self._check_weights(chunk)
                chunk = chunk.transposed() if self.context.request.reverse else chunk
                if (is_loop := chunk.sources == chunk.destinations).any():
                    loops.append(chunk.select(is_loop))
                    chunk = chunk.select(~is_loop)
                listed.add(*chunk)
                sorter.add(chunk)
        return ListedEdges(sorter.runs(), Entries.joined(loops), listed.symmetric)

    def _check_weights(self, chunk: Entries) -> None:
        if chunk.weights is not None and not (good := np.isfinite(chunk.weights) & (chunk.weights >= 0)).all():
            bad = int(np.argmin(good))
            raise DataError(
                f"{self._name(chunk, bad)} has the weight {chunk.weights[bad]:g}, but weights must be finite and not"
                " negative; --ignore-weights treats every edge as 1"
            )

    def _merged_within_directions(self, sorter: Sorter) -> Sorter:
        merged = Sorter(self.context.workspace, self.context.workspace.spool)
        for chunk in sorter.map_sorted(partial(self._without_repeats, rule=self.rule)):
            merged.add(chunk)
        return merged

    def _merged(self, sorter: Sorter, rule: str) -> Iterator[Entries]:
        def merge(listed: Entries) -> tuple[int, Entries, EntryHash]:
            chunk = self._without_repeats(listed, rule)
            return len(listed.keys), chunk, EntryHash.of(*chunk)

        with self.context.progress.bar("merging edges", sorter.count, " entries") as advance:
            for count, chunk, its_hash in sorter.map_sorted(merge):
                advance(count)
                self.edge_hash.join(its_hash)
                self.all_ones = self.all_ones and (chunk.weights is None or bool(np.all(chunk.weights == 1)))
                if self.directed:
                    np.add.at(self.column_counts, chunk.sources, 1)
                yield chunk

    def _without_repeats(self, chunk: Entries, rule: str) -> Entries:
        """`chunk` is sorted. With the rule sum, the result always has weights."""
        keys, weights = chunk
        if weights is None and rule == "sum":
            weights = np.ones(len(keys), np.float32)
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        if is_first.all():
            return Entries(keys, weights)
        if weights is None:
            return Entries(keys[is_first])
        starts = np.flatnonzero(is_first)
        if rule in ("sum", "mean"):
            # Adding in ascending order makes the result independent of the order of the rows, and so symmetric.
            ascending = weights if chunk.weights is None else weights[np.lexsort((weights, keys))]
            merged = np.add.reduceat(ascending, starts, dtype=np.float64)
            if rule == "mean":
                merged /= np.diff(starts, append=len(keys))
            if merged.max() > np.finfo(np.float32).max:
                raise DataError(f"{self._name(chunk, starts[np.argmax(merged)])} has weights whose sum overflows")
            return Entries(keys[starts], merged.astype(np.float32))
        least, most = np.minimum.reduceat(weights, starts), np.maximum.reduceat(weights, starts)
        if rule == "merge" and (differ := least != most).any():
            bad = int(np.argmax(differ))
            raise DataError(
                f"{self._name(chunk, starts[bad])} is listed with the weights {least[bad]:g} and {most[bad]:g}; choose"
                f" --duplicates sum, mean, min or max{'' if self.directed else ', or keep directions with --directed'}"
            )
        return Entries(keys[starts], least if rule == "min" else most)

    def _name(self, chunk: Entries, index: int) -> str:
        ends = self.ids.spell(chunk.sources[index]), self.ids.spell(chunk.destinations[index])
        return f"{self.edges.name}: the edge between {ends[0]} and {ends[1]}"

    def _describe(self, listed: int, mirrored: bool, entries: int, listed_loops: int, loops: int) -> None:
        note = self.context.note
        if mirrored:
            note("the edges were taken as undirected, and mirrored; --directed keeps their direction")
        elif self.context.request.duplicates == "sum" and not self.directed and listed:
            note("every edge is listed both ways, so the two directions were not added together")
        repeats = listed - (entries // 2 if mirrored else entries) + listed_loops - loops
        if repeats:
            how = "merged" if self.rule == "merge" else f"merged by {self.rule}"
            note(f"{repeats:,} repeated edges were {how}{', counting both directions' if mirrored else ''}")
        if loops:
            note(f"self-loops, which are stored apart from the edges: {loops:,}")
        if not entries:
            note(f"{self.edges.name} has no edges between different vertices")
