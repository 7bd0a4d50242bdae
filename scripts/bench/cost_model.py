"""Measured bytes and memory on every grid of 1, 4, 9 and 16 ranks, beside the cost model's, and the choice of `auto`.

Unknown flags go to `dgcn.train`. With --plot, the model is drawn on to 1,024 ranks.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from dgcn._util.units import readable_bytes, readable_memory
from dgcn.cost.choice import best_grid
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.sampling import SampledGraph
from dgcn.cost.statistics import GraphStatistics
from dgcn.layout import GridShape
from dgcn.partition import ensure_store
from dgcn.runs.workload import workload_of
from dgcn.train.config import parse_config
from scripts.bench.common import print_table, run_training

PLOTTED_RANKS = [2**power for power in range(11)] + [9]


@dataclass(frozen=True)
class Point:
    predicted: Prediction
    epoch_bytes: int
    setup_bytes: int
    memory: int
    chosen: bool


def summary_of(flags: list[str], record: Path | None) -> dict:
    known, line = json.loads(record.read_text()) if record and record.exists() else {}, " ".join(flags)
    if line not in known:
        known[line] = run_training(*flags).summary
        if record:
            record.write_text(json.dumps(known))
    return known[line]


def measure(statistics: GraphStatistics, flags: list[str], ranks: int, options: argparse.Namespace) -> list[Point]:
    def point(grid: str) -> Point:
        summary = summary_of([*flags, "--nproc", str(ranks), "--grid", grid, "--epochs", "2"], options.record)
        sent = (sum(summary[name].values()) for name in ("epoch_bytes", "setup_bytes"))
        prediction = predict(statistics, GridShape.parse(summary["grid"]))
        return Point(prediction, *sent, max(summary["peak_memory_bytes"]), grid == "auto")

    auto = point("auto")
    shapes = [auto.predicted.shape] if options.only_auto else GridShape.all_for(ranks)
    return [auto if shape == auto.predicted.shape else point(str(shape)) for shape in shapes]


def cells(point: Point) -> list[str]:
    def compared(measured: int, predicted: int, readable) -> str:
        return f"{readable(measured)} ({predicted / measured - 1:+.1%})" if measured else "0"

    prediction = point.predicted
    return [
        f"{prediction.shape}{' (auto)' * point.chosen}".replace("x", "×"),
        compared(point.epoch_bytes, prediction.epoch_bytes, readable_bytes),
        compared(point.setup_bytes, prediction.setup_bytes, readable_bytes),
        compared(point.memory, prediction.peak_memory_bytes, readable_memory),
    ]


def plot(statistics: GraphStatistics, points: list[Point], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    counts = sorted(PLOTTED_RANKS)
    families = {
        "P×1": ("#d55e00", [predict(statistics, GridShape(n, 1)) for n in counts]),
        "1×P": ("#009e73", [predict(statistics, GridShape(1, n)) for n in counts]),
        "auto": ("#0072b2", [best_grid(statistics, n)[0] for n in counts]),
    }
    panels = {
        "Sent per rank and epoch (MB)": lambda sent, memory, ranks: sent / ranks / 1e6 or float("nan"),
        "Peak memory per rank (MiB)": lambda sent, memory, ranks: memory / 2**20,
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (title, value) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, (colour, predictions) in families.items():
            curve = [value(p.epoch_bytes, p.peak_memory_bytes, p.shape.size) for p in predictions]
            axes.plot(counts, curve, "--", color=colour, linewidth=1.2, label=f"{name}, predicted")
            for point in points:
                shape = point.predicted.shape
                if {"auto": point.chosen, "P×1": shape.columns == 1, "1×P": shape.rows == 1}[name]:
                    height = value(point.epoch_bytes, point.memory, shape.size)
                    axes.plot(shape.size, height, "o", color=colour, markersize=5, zorder=3)
        axes.plot([], [], "o", color="0.3", markersize=5, label="measured")
        axes.set(title=title, xlabel="Ranks", xscale="log", ylim=(0, 1.04 * axes.get_ylim()[1]))
        ticks = [4**power for power in range(6)]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dgcn"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("graph", help="as for --graph")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4, 9, 16])
    parser.add_argument("--only-auto", action="store_true", help="skip the grids that auto does not choose")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep the runs here, and reuse those in it")
    parser.add_argument("--plot", type=Path, nargs="+", default=[], metavar="FILE", help="SVG or PNG")
    options, flags = parser.parse_known_args()
    flags = ["--graph", options.graph, *flags]
    config = parse_config(flags)
    store = ensure_store(config.data)
    statistics = SampledGraph(store, workload_of(config.flags(), store.facts.num_features, store.facts.num_classes))
    points = [point for ranks in options.ranks for point in measure(statistics, flags, ranks, options)]
    print_table(["Grid", "Bytes per epoch", "Set-up bytes", "Peak memory per rank"], map(cells, points))
    for path in options.plot:
        plot(statistics, points, path)


if __name__ == "__main__":
    main()
