"""What the cost model needs to know about a graph, whether that was counted, sampled or assumed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dgcn.cost.workload import Sizes, Workload
from dgcn.layout import GridShape, Layout


@dataclass(frozen=True)
class ReachCounts:
    """A reach and the forward product that computes it, as a figure for each rank.

    The backward product sends what the forward one receives.
    """

    vertices: np.ndarray
    entries: np.ndarray
    foreign_entries: np.ndarray
    """Entries in the rows of other ranks' slices, which arrive once, with the block."""
    operands_sent: np.ndarray
    operands_received: np.ndarray
    sums_sent: np.ndarray
    sums_received: np.ndarray

    @property
    def sent(self) -> np.ndarray:
        return self.operands_sent + self.sums_sent

    @property
    def received(self) -> np.ndarray:
        return self.operands_received + self.sums_received

    def moved(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the forward direction of an operation sends, and those that it receives."""
        if kind == "sparse":
            return self.sent, self.received
        return (
            (self.operands_sent, self.operands_received) if kind == "sources" else (self.sums_sent, self.sums_received)
        )


class GraphStatistics(Protocol):
    """A reach is the vertices within so many hops of a training vertex; None is all vertices."""

    sizes: Sizes
    workload: Workload
    basis: str
    """For people: what the figures rest on."""

    def layout(self, shape: GridShape) -> Layout: ...

    def pruned(self, reach: int | None) -> int | None:
        """`reach`, or None if training takes the whole graph in its place."""

    def counts(self, shape: GridShape, reach: int | None) -> ReachCounts:
        """For a reach that `pruned` has returned."""
