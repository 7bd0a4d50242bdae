"""Which runs belong together: a variant is a choice of settings, and a group is a variant on one grid."""

from __future__ import annotations

import colorsys
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from dgcn.report.runs import Run
from dgcn.units import printable

_NOT_A_VARIANT = {
    *("seed", "nproc", "grid", "graph", "root", "edges", "features", "labels", "splits"),
    *("out", "overwrite", "resume", "quiet", "checkpoint_every", "tensorboard", "timing", "timeout", "runs"),
}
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
    """Runs that differ in their seed at most."""

    variant: Variant
    ranks: int | None
    grid: str
    metric: str | None
    runs: list[Run] = field(default_factory=list)

    def values(self, read: Callable[[Run], float | None]) -> list[float]:
        return [value for run in self.runs if (value := read(run)) is not None]

    def mean(self, read: Callable[[Run], float | None]) -> float | None:
        values = self.values(read)
        return fmean(values) if values else None

    def deviation(self, read: Callable[[Run], float | None]) -> float | None:
        values = self.values(read)
        return stdev(values) if len(values) > 1 else None


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        names = dict.fromkeys(name for run in runs for name in run.config if name not in _NOT_A_VARIANT)
        self.varying = [
            name for name in names if len({_shown(run.config[name]) for run in runs if name in run.config}) > 1
        ]
        """The settings in which the runs differ. One that an older release did not have is no difference."""
        self.shared = {
            printable(name): _shown(value)
            for run in runs
            for name, value in run.config.items()
            if name in names and name not in self.varying and value is not None
        }
        self.graphs = _name_graphs(runs)
        variants: dict[str, Variant] = {}
        groups: dict[tuple[Any, ...], Group] = {}
        for run in runs:
            label = self.label(run)
            key = (variants.setdefault(label, Variant(label, _colour(len(variants)))), run.ranks, run.grid, run.metric)
            groups.setdefault(key, Group(*key)).runs.append(run)
        self.variants = list(variants.values())
        self.groups = sorted(groups.values(), key=lambda group: (group.ranks or 0, self.variants.index(group.variant)))
        self.metrics = list(dict.fromkeys(run.metric for run in runs if run.metric))

    def setting(self, run: Run, name: str) -> str:
        return _shown(run.config[name]) if name in run.config else ""

    def label(self, run: Run) -> str:
        settings = [f"{printable(name)}={self.setting(run, name)}" for name in self.varying if name in run.config]
        graph = [self.graphs[run.graph]] if len(self.graphs) > 1 or not settings else []
        return ", ".join([*graph, *settings])


def _name_graphs(runs: Sequence[Run]) -> dict[str, str]:
    """Different graphs get different names, even if both came from an edges.csv."""
    names: dict[str, str] = {}
    for run in runs:
        if run.graph not in names:
            name = printable(run.graph_name) or "graph"
            names[run.graph] = f"{name} ({len(names) + 1})" if name in names.values() else name
    return names


def _shown(value: Any) -> str:
    return printable(value) if isinstance(value, str) else "default" if value is None else json.dumps(value)
