"""Which runs belong together: a variant is a choice of settings, and a group is a variant on one grid."""

from __future__ import annotations

import colorsys
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from dgcn._util.flags import Tag
from dgcn._util.units import printable
from dgcn.config.settings import training_flags
from dgcn.report.names import distinct, shown_setting
from dgcn.report.runs import REPEATED_OVER, Run

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and then some of Paul Tol's.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#332288", "#999933", "#882255")


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(index * 0.381966 % 1, 0.42, 0.55))


@dataclass(frozen=True)
class Variant:
    label: str
    colour: str


@dataclass(frozen=True)
class Group:
    """Finished runs that differ in their seed and split alone, one for each pair; or a single unfinished run."""

    variant: Variant
    ranks: int | None
    place: str
    """The grid, and the device and kernel where runs differ in them."""
    runs: list[Run]

    @property
    def seconds(self) -> float | None:
        """The mean time of an epoch, if the runs have finished."""
        return self.mean(lambda run: run.epoch_seconds) if self.runs[0].summary else None

    @property
    def phases(self) -> Counter[str]:
        """The mean seconds of those runs that were timed."""
        timed = [run.phases for run in self.runs if run.phases]
        return sum((Counter({name: spent / len(timed) for name, spent in each.items()}) for each in timed), Counter())

    def count(self, setting: str) -> int:
        """Of its different values."""
        return len({json.dumps(run.config.get(setting)) for run in self.runs})

    def values(self, read: Callable[[Run], float | None]) -> list[float]:
        """Empty unless every run has a value: the mean of those that came through would flatter the group."""
        values = [value for run in self.runs if (value := read(run)) is not None]
        return values if len(values) == len(self.runs) else []

    def mean(self, read: Callable[[Run], float | None]) -> float | None:
        values = self.values(read)
        return fmean(values) if values else None

    def deviation(self, read: Callable[[Run], float | None]) -> float | None:
        values = self.values(read)
        return stdev(values) if len(values) > 1 else None


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        self._shown = {
            name: distinct(
                (_exact(run, name), shown_setting(name, run.config[name])) for run in runs if name in run.config
            )
            for name in dict.fromkeys(name for run in runs for name in run.config)
        }
        incidental = training_flags(Tag.NO_VARIANT | Tag.ONE_OFF | Tag.PATH)
        settings = {name: list(shown.values()) for name, shown in self._shown.items() if name not in incidental}
        self.varying = [name for name, values in settings.items() if len(values) > 1]
        """The settings in which the runs differ, among those runs that record them."""
        self.distinguishing = [name for name in self.varying if name not in REPEATED_OVER]
        """Those among them that make another variant."""
        self.shared = {
            printable(name): values[0]
            for name, values in settings.items()
            if len(values) == 1 and all(run.config.get(name) is not None for run in runs)
        }
        self.graphs = distinct((run.graph, run.graph_name) for run in runs)
        kinds = {
            run: (run.graph, run.recipe, *(self.setting(run, name) for name in self.distinguishing)) for run in runs
        }
        labels = distinct((kind, self._label(run)) for run, kind in kinds.items())
        variants = {kind: Variant(label, _colour(index)) for index, (kind, label) in enumerate(labels.items())}
        self.variants = list(variants.values())
        self.variant_of = {run: variants[kind] for run, kind in kinds.items()}
        self.groups = sorted(self._group(), key=lambda group: (group.ranks or 0, self.variants.index(group.variant)))
        self.metrics = list(dict.fromkeys(run.metric for run in runs if run.metric))

    @property
    def averages(self) -> bool:
        return any(len(group.runs) > 1 for group in self.groups)

    @property
    def repeats(self) -> int:
        """How many runs are in no group, since another run has their settings, seed and split."""
        return len(self.runs) - sum(len(group.runs) for group in self.groups)

    @property
    def averaged_over(self) -> str:
        """Seeds, splits or both, in words."""
        differing = (name for name in REPEATED_OVER if any(group.count(name) > 1 for group in self.groups))
        return " and ".join(f"{name}s" for name in differing)

    def scaling(self, group: Group) -> tuple[float, float] | None:
        """The speed-up and the efficiency, against the same variant and hardware on the fewest ranks."""
        base = self._baselines.get((group.variant, group.runs[0].hardware))
        if not (base and group.ranks and (seconds := group.seconds)):
            return None
        return base[1] / seconds, base[1] / seconds * base[0] / group.ranks

    @cached_property
    def _baselines(self) -> dict[tuple[Variant, str], tuple[int, float]]:
        """The ranks and the time, for each variant and hardware that has run on several rank counts."""
        timed: dict[tuple[Variant, str], list[tuple[int, float]]] = {}
        for group in self.groups:
            if group.ranks and (seconds := group.seconds):
                timed.setdefault((group.variant, group.runs[0].hardware), []).append((group.ranks, seconds))
        return {key: min(times) for key, times in timed.items() if min(times)[0] < max(times)[0]}

    def setting(self, run: Run, name: str) -> str:
        return self._shown[name][_exact(run, name)] if name in run.config else ""

    def _label(self, run: Run) -> str:
        names = (name for name in self.distinguishing if name in run.config)
        settings = [f"{printable(name)}={self.setting(run, name)}" for name in names]
        graph = [self.graphs[run.graph]] if len(self.graphs) > 1 or not settings else []
        return ", ".join([*graph, *settings])

    def _group(self) -> list[Group]:
        mixed = len({run.hardware for run in self.runs if run.summary}) > 1
        seeds: dict[tuple[Any, ...], dict[str, Run]] = {}
        for run in self.runs:
            place = f"{printable(run.grid)} {run.hardware if mixed else ''}".strip() if run.summary else "unfinished"
            alone = None if run.summary and "seed" in run.config else run
            by_seed = seeds.setdefault((self.variant_of[run], run.ranks, place, run.metric, alone), {})
            seed = " ".join(self.setting(run, name) for name in REPEATED_OVER)
            if seed not in by_seed or (run.phases and not by_seed[seed].phases):
                by_seed[seed] = run
        return [
            Group(variant, ranks, place, list(runs.values())) for (variant, ranks, place, *_), runs in seeds.items()
        ]


def _exact(run: Run, name: str) -> str:
    return json.dumps(run.config[name], sort_keys=True)
