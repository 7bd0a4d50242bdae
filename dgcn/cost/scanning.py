"""Passes over a graph in which each rank reads, and remembers, only its own slice. Collective."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.owners import to_owners
from dgcn.layout import WHOLE_GRAPH_SHARE
from dgcn.partition.source import TRAIN, EdgeRows, GraphSource

FAR = 255

_ENTRIES_AT_ONCE = 1 << 20
_VERTICES_AT_ONCE = 1 << 18


def own_slice(source: GraphSource, world: Communicator) -> range:
    return range(*source.slice_bounds(world.size)[world.rank : world.rank + 2])


def count(world: Communicator, mask: np.ndarray) -> int:
    return sum(gather_json(world, int(np.count_nonzero(mask))))


def read_roles(source: GraphSource, split: int, world: Communicator) -> np.ndarray:
    """uint8 [slice]: each vertex's part in the split."""
    own = own_slice(source, world)
    roles = np.full(len(own), TRAIN, np.uint8)
    with together(world):
        for start in own[::_VERTICES_AT_ONCE] if source.facts.num_splits else ():
            stop = min(own.stop, start + _VERTICES_AT_ONCE)
            roles[start - own.start : stop - own.start] = source.read_vertices(start, stop).splits[:, split]
    return roles


def find_distances(
    source: GraphSource, reached: np.ndarray, farthest: int, world: Communicator
) -> tuple[np.ndarray, float]:
    """uint8 [slice]: the hops along the edges from each vertex to one in the mask `reached`, up to `farthest`.

    Also the least reach for which training takes the whole graph; infinity if there is none.
    """
    hops = np.where(reached, np.uint8(0), np.uint8(FAR))
    for reach in range(farthest + 1):
        if _nearly_all(reached, source, world):
            return hops, reach
        frontier = hops == reach
        if reach == farthest or not count(world, frontier):
            break
        _add_neighbours(reached, frontier, source, world)
        hops[reached & (hops == FAR)] = reach + 1
    return hops, np.inf


def pieces(source: GraphSource, rows: range) -> Iterator[tuple[int, EdgeRows]]:
    """The first vertex and the edges of each of some consecutive ranges."""
    for start in (starts := _starts(source, rows)):
        yield start, source.read_edges(start, min(rows.stop, start + starts.step))


def _starts(source: GraphSource, rows: range) -> range:
    return rows[:: max(1, _ENTRIES_AT_ONCE * source.facts.num_vertices // max(1, source.facts.num_edges))]


def _add_neighbours(reached: np.ndarray, frontier: np.ndarray, source: GraphSource, world: Communicator) -> None:
    own, bounds, unchecked = own_slice(source, world), source.slice_bounds(world.size), 0
    found = (
        edges.columns[np.repeat(frontier[start - own.start :][: len(edges.offsets) - 1], np.diff(edges.offsets))]
        for start, edges in pieces(source, own)
    )
    nothing = np.empty(0, np.int32)
    for _ in range(max(gather_json(world, len(_starts(source, own))))):
        with together(world):
            neighbours = next(found, nothing)
        reached[to_owners(world, neighbours, bounds) - own.start] = True
        if (unchecked := unchecked + sum(gather_json(world, len(neighbours)))) >= bounds[-1]:
            unchecked = 0
            if _nearly_all(reached, source, world):
                return


def _nearly_all(mask: np.ndarray, source: GraphSource, world: Communicator) -> bool:
    return count(world, mask) >= WHOLE_GRAPH_SHARE * source.facts.num_vertices
