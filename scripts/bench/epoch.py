"""What norms, residuals, a second rank and other flags do to an epoch, and how soon the first one starts.

    python -m scripts.bench.epoch --graph STORE

The variants take turns, so that a drifting machine treats them alike. Each has a cache of its own, which is empty in
the first round. `--against` instead times the plain run's start in this checkout and in another, whose C++ is built.
"""

import argparse
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from scripts.bench.common import print_table, read_run, training_command

PLAIN = ["--dropout", 0.5, "--eval-every", 0, "--threads", 2]
VARIANTS = {
    "Plain GCN": [],
    "Without dropout": ["--dropout", 0],
    "Validating every epoch": ["--eval-every", 1],
    "Two ranks of one thread": ["--nproc", 2, "--threads", 1],
    "Layer norm": ["--norm", "layer"],
    "Batch norm": ["--norm", "batch"],
    "SAGE": ["--model", "sage"],
    "Residual": ["--residual"],
    "bfloat16": ["--dtype", "bf16"],
}
_POLL_SECONDS = 0.004


@dataclass(frozen=True)
class Pace:
    began: float
    """Seconds from the command to the start of the first epoch."""
    first_epoch_at: float
    """To its end, less one later epoch. This also counts what the first one takes longer, such as page faults."""
    period: float
    """The median wall time from one epoch to the next, with everything between them."""


def watch(flags: list[object], cache: Path, checkout: Path | None = None) -> Pace:
    """Times a run from outside, by when its lines of metrics appear."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run", "metrics.jsonl")
        command, environment = training_command(flags, metrics.parent), os.environ | {"DGCN_CACHE": str(cache)}
        start, size, ends = time.time(), 0, []
        with subprocess.Popen(command, env=environment, cwd=checkout) as process:
            while process.poll() is None:
                time.sleep(_POLL_SECONDS)
                if metrics.exists() and metrics.stat().st_size > size:
                    size = metrics.stat().st_size
                    ends.append(time.time())
        if process.returncode:
            raise SystemExit(process.returncode)
        began = read_run(metrics.parent).began - start
    period = median(later - earlier for earlier, later in pairwise(ends[1:]))
    return Pace(began, ends[0] - start - period, period)


def compare_starts(flags: list[object], other: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as caches:
        runs = [(flags, Path(caches, "other"), other), (flags, Path(caches, "this"), None)]
        (_, first), *later = ([watch(*run) for run in runs] for _ in range(rounds))
    rows = []
    for name, field in (("The first epoch starts", "began"), ("It ends, less one epoch", "first_epoch_at")):
        before, after = (median(getattr(pace, field) for pace in paces) for paces in zip(*later, strict=True))
        rows.append([name, *map("{:.2f}".format, (before, getattr(first, field), after, after / before))])
    print_table(["Seconds after the command", "The other", "First run", "Later runs", "Over the other"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graph", type=Path, required=True, help="a store")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=3, metavar="N")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    args = parser.parse_args()

    model = ["--graph", args.graph.resolve(), "--layers", args.layers, "--hidden", args.hidden, "--device", "cpu"]
    if args.against:
        return compare_starts([*model, "--epochs", args.epochs, *PLAIN], args.against, args.rounds)
    with tempfile.TemporaryDirectory() as caches:
        runs = [
            ([*model, "--epochs", args.epochs, *PLAIN, *flags], Path(caches, name)) for name, flags in VARIANTS.items()
        ]
        rounds = [[watch(*run) for run in runs] for _ in range(args.rounds)]
    rows = []
    for name, paces in zip(VARIANTS, zip(*rounds, strict=True), strict=True):
        ratio = median(pace.period / plain.period for pace, (plain, *_) in zip(paces, rounds, strict=True))
        starts = paces[0].first_epoch_at, median(pace.first_epoch_at for pace in paces[1:])
        rows.append(
            [name, f"{median(pace.period for pace in paces):.3g}", f"{ratio:.2f}", *map("{:.1f} s".format, starts)]
        )
    print_table(["Run", "Seconds per epoch", "Ratio", "First run starts after", "Later runs"], rows)


if __name__ == "__main__":
    main()
