"""Cora's test accuracy on a 2×2 grid with each reducer, and the gradient bytes of a step from all four ranks.

Start it on four ranks, with --nproc 4 or a launcher. The recipe is Kipf and Welling's. After a space, a SPEC may go on
with more of the trainer's flags.
"""

import argparse
import sys
import tempfile
from statistics import fmean, stdev

from dgcn.arguments import options_from
from dgcn.launch import LaunchOptions, add_launch_arguments, run_command
from dgcn.train.config import parse_config
from dgcn.units import readable_bytes
from scripts.bench.common import print_table
from scripts.bench.quantised_accuracy import RECIPE


def measure(world, spec: str, options: argparse.Namespace) -> list[str]:
    from dgcn.comm import gather_json
    from dgcn.train.job import train

    flags = ["--graph", "Cora", "--root", options.root, *RECIPE, "--epochs", options.epochs, "--eval-every", 5]
    flags += ["--quiet", "--checkpoint-every", 0, "--reducer", *spec.split()]
    summaries = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            out = gather_json(world, folder)[0]
            summaries.append(train(world, parse_config([*map(str, flags), "--seed", str(seed), "--out", out])).summary)
    points = [100 * summary["test_accuracy"] for summary in summaries]
    sent = sum(gather_json(world, fmean(summary["reducer"]["bytes_sent"] for summary in summaries))) / options.epochs
    return [f"`{spec}`", readable_bytes(round(sent)), f"{fmean(points):.1f} ± {stdev(points):.1f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder that holds Cora/raw")
    parser.add_argument("--reducers", nargs="+", metavar="SPEC", help="(every preset)")
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    parser.add_argument("--epochs", type=int, default=200)
    add_launch_arguments(parser)
    options = parser.parse_args()

    def body(world) -> int:
        from dgcn.reducers.presets import PRESETS

        rows = (measure(world, spec, options) for spec in options.reducers or [preset.name for preset in PRESETS])
        print_table(["Reducer", "Bytes per step", "Accuracy"], rows) if world.rank == 0 else list(rows)
        return 0

    return run_command("scripts.bench.reducer_accuracy", sys.argv[1:], options_from(LaunchOptions, options), body)


if __name__ == "__main__":
    sys.exit(main())
