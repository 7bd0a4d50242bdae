"""`--timing`: time and bytes by phase, over epochs and ranks."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import Any

from dgcn.comm import gather_json
from dgcn.comm.timing import Spent
from dgcn.grid import Grid


class PhaseTotals:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._spent: dict[str, Spent] = defaultdict(Spent)
        self._epochs = 0

    def add_epoch(self) -> None:
        self._epochs += 1
        for name, spent in self._grid.timer.collect().items():
            self._spent[name].seconds += spent.seconds
            self._spent[name].bytes += spent.bytes

    def across_ranks(self) -> dict[str, Any]:
        """Per phase, each rank's mean over epochs as its minimum, mean and maximum over ranks. Collective."""
        own = {name: [spent.seconds / self._epochs, spent.bytes / self._epochs] for name, spent in self._spent.items()}
        ranks = gather_json(self._grid.world, own)
        names = dict.fromkeys(name for phases in ranks for name in phases)
        return {
            name: {
                quantity: _spread([phases.get(name, (0, 0))[index] for phases in ranks])
                for index, quantity in enumerate(("seconds", "bytes"))
            }
            for name in sorted(
                names, key=lambda name: (not name.startswith("forward"), not name.startswith("backward"))
            )
        }


def _spread(values: list[float]) -> dict[str, float]:
    return {"min": min(values), "mean": fmean(values), "max": max(values)}
