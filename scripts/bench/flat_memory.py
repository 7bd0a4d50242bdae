"""Each rank's resident memory over a long run, watched from outside.

    python -m scripts.bench.flat_memory [--graph Cora --root data]

It fails if a rank grows by more than 1% from the second tenth of the run to the last. Other flags go to dgcn.train.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from scripts.bench.common import print_table
from scripts.bench.soak import epochs_done

JOB = (
    "--graph synthetic --hidden 64 --checkpoint-every 10 --nproc 2"
    " --reducer powersgd:rank=1 --activation-bits 8 --timing"
)
TENTHS = (1, 4, 9)
"""The first tenth is left out: allocators and caches settle in it."""
MOST_GROWTH = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--epochs", type=int, default=2000)
    options, flags = parser.parse_known_args()
    samples: dict[int, dict[int, list[int]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [sys.executable, "-m", "dgcn.train", *JOB.split(), *flags, "--quiet"]
        job = psutil.Popen([*command, f"--epochs={options.epochs}", f"--out={run}"])
        while job.poll() is None:
            time.sleep(0.05)
            if (tenth := 10 * epochs_done(run) // options.epochs) in TENTHS:
                with suppress(psutil.NoSuchProcess):
                    for rank in job.children() or [job]:
                        samples.setdefault(rank.pid, {}).setdefault(tenth, []).append(rank.memory_info().rss)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, command)
    if not samples or any(len(tenths) < len(TENTHS) for tenths in samples.values()):
        sys.exit("error: the run was too short to sample; raise --epochs")

    sizes = [[median(samples[pid][tenth]) for tenth in TENTHS] for pid in sorted(samples)]
    growths = [last / first - 1 for first, *_, last in sizes]
    spans = [f"Epochs {tenth * options.epochs // 10:,}–{(tenth + 1) * options.epochs // 10:,}" for tenth in TENTHS]
    rows = (
        [rank, *(f"{size / 2**20:.1f} MiB" for size in own), f"{growth:+.2%}"]
        for rank, (own, growth) in enumerate(zip(sizes, growths, strict=True))
    )
    print_table(["Rank", *spans, "Growth"], rows)
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
