"""Passes over a graph in bounded memory, shared among the ranks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from dgcn.comm import Communicator, together
from dgcn.layout import WHOLE_GRAPH_SHARE
from dgcn.partition.source import TRAIN, EdgeRows, GraphSource

_ENTRIES_AT_ONCE = 1 << 20
_VERTICES_AT_ONCE = 1 << 18
_FAR = 255


def share(world: Communicator, count: int) -> range:
    """This rank's part of `count` things."""
    return range(count * world.rank // world.size, count * (world.rank + 1) // world.size)


def _maximum(world: Communicator, values: np.ndarray) -> np.ndarray:
    tensor = torch.from_numpy(values).to(world.device)
    world.all_reduce(tensor, "max", kind="control").wait()
    return tensor.cpu().numpy()


def read_roles(source: GraphSource, split: int, world: Communicator) -> np.ndarray:
    """uint8 [vertices]: each one's part in the split."""
    roles, own = np.zeros(source.facts.num_vertices, np.uint8), share(world, source.facts.num_vertices)
    with together(world):
        for start in own[::_VERTICES_AT_ONCE]:
            stop = min(own.stop, start + _VERTICES_AT_ONCE)
            roles[start:stop] = source.read_vertices(start, stop).splits[:, split] if source.facts.num_splits else TRAIN
    return _maximum(world, roles)


def find_distances(
    source: GraphSource, reached: np.ndarray, farthest: int, world: Communicator
) -> tuple[np.ndarray, float]:
    """The hops along the edges from each vertex to one in the mask `reached`, as uint8, up to `farthest`.

    Also the least reach for which training takes the whole graph; infinity if there is none.
    """
    hops = np.where(reached, np.uint8(0), np.uint8(_FAR))
    for reach in range(farthest + 1):
        if _nearly_all(reached):
            return hops, reach
        frontier = hops == reach
        if reach == farthest or not frontier.any():
            break
        with together(world):
            _add_neighbours(reached, frontier, source, share(world, len(hops)))
        reached = _maximum(world, reached.view(np.uint8)).view(bool)
        hops[reached & (hops == _FAR)] = reach + 1
    return hops, np.inf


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
