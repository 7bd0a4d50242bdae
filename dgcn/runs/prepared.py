"""A store as a run sees it: features in the model's units, and no held-out vertex that its weights have seen."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from dgcn.comm import Communicator, gather_json, together
from dgcn.partition.source import TEST, VALIDATION, EdgeRows, GraphFacts, VertexRows
from dgcn.partition.store import Store
from dgcn.runs.drift import Statistics, sample_of, statistics_of
from dgcn.runs.scaling import Scaling, scale_features
from dgcn.runs.seen import SharedSeen, marks_of


class PreparedGraph:
    """A `GraphSource`.

    Args:
        has_features: False for a model that does not read them.
    """

    def __init__(self, store: Store, has_features: bool) -> None:
        self.store, self.has_features = store, has_features
        self.scaling: Scaling = {}

    @property
    def facts(self) -> GraphFacts:
        return self.store.facts if self.has_features else replace(self.store.facts, num_features=0)

    def slice_bounds(self, slices: int) -> list[int]:
        return self.store.slice_bounds(slices)

    def read_edges(self, start: int, stop: int) -> EdgeRows:
        return self.store.read_edges(start, stop)

    def read_features(self, start: int, stop: int) -> np.ndarray:
        if not self.has_features:
            return np.empty((stop - start, 0), np.float32)
        return scale_features(self._stored_features(start, stop), self.scaling)

    def _stored_features(self, start: int, stop: int) -> np.ndarray:
        return self.store.read_features(start, stop)

    def read_vertices(self, start: int, stop: int) -> VertexRows:
        return self.store.read_vertices(start, stop)


class PreparedSlice(PreparedGraph):
    """Reads this rank's slice once, though several steps of set-up need it. Building one is collective."""

    def __init__(self, world: Communicator, store: Store, has_features: bool) -> None:
        super().__init__(store, has_features)
        self.positions = range(*store.slice_bounds(world.size)[world.rank : world.rank + 2])
        self._world, self._keeping = world, False
        self._edges: EdgeRows | None = None
        self._sample: np.ndarray | None = None
        with together(world):
            self.vertices = store.read_vertices(self.positions.start, self.positions.stop)

    @contextmanager
    def keeping_edges(self) -> Iterator[None]:
        """The slice's edges stay in memory through the block, and are handed over to the first reader after it."""
        with together(self._world):
            self._edges, self._keeping = self.store.read_edges(self.positions.start, self.positions.stop), True
        yield
        self._keeping = False

    def read_edges(self, start: int, stop: int) -> EdgeRows:
        edges, self._edges = self._edges, self._edges if self._keeping else None
        if edges is None or not self._owns(start, stop):
            return self.store.read_edges(start, stop)
        return edges.rows(start - self.positions.start, stop - self.positions.start)

    def read_vertices(self, start: int, stop: int) -> VertexRows:
        """Outside the slice, which only an estimate looks at, nothing is withheld."""
        if not self._owns(start, stop):
            return self.store.read_vertices(start, stop)
        span = slice(start - self.positions.start, stop - self.positions.start)
        return VertexRows(*(values[span] for values in vars(self.vertices).values()))

    def _stored_features(self, start: int, stop: int) -> np.ndarray:
        features = super()._stored_features(start, stop)
        if range(start, stop) == self.positions and self.store.schema["features"]["random_seed"] is None:
            self._sample = sample_of(features, self.vertices.origins, self.facts.num_vertices)
        return features

    def feature_statistics(self) -> Statistics | None:
        """Once, after the slice's features have been read. Random ones have none. Collective."""
        sample, self._sample = self._sample, None
        return None if sample is None else statistics_of(self._world, sample)

    def withhold(self, seen: SharedSeen, split: int, *, trains: bool) -> dict[str, int]:
        """Takes the vertices in `seen` out of the held-out sets, and counts them in one split. Collective.

        If that split `trains` the weights, its vertices are added to `seen`.
        """
        splits, lost = self.vertices.splits, np.empty(0, np.uint8)
        if trains or not seen.is_empty:
            with together(self._world):
                marks = marks_of(self.store, self.positions.start, self.positions.stop)
        if not seen.is_empty:
            spoiled = seen.spoils(marks, splits)
            lost, splits[spoiled] = splits[spoiled[:, split], split], 0
        if trains:
            seen.add(marks, splits[:, split])
        counts = np.sum(gather_json(self._world, np.bincount(lost, minlength=TEST + 1).tolist()), axis=0)
        return {"val": int(counts[VALIDATION]), "test": int(counts[TEST])}

    def _owns(self, start: int, stop: int) -> bool:
        return self.positions.start <= start and stop <= self.positions.stop
