"""Expected counts for a graph known only by its sizes: edges join random vertices, whose degrees are log-normal."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from dgcn.cost.statistics import ReachCounts
from dgcn.cost.workload import USUAL_SKEW, Sizes, Workload
from dgcn.layout import WHOLE_GRAPH_SHARE, GridShape, Layout

_QUANTILES = 512


class RandomGraph:
    """`skew` is the standard deviation of the logarithm of the degree. No order is assumed to find locality."""

    def __init__(self, sizes: Sizes, workload: Workload, skew: float = USUAL_SKEW) -> None:
        self.sizes, self.workload = sizes, workload
        self.basis = f"the sizes alone, for a random graph with log-normal degrees of skew {skew:g}"
        spread = np.exp(skew * np.array([NormalDist().inv_cdf((k + 0.5) / _QUANTILES) for k in range(_QUANTILES)]))
        self._ends = spread / spread.sum()
        self._degrees = self._ends * _QUANTILES * sizes.entries / max(1, sizes.vertices)
        self._chances = [np.full(_QUANTILES, sizes.train_share)]

    def layout(self, shape: GridShape) -> Layout:
        bounds = tuple(self.sizes.vertices * rank // shape.size for rank in range(shape.size + 1))
        return Layout(shape, bounds, self.sizes.entries)

    def pruned(self, reach: int | None) -> int | None:
        return None if self._chance(reach).mean() >= WHOLE_GRAPH_SHARE else reach

    def counts(self, shape: GridShape, reach: int | None) -> ReachCounts:
        chance = self._chance(reach)
        share = chance @ self._ends

        def by_rank(per_vertex: np.ndarray) -> np.ndarray:
            return np.full(shape.size, per_vertex.mean() * self.sizes.vertices / shape.size)

        entries = by_rank(chance * self._degrees)
        operands = by_rank((1 - shape.rows) * np.expm1(-self._degrees * share / shape.rows))
        sums = by_rank((1 - shape.columns) * np.expm1(-self._degrees / shape.columns) * chance)
        return ReachCounts(by_rank(chance), entries, entries * (1 - 1 / shape.columns), operands, operands, sums, sums)

    def _chance(self, reach: int | None) -> np.ndarray:
        """That a vertex of each degree lies within the reach."""
        if reach is None:
            return np.ones(_QUANTILES)
        while len(self._chances) <= reach:
            unseen = np.exp(-self._degrees * (self._chances[-1] @ self._ends))
            self._chances.append(1 - (1 - self.sizes.train_share) * unseen)
        return self._chances[reach]
