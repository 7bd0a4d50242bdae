"""The line and point charts, as SVG. Users' text stays out of them: the page's own legend names the colours."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from dgcn._util.units import readable_bytes, readable_seconds
from dgcn.report.comparison import Comparison, Group
from dgcn.report.runs import Run
from dgcn.report.table import bytes_reader, metric_title

_MOST_POINTS = 600
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "osD^vPX*"


def curves(comparison: Comparison, name: str, title: str) -> bytes | None:
    """The mean over each group's runs, inside the band that they span."""
    axes = _new_axes("epoch", title)
    dashes = _by_ranks(comparison, _DASHES)
    for group in comparison.groups:
        seeds = [run.curve(name) for run in group.runs]
        style = {"color": group.variant.colour, "linestyle": dashes[group.ranks]}
        # A mean over whichever seeds are left would jump when one of them stops early.
        shared = set.intersection(*map(set, seeds))
        _draw(axes, {epoch: [seed[epoch] for seed in seeds] for epoch in shared}, linewidth=1.4, **style)
        for seed in seeds:
            if seed.keys() != shared:
                _draw(axes, {epoch: [value] for epoch, value in seed.items()}, linewidth=0.5, **style)
    if not axes.lines:
        return None
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1 and name == "loss":
        axes.set_yscale("log")
    _rank_legend(axes, {ranks: Line2D([], [], color="#555", linestyle=dash) for ranks, dash in dashes.items()})
    return _svg(axes)


def _draw(axes: Axes, by_epoch: dict[int, list[float]], **style: Any) -> None:
    if not by_epoch:
        return
    points = np.array([[epoch, fmean(seen), min(seen), max(seen)] for epoch, seen in sorted(by_epoch.items())])
    # A long run is averaged in stretches, and the band keeps its spikes.
    stretches = np.array_split(points, min(len(points), _MOST_POINTS))
    epochs, means, lows, highs = np.array([[*s[:, :2].mean(0), s[:, 2].min(), s[:, 3].max()] for s in stretches]).T
    axes.plot(epochs, means, marker="o" if len(points) == 1 else "", **style)
    if (lows < highs).any():
        axes.fill_between(epochs, lows, highs, color=style["color"], alpha=0.1, linewidth=0)


def time_against_ranks(comparison: Comparison) -> bytes | None:
    axes = _new_axes("ranks", "time per epoch")
    timed = [(group, mean) for group in comparison.groups if group.ranks and (mean := group.mean(_seconds))]
    if not timed:
        return None
    for variant in comparison.variants:
        own = [(group.ranks or 0, mean) for group, mean in timed if group.variant == variant]
        fastest = {ranks: min(mean for other, mean in own if other == ranks) for ranks, _ in own}
        axes.plot(list(fastest), list(fastest.values()), color=variant.colour, linewidth=1.4)
    for group, mean in timed:
        axes.errorbar(group.ranks or 0, mean, group.deviation(_seconds), color=group.variant.colour, marker="o")
    axes.yaxis.set_major_formatter(_formatter(readable_seconds))
    return _over_ranks(axes, [group for group, _ in timed])


def speed_up(comparison: Comparison) -> bytes | None:
    scaled = [(group, scaling[0]) for group in comparison.groups if (scaling := comparison.scaling(group))]
    if not scaled:
        return None
    axes = _new_axes("ranks", "speed-up")
    for variant in comparison.variants:
        best = dict(sorted((group.ranks or 0, factor) for group, factor in scaled if group.variant == variant))
        axes.plot(list(best), list(best.values()), color=variant.colour, linewidth=1.4, marker="o")
    return _over_ranks(axes, [group for group, _ in scaled])


def _over_ranks(axes: Axes, groups: Iterable[Group]) -> bytes:
    counts = sorted({group.ranks or 0 for group in groups})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    axes.set_xticks([], minor=True)
    axes.set_ylim(0, 1.08 * axes.dataLim.y1)
    return _svg(axes)


def score_against_bytes(comparison: Comparison, metric: str, kinds: Sequence[str], title: str) -> bytes | None:
    def score(run: Run) -> float | None:
        return run.number(f"test_{metric}")

    axes = _new_axes(title, f"test {metric_title(metric)}")
    markers = _by_ranks(comparison, _MARKERS)
    drawn: list[Group] = []
    for group in comparison.groups:
        sent, mean = group.mean(bytes_reader(*kinds)), group.mean(score)
        if sent and sent > 0 and mean is not None:
            style = {"color": group.variant.colour, "marker": markers[group.ranks], "elinewidth": 1, "capsize": 2}
            axes.errorbar(sent, mean, group.deviation(score), **style)  # type: ignore[arg-type]
            drawn.append(group)
    if not drawn:
        return None
    if axes.dataLim.x1 > 10 * axes.dataLim.x0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if axes.dataLim.x1 < 1000 * axes.dataLim.x0 else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.08 * axes.dataLim.x1)
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(_formatter(readable_bytes))
    _rank_legend(axes, {g.ranks: Line2D([], [], color="#555", linestyle="", marker=markers[g.ranks]) for g in drawn})
    return _svg(axes)


def _seconds(run: Run) -> float | None:
    return run.epoch_seconds


def _by_ranks(comparison: Comparison, styles: Iterable[str]) -> dict[int | None, str]:
    return dict(zip(dict.fromkeys(group.ranks for group in comparison.groups), itertools.cycle(styles)))


def _rank_legend(axes: Axes, samples: dict[int | None, Line2D]) -> None:
    if len(samples) > 1:
        labels = ["1 rank" if ranks == 1 else f"{ranks or '?'} ranks" for ranks in samples]
        axes.legend(samples.values(), labels, frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.98))


def _formatter(show: Callable[[float], str]) -> FuncFormatter:
    return FuncFormatter(lambda value, position: show(value))


def _new_axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(6, 3.6), layout="constrained").add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> bytes:
    content, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    # The salt and the empty metadata make equal runs give equal pages.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dgcn"}):
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return content.getvalue()
