"""Aggregations as diag(left)·A·diag(right) + diag(diagonal), so that all of them share one stored A."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from dgcn.kernels import Block, Scales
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
    def tally(cls, block: Block, rows: EdgeRows, facts: GraphFacts, weighted: bool) -> Incoming:
        """`block` is the entries of `rows` on the device. Neither it nor the host adds with atomics."""
        lengths, are_counts = block.offsets.diff().double(), facts.weights == "counts"
        edges, loop_weights = lengths, np.ones(len(rows.loop_rows))
        if weighted or are_counts:
            edges, loop_weights = row_sums(block), rows.loop_weights

        def over_loops(weights: np.ndarray | None) -> Tensor:
            return torch.from_numpy(np.bincount(rows.loop_rows, weights, block.num_rows)).to(lengths)

        loops, last_loop = over_loops(loop_weights), np.full(block.num_rows, np.nan)
        last_loop[rows.loop_rows] = 1 if are_counts else loop_weights
        count = edges + loops if are_counts else lengths + over_loops(None)
        return cls(edges, loops, torch.from_numpy(last_loop).to(lengths), count)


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


@dataclass(frozen=True)
class WithoutLoops:
    """The sum over incoming edges that are no loops."""

    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        return Scales()


@dataclass(frozen=True)
class Laplacian:
    """factor·L − I, for L = I − D^-1/2 A D^-1/2 ("sym") or I − D^-1 A ("rw", scaled by source), without A's loops."""

    weighted: bool
    normalization: Literal["sym", "rw"]
    factor: float

    def scales(self, incoming: Incoming) -> Scales:
        right = _zero_where_infinite(incoming.edges.pow(-0.5 if self.normalization == "sym" else -1))
        left = right if self.normalization == "sym" else torch.ones_like(right)
        return Scales(-self.factor * left, right, torch.full_like(right, self.factor - 1))


@dataclass(frozen=True)
class Extreme:
    """The largest or smallest element over incoming edges, which is no product; 0 where there are none."""

    aggregation: Literal["max", "min"]


@dataclass(frozen=True)
class BySource:
    """An operator whose vectors come from what flows out of each vertex. With `reverses`, it is on A's transpose."""

    operator: Operator
    reverses: bool

    @property
    def weighted(self) -> bool:
        return self.operator.weighted

    def scales(self, incoming: Incoming) -> Scales:
        return self.operator.scales(incoming)


def row_sums(block: Block) -> Tensor:
    """In float64."""
    if block.values is None or not block.num_entries:
        return block.offsets.diff().double()
    return torch.segment_reduce(block.values.double(), "sum", offsets=block.offsets)


def _zero_where_infinite(values: Tensor) -> Tensor:
    return values.masked_fill(values.isinf(), 0)
