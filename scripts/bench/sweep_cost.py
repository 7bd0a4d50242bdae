"""What a sweep of 20 trials of 10 epochs costs beside its epochs.

    python -m scripts.bench.sweep_cost STORE [--repeats 3] [--eval-every 1]

The training steps are those that the runs record. A validation is timed in a run of its own, between the calls of a
callback. One set-up is what a lone `dgcn train` takes from its start to its first epoch.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dgcn
from scripts.bench.common import NO_KEPT_SET_UP

TRIALS = ["--vary", "lr", "0.001", "0.003", "0.01", "0.03", "0.1", "--vary", "seed", "0..3"]


def timed(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dgcn", *arguments, "--epochs", "10", "--quiet"], check=True)
    return time.perf_counter() - start


def step_seconds(folder: Path) -> float:
    lines = (line for path in folder.rglob("metrics.jsonl") for line in path.read_text().splitlines())
    return sum(json.loads(line)["seconds"] for line in lines)


def validation_seconds(store: str, out: Path) -> float:
    ends = []
    dgcn.fit(store, epochs=20, out=out, quiet=True, callback=lambda line: ends.append((time.perf_counter(), line)))
    return statistics.median(end - start - line["seconds"] for (start, _), (end, line) in itertools.pairwise(ends))


def main() -> None:
    os.environ.update(NO_KEPT_SET_UP)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--eval-every", type=int, default=1, choices=(1, 2, 5, 10))
    options = parser.parse_args()
    flags = ["--eval-every", str(options.eval_every)]
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            lone, sweep, started = Path(folder, "lone"), Path(folder, "sweep"), time.time()
            alone = timed("train", "--graph", options.store, "--out", str(lone), *flags)
            setup = (lone / "config.json").stat().st_mtime - started  # It is written as the set-up ends.
            total = timed("sweep", "--graph", options.store, "--out", str(sweep), *TRIALS, *flags)
            steps = step_seconds(sweep)
            validations = 200 / options.eval_every * validation_seconds(options.store, Path(folder, "validated"))
        print(
            f"sweep {total:.1f} s: steps {steps:.1f} s, validations {validations:.1f} s, one set-up {setup:.1f} s; "
            f"ratio {total / (steps + validations + setup):.2f} with the validations and {total / (steps + setup):.2f} "
            f"without; one run alone takes {alone:.1f} s"
        )


if __name__ == "__main__":
    main()
