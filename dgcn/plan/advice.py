"""Which grids to show, and what to conclude from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dgcn._util.arguments import MOST_PLANNED_RANKS
from dgcn._util.units import readable_memory
from dgcn.cost.choice import best_grid, choose
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.statistics import GraphStatistics
from dgcn.layout import GridShape

_USUAL_RANKS = (1, 4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class Advice:
    predictions: list[Prediction]
    recommended: GridShape | None = None
    verdict: str = ""


def advise(statistics: GraphStatistics, grids: Sequence[GridShape], ranks: Sequence[int], memory: float) -> Advice:
    if not grids and len(ranks) == 1:
        grids = GridShape.all_for(ranks[0])
    if grids:
        predictions = [predict(statistics, shape) for shape in grids]
        if len(grids) == 1 or len({shape.size for shape in grids}) > 1:
            return Advice(predictions)
        best, reason = choose(predictions, memory)
        return Advice(predictions, best.shape, f"The best is {best.shape}: {reason}.")
    if not ranks and memory < math.inf:
        return _fewest_ranks(statistics, memory)
    ranks = ranks or [count for count in _USUAL_RANKS if count <= max(1, statistics.sizes.vertices)]
    predictions = [best_grid(statistics, count, memory)[0] for count in ranks]
    return Advice(predictions, verdict="Each row is what --grid auto takes.")


def _fewest_ranks(statistics: GraphStatistics, memory: float) -> Advice:
    tried = [best_grid(statistics, 1, memory)[0]]
    while (last := tried[-1]).working_memory_bytes > memory:
        levelled_off = len(tried) > 3 and last.working_memory_bytes > 0.99 * tried[-2].working_memory_bytes
        if levelled_off or last.shape.size >= MOST_PLANNED_RANKS:
            least = readable_memory(last.working_memory_bytes)
            return Advice(tried[-4:], verdict=f"Nothing fits in {readable_memory(memory)}: a rank still needs {least}.")
        tried.append(best_grid(statistics, 2 * last.shape.size, memory)[0])
    ranks = "one rank" if last.shape.size == 1 else f"{last.shape.size:,} ranks as {last.shape}"
    verdict = f"With {readable_memory(memory)} a rank, the least power of two that fits is {ranks}."
    return Advice(tried[-4:], last.shape, verdict)
