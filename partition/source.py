"""What training reads from a graph, whether it is a store on disk or arrays in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

Task = Literal["multiclass", "multilabel", "regression", "link", "unlabelled"]

TRAIN, VALIDATION, TEST = 1, 2, 3
"""Values in a splits array; 0 is a vertex in no split."""

HELD_OUT_SPLITS = ("val", "test")
HELD_OUT = tuple(f"{split}_{kind}" for split in HELD_OUT_SPLITS for kind in ("edges", "negatives"))
"""The lists of pairs that a graph for links has beside its edges."""
SIDES = ("source", "target")


@dataclass(frozen=True)
class GraphFacts:
    num_vertices: int
    num_edges: int
    """Directed entries, without self-loops."""
    num_features: int
    num_classes: int
    """Classes, labels of a multi-label task, or regression targets; 0 when unlabelled."""
    num_splits: int
    task: Task
    symmetric: bool
    """A equals its transpose exactly, weights included."""
    weights: Literal["none", "given", "counts"]
    """With "counts", a weight says how often an unweighted edge (or loop) was repeated."""
    fingerprint: str
    """Equal for equal graphs (edges, features, labels and splits), whatever their vertex order."""
    num_sources: int = 0
    """In a bipartite graph, the vertices of the first side, which come first in the natural order. Otherwise 0."""

    @property
    def has_labels(self) -> bool:
        return self.task not in ("link", "unlabelled")


@dataclass(frozen=True)
class EdgeRows:
    """The edges into a range of vertices, as CSR with row = destination and self-loops apart."""

    offsets: np.ndarray
    """int64 [rows + 1], starting at 0."""
    columns: np.ndarray
    """int32 [entries]: each source's position in the whole graph, ascending within a row."""
    weights: np.ndarray | None
    """float32 [entries]."""
    loop_rows: np.ndarray
    """int64 [loops]: the rows, counted from the start of the range, that have a self-loop."""
    loop_weights: np.ndarray
    """float32 [loops]; ones in an unweighted graph."""

    def rows(self, start: int, stop: int) -> EdgeRows:
        """Counted from the start of the range. The entries are not copied."""
        entries = slice(self.offsets[start], self.offsets[stop])
        loops = slice(*np.searchsorted(self.loop_rows, [start, stop]))
        weights = None if self.weights is None else self.weights[entries]
        offsets, loop_rows = self.offsets[start : stop + 1] - entries.start, self.loop_rows[loops] - start
        return EdgeRows(offsets, self.columns[entries], weights, loop_rows, self.loop_weights[loops])


@dataclass(frozen=True)
class VertexRows:
    """All but the edges and features of a range of vertices."""

    labels: np.ndarray
    """Multiclass or unlabelled: int64 [rows], −1 if missing. Otherwise float32 [rows, classes], NaN if missing."""
    splits: np.ndarray
    """uint8 [rows, num_splits]. Only labelled vertices are in a split."""
    origins: np.ndarray
    """int64 [rows]: each vertex's position in the natural order, which keys dropout."""
    communities: np.ndarray
    """int32 [rows]: vertices with equal or near values share many neighbours. Derived from the edges alone."""


class GraphSource(Protocol):
    """A graph in some vertex order, read by ranges. Returned arrays are writable and C-contiguous."""

    @property
    def facts(self) -> GraphFacts: ...

    def slice_bounds(self, slices: int) -> list[int]:
        """Where to cut the vertices: `slices` + 1 ascending positions from 0 to `num_vertices`."""

    def read_edges(self, start: int, stop: int) -> EdgeRows: ...

    def read_features(self, start: int, stop: int) -> np.ndarray:
        """float32 [stop − start, num_features]."""

    def read_vertices(self, start: int, stop: int) -> VertexRows: ...
