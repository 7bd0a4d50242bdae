"""Accuracy on a 2×2 grid with each reducer, and the gradient bytes of a step from all four ranks.

Start it on four ranks, with --nproc 4 or a launcher. The recipe is Kipf and Welling's. After a space, a SPEC may go on
with more of the trainer's flags. It fails if a reducer's mean is more than 1.5 points below that of the first.
To choose a default, look at other seeds and at validation: --first-seed 10 --score val.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from dgcn._util.arguments import options_from
from dgcn._util.flags import add_flags, declared
from dgcn._util.units import readable_bytes
from dgcn.launch import LaunchOptions, run_command
from dgcn.train.config import parse_config
from scripts.bench.common import print_table
from scripts.bench.quantised_accuracy import GRAPHS, RECIPE

MOST_POINTS_LOST = 1.5


def graph_flags(world, name: str, root: str, folder: Path) -> list[object]:
    """A graph without a published split gets a 60/20/20 one of ours, which no change to the trainer's draw can move."""
    graph = GRAPHS[name].format(root=root)
    if not graph.endswith(".npz"):
        return ["--graph", graph, "--root", root]
    splits = folder / f"{name}-splits.npz"
    if world.rank == 0:
        count = len(np.load(graph)["labels"])
        train, val, test = np.split(np.random.RandomState(0).permutation(count), [count * 3 // 5, count * 4 // 5])
        np.savez(splits, train=train, val=val, test=test)
    world.barrier()
    return ["--graph", graph, "--root", root, "--splits", splits]


def measure(world, flags: list[object], options: argparse.Namespace) -> tuple[int, list[float]]:
    """The bytes of a step, and each seed's accuracy in points."""
    from dgcn.comm import gather_json
    from dgcn.train.job import train

    summaries = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            out = gather_json(world, folder)[0]
            summaries.append(train(world, parse_config([*map(str, flags), "--seed", str(seed), "--out", out])).summary)
    sent = sum(gather_json(world, fmean(summary["reducer"]["bytes_sent"] for summary in summaries))) / options.epochs
    return round(sent), [100 * summary[f"{options.score}_accuracy"] for summary in summaries]


def rows(world, options: argparse.Namespace, behind: list[str]) -> Iterator[list[str]]:
    from dgcn.comm import gather_json
    from dgcn.reducers.presets import PRESETS

    common = [*RECIPE, "--grid", "2x2", "--epochs", options.epochs, "--eval-every", 5]
    common += ["--quiet", "--checkpoint-every", 0]
    first: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        shared = Path(gather_json(world, folder)[0])
        graphs = {name: graph_flags(world, name, options.root, shared) for name in options.graphs}
        for spec in options.reducers or [preset.name for preset in PRESETS]:
            cells = [f"`{spec}`"]
            for name, flags in graphs.items():
                sent, points = measure(world, [*flags, *common, "--reducer", *spec.split()], options)
                if fmean(points) < first.setdefault(name, fmean(points)) - MOST_POINTS_LOST:
                    behind.append(f"{spec} on {name}")
                cells += [readable_bytes(sent), f"{fmean(points):.1f} ± {stdev(points):.1f}"]
            yield cells


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder of small real graphs")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=["Cora", "amazon_photo"])
    parser.add_argument("--reducers", nargs="+", metavar="SPEC", help="(every preset, dense first)")
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--score", choices=("test", "val"), default="test")
    parser.add_argument("--epochs", type=int, default=200)
    add_flags(parser, declared(LaunchOptions))
    options = parser.parse_args()

    def body(world) -> int:
        behind: list[str] = []
        header = ["Reducer", *(f"{name} {column}" for name in options.graphs for column in ("bytes", "accuracy"))]
        print_table(header, rows(world, options, behind)) if world.rank == 0 else list(rows(world, options, behind))
        if behind and world.rank == 0:
            print(f"more than {MOST_POINTS_LOST} points behind: {', '.join(behind)}", file=sys.stderr)
        return int(bool(behind))

    return run_command("scripts.bench.reducer_accuracy", sys.argv[1:], options_from(LaunchOptions, options), body)


if __name__ == "__main__":
    sys.exit(main())
