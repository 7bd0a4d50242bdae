"""What `--task link` adds to a step: pairs, and the rows of their ends. Negatives are random, so these are means."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dgcn.cost.workload import Sizes, Workload
from dgcn.layout import KEPT_DECODER_BYTES, GridShape

_EDGE_BYTES = 22
"""For each training edge: its ids, its entry, and its share of the held-out pairs."""
_POSITIVE_BYTES, _NEGATIVE_BYTES, _TRAVELLING_BYTES = 20, 40, 24
"""For each pair of a step: its entry, score and gradient; for a negative its ids too; and more if it changes ranks."""


@dataclass(frozen=True)
class PairWork:
    sizes: Sizes
    workload: Workload
    shape: GridShape

    @property
    def edges(self) -> int:
        """That train, on all ranks."""
        once = self.sizes.symmetric and (self.workload.loss == "bce" or self.sizes.bipartite)
        return self.sizes.entries // (1 + once) if self.workload.trace.pair_width else 0

    @property
    def steps(self) -> int:
        """Of an epoch."""
        return max(1, math.ceil(self.edges / (self.workload.batch_size or max(1, self.edges))))

    @property
    def rows_sent(self) -> int:
        """By all ranks in a step: every vertex goes along its grid row and column, and its gradient comes back."""
        return 2 * self.sizes.vertices * (self.shape.rows + self.shape.columns - 2)

    @property
    def pair_bytes(self) -> float:
        """Sent by all ranks in a step. A negative that keeps its source stays in its column, and its score returns."""
        ranks = self.shape.size
        each = 8 * (1 - 1 / ranks) if self.workload.loss == "bce" else 16 * (1 - 1 / self.shape.rows)
        lengths = 8 * ranks * (ranks - 1) * (1 + (self.steps > 1))
        return (each * self._positives * self.workload.negatives * ranks + lengths) * bool(self.edges)

    @property
    def flops(self) -> tuple[float, float]:
        """Of a rank in a step: the sparse ones, and the dense."""
        trace = self.workload.trace
        each = 6.0 * trace.pair_width * self._positives * (1 + self.workload.negatives)
        return each, each * trace.decoder_width

    @property
    def memory(self) -> float:
        """Of a rank."""
        trace, shape, size = self.workload.trace, self.shape, self.sizes.vertices
        negatives = self._positives * self.workload.negatives
        pairs = _POSITIVE_BYTES * self._positives + (_NEGATIVE_BYTES + _TRAVELLING_BYTES * (shape.size > 1)) * negatives
        kept = sum(min(KEPT_DECODER_BYTES, 4 * trace.decoder_width * count) for count in (self._positives, negatives))
        ends = 12 * trace.pair_width * size * (1 / shape.rows + 1 / shape.columns)  # with two gradients
        return (_EDGE_BYTES * self.edges / shape.size + pairs + kept + ends + 4 * size) * bool(self.edges)

    @property
    def _positives(self) -> float:
        """Of a rank in a step."""
        return self.edges / self.steps / self.shape.size
