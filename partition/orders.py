"""Vertex orders that need only the degrees. An order lists, for each position, the vertex that stands there."""

from __future__ import annotations

import numpy as np

from dgcn.errors import UsageError
from dgcn.partition.hashing import GOLDEN, random_words


def plain_order(name: str, degrees: np.ndarray, seed: int = 0) -> np.ndarray:
    if name == "natural":
        return np.arange(len(degrees))
    if name not in ("random", "balanced"):
        raise UsageError(f"the order must be balanced, natural or random, not {name!r}")
    shuffled = np.argsort(random_words(0, len(degrees), seed, "order"))
    if name == "random":
        return shuffled
    # Dealing the vertices out by degree, at multiples of the golden ratio, gives every range of positions the same
    # mix of degrees, so one order balances every grid.
    by_degree = shuffled[np.argsort(-degrees[shuffled], kind="stable")]
    return by_degree[np.argsort(np.arange(len(degrees), dtype=np.uint64) * GOLDEN)]


def positions_of(order: np.ndarray) -> np.ndarray:
    positions = np.empty(len(order), np.int32)
    positions[order] = np.arange(len(order), dtype=np.int32)
    return positions


def even_bounds(vertices: int, slices: int) -> list[int]:
    if slices < 1:
        raise UsageError(f"a graph is cut into at least one slice, not {slices}")
    return [vertices * index // slices for index in range(slices + 1)]
