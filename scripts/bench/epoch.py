"""What dropout, validation and a second rank add to an epoch, how soon the first one starts, and memory on 2×2.

    python -m scripts.bench.epoch --graph STORE

The variants take turns, so that a drifting machine treats them alike.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from dgcn._util.units import readable_memory
from scripts.bench.common import print_table, run_training

PLAIN = ["--dropout", 0, "--eval-every", 0, "--threads", 2]
VARIANTS = {
    "One rank of two threads": [],
    "With dropout 0.5": ["--dropout", 0.5],
    "Validating every epoch": ["--eval-every", 1],
    "Two ranks of one thread": ["--nproc", 2, "--threads", 1],
}
_POLL_SECONDS = 0.004


@dataclass(frozen=True)
class Pace:
    first_epoch_at: float
    """Seconds from the command to the end of the first epoch, less one epoch."""
    period: float
    """The median wall time from one epoch to the next, with everything between them."""


def watch(flags: list[object]) -> Pace:
    """Times a run from outside, by when its lines of metrics appear."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run", "metrics.jsonl")
        command = [sys.executable, "-m", "dgcn.train", *map(str, flags), "--quiet", "--out", str(metrics.parent)]
        start, size, ends = time.time(), 0, []
        with subprocess.Popen(command) as process:
            while process.poll() is None:
                time.sleep(_POLL_SECONDS)
                if metrics.exists() and metrics.stat().st_size > size:
                    size = metrics.stat().st_size
                    ends.append(time.time())
        if process.returncode:
            raise SystemExit(process.returncode)
    period = median(later - earlier for earlier, later in pairwise(ends[1:]))
    return Pace(ends[0] - start - period, period)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graph", required=True, help="a store")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    model = ["--graph", args.graph, "--layers", args.layers, "--hidden", args.hidden, "--device", "cpu"]
    rounds = [
        [watch([*model, "--epochs", args.epochs, *PLAIN, *flags]) for flags in VARIANTS.values()]
        for _ in range(args.rounds)
    ]
    periods = [median(pace.period for pace in paces) for paces in zip(*rounds, strict=True)]
    starts = [median(pace.first_epoch_at for pace in paces) for paces in zip(*rounds, strict=True)]
    print_table(
        ["Run", "Seconds per epoch", "Ratio", "First epoch starts after"],
        (
            [name, f"{period:.3g}", f"{period / periods[0]:.2f}", f"{start:.1f} s"]
            for name, period, start in zip(VARIANTS, periods, starts, strict=True)
        ),
    )
    peaks = run_training(*model, "--epochs", 3, "--nproc", 4, "--grid", "2x2").summary["peak_memory_bytes"]
    print(f"Peak memory by rank on 2×2, with dropout and validation: {', '.join(map(readable_memory, peaks))}")


if __name__ == "__main__":
    main()
