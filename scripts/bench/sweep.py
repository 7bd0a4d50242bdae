"""Train ranks × reducers × seeds, and compare them on one page.

    python -m scripts.bench.sweep --out runs/sweep --ranks 1 2 4 --reducers dense topk --seeds 3 --graph Cora

Flags that it does not know go to dgcn.train. Repeating the command finishes what is missing.
"""

import argparse
import hashlib
import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

from dgcn._util.arguments import at_least
from dgcn.report.cli import main as report
from dgcn.report.names import short_reducer

OWN_FLAGS = ("--nproc", "--reducer", "--seed", "--overwrite")


def folder_name(ranks: int, reducer: str, seed: int) -> str:
    label = re.sub(r"[^\w.]+", "-", short_reducer(reducer))
    if len(label) > 60 or short_reducer(reducer) != reducer:
        label = f"{label[:50]}-{hashlib.sha256(reducer.encode()).hexdigest()[:8]}"
    return f"ranks{ranks}-{label}-seed{seed}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs and report.html")
    parser.add_argument("--ranks", type=at_least(1), nargs="+", default=[1, 2, 4], metavar="N")
    parser.add_argument("--reducers", nargs="+", default=["dense"], metavar="SPEC")
    parser.add_argument("--seeds", type=at_least(1), default=3, metavar="N", help="use seeds 0 to N - 1")
    parser.add_argument("--launcher", metavar="COMMAND", help="in place of --nproc, such as 'srun --ntasks {ranks}'")
    parser.add_argument("--overwrite-report", action="store_true", help="pass --overwrite to dgcn report")
    options, flags = parser.parse_known_args(argv)
    for flag in flags:
        if flag.partition("=")[0] in OWN_FLAGS:
            parser.error(f"the sweep sets {flag} itself; see --ranks, --reducers and --seeds")
    if options.launcher is not None and "{ranks}" not in options.launcher:
        parser.error("--launcher must say where the rank count goes, with {ranks}")

    # Seeds change slowest, so that a sweep cut short has tried every setting.
    jobs = list(itertools.product(range(options.seeds), options.ranks, options.reducers))
    finished, failed = [], []
    for number, (seed, ranks, reducer) in enumerate(jobs, 1):
        run = options.out / folder_name(ranks, reducer, seed)
        print(f"{number}/{len(jobs)}  {run.name}", flush=True)
        launcher = shlex.split((options.launcher or "").replace("{ranks}", str(ranks)))
        own = [f"--reducer={reducer}", f"--seed={seed}", f"--out={run}", "--resume", "--quiet"]
        own += [] if launcher else [f"--nproc={ranks}"]
        status = subprocess.call([*launcher, sys.executable, "-m", "dgcn.train", "--timing", *flags, *own])
        (failed if status else finished).append(run)
    if failed:
        print(
            f"error: {len(failed)} of {len(jobs)} runs failed: {', '.join(run.name for run in failed)}", file=sys.stderr
        )
    if not finished:
        return 1
    output = [f"--out={options.out / 'report.html'}", *["--overwrite"] * options.overwrite_report]
    return report([*output, "--", *map(str, finished)]) or int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
