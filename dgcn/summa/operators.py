"""Aggregations as diag(left)·A·diag(right) + diag(diagonal), so that all of them share one stored A."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from dgcn.kernels import Scales
from dgcn.partition.source import EdgeRows, GraphFacts


@dataclass(frozen=True)
class Incoming:
    """What flows into each vertex of a slice, under one reading of the edge weights."""

    edges: Tensor
    """The total weight of its edges, loops apart."""
    loops: Tensor
    """The total weight of its loops."""
    last_loop: Tensor
    """The weight of its last loop, which is the one that PyG keeps; NaN without one."""
    count: Tensor
    """The number of its edges and loops."""

    @classmethod
    def tally(cls, rows: EdgeRows, facts: GraphFacts, weighted: bool, device: torch.device) -> Incoming:
        lengths, are_counts = np.diff(rows.offsets), facts.weights == "counts"
        edges, loop_weights = lengths.astype(np.float64), np.ones(len(rows.loop_rows))
        if weighted or are_counts:
            loop_weights = rows.loop_weights
            if rows.weights is not None and len(rows.weights):
                edges[lengths > 0] = np.add.reduceat(rows.weights, rows.offsets[:-1][lengths > 0], dtype=np.float64)
        loops = np.bincount(rows.loop_rows, loop_weights, len(lengths)).astype(np.float64)
        last_loop = np.full(len(lengths), np.nan)
        last_loop[rows.loop_rows] = 1 if are_counts else loop_weights
        count = edges + loops if are_counts else lengths + np.bincount(rows.loop_rows, minlength=len(lengths))
        return cls(*(torch.from_numpy(part).to(device, torch.float64) for part in (edges, loops, last_loop, count)))


class Operator(Protocol):
    """A hashable recipe for the three vectors."""

    @property
    def weighted(self) -> bool:
        """Whether A carries the graph's edge weights."""

    def scales(self, incoming: Incoming) -> Scales: ...


@dataclass(frozen=True)
class Normalised:
    """D^-1/2 (A + added_loop·I) D^-1/2 with in-degrees."""

    weighted: bool = True
    added_loop: float = 1.0
    own_loops: Literal["preferred", "added", "dropped"] = "preferred"
    """What becomes of a vertex's own loops: the last one stands in place of the new one, they add to it, or they go."""

    def scales(self, incoming: Incoming) -> Scales:
        loops = incoming.last_loop.nan_to_num(self.added_loop)
        if self.own_loops != "preferred":
            loops = incoming.loops * (self.own_loops == "added") + self.added_loop
        root = _zero_where_infinite((incoming.edges + loops).pow(-0.5))
        return Scales(root, root, root * loops * root)


@dataclass(frozen=True)
class MeanAggregation:
    """The sum over incoming edges, divided by their number and not by their total weight; 0 where there are none."""

    weighted: bool = False

    def scales(self, incoming: Incoming) -> Scales:
        share = _zero_where_infinite(incoming.count.reciprocal())
        return Scales(share, None, share * incoming.loops)


@dataclass(frozen=True)
class SumAggregation:
    """The sum over incoming edges."""

    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        return Scales(None, None, incoming.loops)


def _zero_where_infinite(values: Tensor) -> Tensor:
    return values.masked_fill(values.isinf(), 0)
