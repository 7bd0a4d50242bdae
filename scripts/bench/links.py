"""Epoch time over slow links: by schedule at fixed rates, and the share that overlap hides at a balanced rate.

All ranks share one shaped loopback link. Communication is the exchange and reduction phases of a run without overlap,
and computation is its other phases. At the balanced rate, an epoch's bytes take as long as its computation.
"""

import argparse
import sys

from dgcn.shape import GridShape
from dgcn.units import readable_seconds
from scripts.bench import network
from scripts.bench.batch import run_batch
from scripts.bench.common import Run, print_table

RATES = {"1 Gbit/s": "1gbit", "100 Mbit/s": "100mbit"}
VARIANTS = {
    "`stationary`, no overlap": ["--no-overlap"],
    "with overlap": [],
    "with overlap and 4 bits": ["--activation-bits", 4],
}
MODELS = ("2x16", "2x256", "3x64")


def run_over(rate: str | None, graph: str, grid: str, variants: list[list[object]]) -> list[Run]:
    lines = [["--graph", graph, "--grid", grid, "--eval-every", 0, *flags] for flags in variants]
    return run_batch(GridShape.parse(grid).size, lines, network.isolated([], rate))


def by_schedule(graph: str, label: str) -> list[str]:
    variants = [["--schedule", "classic", "--epochs", 1], *([*flags, "--epochs", 7] for flags in VARIANTS.values())]
    runs = run_over(RATES[label], graph, "2x2", [[*flags, "--hidden", 16] for flags in variants])
    return [label, *(readable_seconds(run.epoch_seconds) for run in runs)]


def split_time(run: Run) -> tuple[float, float]:
    """Seconds of computation and of communication."""
    phases = {name: phase["seconds"]["mean"] for name, phase in run.summary["timing"].items()}
    communication = sum(seconds for name, seconds in phases.items() if name.endswith(("exchange", "reduction")))
    return sum(phases.values()) - communication, communication


def hidden_share(graph: str, grid: str, model: str, epochs: int) -> list[str]:
    layers, hidden = model.split("x")
    flags = ["--layers", layers, "--hidden", hidden, "--epochs", epochs, "--timing"]
    (unshaped,) = run_over(None, graph, grid, [[*flags, "--no-overlap"]])
    rate = 8 * sum(unshaped.summary["epoch_bytes"].values()) / split_time(unshaped)[0]
    serial, overlapped = run_over(f"{rate:.0f}bit", graph, grid, [[*flags, "--no-overlap"], [*flags, "--overlap"]])
    apart = max(abs(first - second) for first, second in zip(serial.losses, overlapped.losses, strict=True))
    return [
        *(text.replace("x", "×") for text in (grid, model)),
        f"{rate / 1e9:.1f} Gbit/s",
        *map(readable_seconds, (*split_time(serial), serial.epoch_seconds, overlapped.epoch_seconds)),
        f"{(serial.epoch_seconds - overlapped.epoch_seconds) / min(split_time(serial)):.0%}",
        f"{apart:.0e}" if apart else "0",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["schedules", "overlap"])
    parser.add_argument("graph", help="as for --graph")
    parser.add_argument("--rates", nargs="+", choices=RATES, default=list(RATES), help="for schedules")
    parser.add_argument("--grids", nargs="+", default=["2x1", "1x2"], help="for overlap")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="LAYERSxHIDDEN", help="for overlap")
    parser.add_argument("--epochs", type=int, default=15, help="for overlap")
    options = parser.parse_args()
    if reason := network.unavailable("1gbit"):
        sys.exit(reason)
    if options.table == "schedules":
        print_table(["Link", "`classic`", *VARIANTS], (by_schedule(options.graph, label) for label in options.rates))
    else:
        header = [
            "Grid",
            "Model",
            "Link",
            "Computation",
            "Communication",
            "No overlap",
            "Overlap",
            "Hidden",
            "Loss gap",
        ]
        cases = [(grid, model) for grid in options.grids for model in options.models]
        print_table(header, (hidden_share(options.graph, *case, options.epochs) for case in cases))


if __name__ == "__main__":
    main()
