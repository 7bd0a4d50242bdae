"""What the cost model needs to know about a graph, whether that was counted, sampled or assumed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dgcn.cost.workload import Workload
from dgcn.errors import UsageError
from dgcn.layout import GridShape, Layout


@dataclass(frozen=True)
class Sizes:
    vertices: int
    entries: int
    """Of the adjacency: an undirected edge is two."""
    features: int
    classes: int
    train_share: float = 1.0
    validation_share: float = 0.0
    symmetric: bool = True
    weighted: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.train_share <= 1 or not 0 <= self.validation_share <= 1:
            raise UsageError(
                f"shares of the vertices lie in [0, 1], not {self.train_share} and {self.validation_share}"
            )


@dataclass(frozen=True)
class Exchange:
    """One forward product, as a figure for each rank. The backward product sends what this one receives."""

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


class Survey(Protocol):
    """A reach is the vertices within so many hops of a training vertex; None is all vertices."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def workload(self) -> Workload: ...

    @property
    def basis(self) -> str:
        """For people: what the figures rest on."""

    def layout(self, shape: GridShape) -> Layout: ...

    def pruned(self, reach: int | None) -> int | None:
        """`reach`, or None if training takes the whole graph in its place."""

    def vertices(self, shape: GridShape, reach: int | None) -> np.ndarray:
        """How many each rank owns."""

    def exchange(self, shape: GridShape, reach: int | None) -> Exchange:
        """The product whose outputs are the reach."""
