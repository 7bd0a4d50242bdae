"""Aggregations as diag(left)·A·diag(right) + diag(diagonal), so that all of them share one stored A."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dgcn.partition.source import EdgeRows


@dataclass(frozen=True)
class Incoming:
    """What flows into each vertex of a slice, under one reading of the edge weights."""

    edges: Tensor
    """The total weight of its edges, loops apart."""
    loops: Tensor
    """The total weight of its loops."""
    last_loop: Tensor
    """The weight of its last loop, which is the one that PyG keeps; NaN without one."""

    @classmethod
    def tally(cls, rows: EdgeRows, *, weighted: bool, weights_are_counts: bool) -> Incoming:
        lengths = np.diff(rows.offsets)
        edges = lengths.astype(np.float64)
        loop_weights = np.ones(len(rows.loop_rows))
        if weighted or weights_are_counts:
            loop_weights = rows.loop_weights
            if rows.weights is not None and len(rows.weights):
                edges[lengths > 0] = np.add.reduceat(rows.weights, rows.offsets[:-1][lengths > 0], dtype=np.float64)
        loops = np.bincount(rows.loop_rows, loop_weights, len(lengths)).astype(np.float64)
        last_loop = np.full(len(lengths), np.nan)
        last_loop[rows.loop_rows] = 1 if weights_are_counts else loop_weights
        return cls(torch.from_numpy(edges), torch.from_numpy(loops), torch.from_numpy(last_loop))


@dataclass(frozen=True)
class Scales:
    """The three vectors over a slice. None is all ones."""

    left: Tensor | None
    right: Tensor | None
    diagonal: Tensor


class Operator(Protocol):
    """A hashable recipe for the three vectors."""

    @property
    def weighted(self) -> bool:
        """Whether A carries the graph's edge weights."""

    def scales(self, incoming: Incoming) -> Scales: ...


@dataclass(frozen=True)
class Symmetric:
    """D^-1/2 (A + I) D^-1/2 with in-degrees. A vertex that has a loop keeps it; None adds no loops."""

    added_loop: float | None = 1.0
    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        loops = incoming.loops if self.added_loop is None else incoming.last_loop.nan_to_num(self.added_loop)
        root = _zero_where_infinite((incoming.edges + loops).pow(-0.5))
        return Scales(root, root, root * loops * root)


@dataclass(frozen=True)
class Mean:
    """The mean over incoming edges; 0 where there are none."""

    weighted: bool = False

    def scales(self, incoming: Incoming) -> Scales:
        share = _zero_where_infinite((incoming.edges + incoming.loops).reciprocal())
        return Scales(share, None, share * incoming.loops)


@dataclass(frozen=True)
class Sum:
    """The sum over incoming edges."""

    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        return Scales(None, None, incoming.loops)


def _zero_where_infinite(values: Tensor) -> Tensor:
    return values.masked_fill(values.isinf(), 0)
