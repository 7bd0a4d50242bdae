"""Passes over a graph in bounded memory, by one process or shared among several."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from dgcn.layout import WHOLE_GRAPH_SHARE
from dgcn.partition.source import TRAIN, VALIDATION, EdgeRows, GraphSource

_ENTRIES_AT_ONCE = 1 << 20
_VERTICES_AT_ONCE = 1 << 18
_FAR = 255


class Team:
    """The processes that share a pass; by default, one."""

    rank = 0
    size = 1

    def reading(self) -> AbstractContextManager[None]:
        """Makes one member's failure that of all."""
        return nullcontext()

    def maximum(self, values: np.ndarray) -> np.ndarray:
        """Element by element, on every member."""
        return values

    def join(self, values: np.ndarray) -> np.ndarray:
        """All members' vectors end to end, on the first member; nothing on the others."""
        return values

    def share(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


@dataclass(frozen=True)
class Distances:
    hops: np.ndarray
    """uint8 [vertices]: along the edges, from each vertex to a training vertex."""
    whole_from: int | None
    """The least reach for which training takes the whole graph."""
    train_count: int
    validation_count: int


def find_distances(source: GraphSource, split: int, farthest: int, team: Team) -> Distances:
    size = source.facts.num_vertices
    roles, own = np.zeros(size, np.uint8), team.share(size)
    with team.reading():
        for start in own[::_VERTICES_AT_ONCE]:
            stop = min(own.stop, start + _VERTICES_AT_ONCE)
            roles[start:stop] = source.read_vertices(start, stop).splits[:, split] if source.facts.num_splits else TRAIN
    roles = team.maximum(roles)
    reached, validation_count = roles == TRAIN, int(np.count_nonzero(roles == VALIDATION))
    counts = int(np.count_nonzero(reached)), validation_count
    hops = np.where(reached, np.uint8(0), np.uint8(_FAR))
    for reach in range(farthest + 1):
        if _nearly_all(reached) or reach == _FAR - 1:
            return Distances(hops, reach, *counts)
        frontier = hops == reach
        if reach == farthest or not frontier.any():
            break
        with team.reading():
            _add_neighbours(reached, frontier, source, own)
        reached = team.maximum(reached.view(np.uint8)).view(bool)
        hops[reached & (hops == _FAR)] = reach + 1
    return Distances(hops, None, *counts)


def pieces(source: GraphSource, rows: range) -> Iterator[tuple[int, EdgeRows]]:
    """The first vertex and the edges of each of some consecutive ranges."""
    facts = source.facts
    step = max(1, _ENTRIES_AT_ONCE * facts.num_vertices // max(1, facts.num_edges))
    for start in rows[::step]:
        yield start, source.read_edges(start, min(rows.stop, start + step))


def _add_neighbours(reached: np.ndarray, frontier: np.ndarray, source: GraphSource, rows: range) -> None:
    unchecked = 0
    for start, edges in pieces(source, rows):
        lengths = np.diff(edges.offsets)
        neighbours = edges.columns[np.repeat(frontier[start : start + len(lengths)], lengths)]
        reached[neighbours] = True
        unchecked += len(neighbours)
        if unchecked >= len(reached):
            unchecked = 0
            if _nearly_all(reached):
                return


def _nearly_all(mask: np.ndarray) -> bool:
    return int(np.count_nonzero(mask)) >= WHOLE_GRAPH_SHARE * len(mask)
