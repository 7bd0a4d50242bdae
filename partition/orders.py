"""Vertex orders. An order lists, for each position, the vertex that stands there."""

from __future__ import annotations

import numpy as np

from dgcn.errors import UsageError
from dgcn.partition.entries import Matrix, offsets_of
from dgcn.partition.hashing import GOLDEN, random_words

_METIS_BYTES_PER_ENTRY = 100
_COST_STEPS = 8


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


def metis_order(matrix: Matrix, symmetric: bool, parts: int, seed: int) -> tuple[np.ndarray, list[int]]:
    """Also returns where the parts begin. METIS holds the whole graph in memory, whatever the cap."""
    try:
        import pymetis
    except ImportError:
        raise UsageError("--order metis needs pymetis (pip install pymetis); --order community needs nothing") from None
    import psutil
    import scipy.sparse

    entries = len(matrix.columns) * (1 if symmetric else 2)
    if entries * _METIS_BYTES_PER_ENTRY > psutil.virtual_memory().total:
        raise UsageError(f"{entries:,} entries are too many for METIS in this machine's memory; use --order community")
    if parts == 1 or parts >= matrix.size or not entries:
        return np.arange(matrix.size), even_bounds(matrix.size, parts)
    shape = matrix.size, matrix.size
    pattern = scipy.sparse.csr_matrix((np.ones(len(matrix.columns), bool), matrix.columns[:], matrix.offsets), shape)
    pattern = pattern if symmetric else pattern + pattern.T
    # A vertex costs a rank its dense rows and its entries, so the two count alike.
    costs = _COST_STEPS + np.diff(pattern.indptr).astype(np.int64) * _COST_STEPS * matrix.size // pattern.nnz
    adjacency = pymetis.CSRAdjacency(pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64))
    owners = pymetis.part_graph(parts, adjacency, vweights=costs, options=pymetis.Options(seed=seed % 2**31))[1]
    owners = np.asarray(owners)
    return np.argsort(owners, kind="stable"), offsets_of(np.bincount(owners, minlength=parts)).tolist()


def positions_of(order: np.ndarray) -> np.ndarray:
    positions = np.empty(len(order), np.int32)
    positions[order] = np.arange(len(order), dtype=np.int32)
    return positions


def even_bounds(vertices: int, slices: int) -> list[int]:
    if slices < 1:
        raise UsageError(f"a graph is cut into at least one slice, not {slices}")
    return [vertices * index // slices for index in range(slices + 1)]
