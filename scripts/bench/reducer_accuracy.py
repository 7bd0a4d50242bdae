"""Cora's test accuracy on a 2×2 grid with each reducer, and the gradient bytes of a step from all four ranks.

The recipe is Kipf and Welling's.
"""

import argparse
from statistics import fmean, stdev

from dgcn.reducers.presets import PRESETS
from dgcn.units import readable_bytes
from scripts.bench.batch import run_batch
from scripts.bench.common import print_table
from scripts.bench.quantised_accuracy import RECIPE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder that holds Cora/raw")
    parser.add_argument("--reducers", nargs="+", metavar="SPEC", default=[preset.name for preset in PRESETS])
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    flags = ["--graph", "Cora", "--root", options.root, *RECIPE, "--epochs", options.epochs, "--eval-every", 5]
    lines = [[*flags, "--reducer", spec, "--seed", seed] for spec in options.reducers for seed in range(options.seeds)]
    runs = iter(run_batch(4, lines))

    def row(spec: str) -> list[str]:
        own = [next(runs) for _ in range(options.seeds)]
        points = [100 * run.summary["test_accuracy"] for run in own]
        sent = fmean(line["bytes"]["gradients"] for run in own for line in run.epochs)
        return [f"`{spec}`", readable_bytes(round(sent)), f"{fmean(points):.1f} ± {stdev(points):.1f}"]

    print_table(["Reducer", "Bytes per step", "Accuracy"], map(row, options.reducers))


if __name__ == "__main__":
    main()
