"""This checkout against another on the peers benchmark's cases: time, memory, bytes and losses, with the runs in turn.

    git worktree add ../other COMMIT && (cd ../other && python setup.py build_ext --inplace)
    python -m scripts.bench.against ../other --data data

Each checkout writes its own stores. Flags that this command does not know go to `dgcn train`.

On a host whose speed drifts, `--alternate` keeps both jobs alive and lets them take turns of a few epochs. That needs
the memory of both.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from dgcn._util.units import readable_memory
from dgcn.layout import GridShape
from scripts.bench.common import NO_KEPT_SET_UP, Run, print_table, read_run, run_training, training_command
from scripts.bench.peers import CASES, PLAIN, Case
from scripts.bench.standin import write_standin

HERE = Path(__file__).parents[2]
EPOCHS_IN_A_TURN = 3


def store_of(case: Case, checkout: Path, name: str, data: Path) -> Path:
    graph, store = data / case.name(), data / f"{case.name()}.{name}.store"
    if not graph.exists():
        write_standin(case.shape, graph, case.scale)
    if not store.exists():
        command = [sys.executable, "-m", "dgcn.partition", "--graph", graph, "--out", store, "--quiet"]
        subprocess.run(command, check=True, cwd=checkout)
    return store


def alternate(jobs: list[tuple[Path, list[object]]]) -> list[Run]:
    """Runs each checkout with its flags, only one at a time. An epoch that a pause fell into gets no time."""
    environment = os.environ | NO_KEPT_SET_UP
    with tempfile.TemporaryDirectory() as folder:
        outs, processes, paused = [Path(folder, str(i)) for i in range(len(jobs))], {}, {}

        def epochs_done(out: Path) -> int:
            return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0

        while len(processes) < len(jobs) or any(process.poll() is None for process in processes.values()):
            for (checkout, flags), out in zip(jobs, outs, strict=True):
                if out not in processes:
                    processes[out], paused[out] = (
                        psutil.Popen(training_command(flags, out), cwd=checkout, env=environment),
                        [],
                    )
                process, goal = processes[out], epochs_done(out) + EPOCHS_IN_A_TURN
                signal_all(process, signal.SIGCONT)
                while process.poll() is None and epochs_done(out) < goal:
                    time.sleep(0.02)
                signal_all(process, signal.SIGSTOP)
                paused[out].append(epochs_done(out) + 1)
        runs = {out: read_run(out) for out in outs}
    return [
        replace(run, epochs=[line | {"seconds": None} if line["epoch"] in paused[out] else line for line in run.epochs])
        for out, run in runs.items()
    ]


def signal_all(process: psutil.Popen, number: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)


def figures(runs: list[Run]) -> tuple[float, float, float]:
    """Seconds of an epoch and of set-up, and the largest rank's peak memory."""
    return (
        median(line["seconds"] for run in runs for line in run.epochs[1:] if line["seconds"]),
        median(run.summary["setup_seconds"] for run in runs),
        median(max(run.summary["peak_memory_bytes"]) for run in runs),
    )


def compare(case: Case, shape: GridShape, args: argparse.Namespace, more: list[str]) -> list[str]:
    checkouts = {"other": args.other, "this": HERE}
    stores = {name: store_of(case, checkout, name, args.data.resolve()) for name, checkout in checkouts.items()}
    flags = [*case.flags, "--dropout", 0, "--eval-every", 0]
    flags += ["--epochs", args.epochs, "--grid", shape, *(["--nproc", shape.size] if shape.size > 1 else []), *more]
    runs: dict[str, list[Run]] = {name: [] for name in checkouts}
    for turn in range(args.rounds):
        names = sorted(checkouts, reverse=bool(turn % 2))
        jobs = [(checkouts[name], ["--graph", stores[name], *flags]) for name in names]
        done = alternate(jobs) if args.alternate else [run_training(*flags, cwd=checkout) for checkout, flags in jobs]
        for name, run in zip(names, done, strict=True):
            runs[name].append(run)
    shown = "{:.3g} s".format, "{:.3g} s".format, readable_memory
    pairs = zip(shown, figures(runs["other"]), figures(runs["this"]), strict=True)
    other, this = runs["other"][0], runs["this"][0]
    same_bytes = [line["bytes"] for line in other.epochs] == [line["bytes"] for line in this.epochs]
    gap = max(abs(a - b) for a, b in zip(other.losses, this.losses, strict=True))
    cells = [f"{show(before)} → {show(after)} ({after / before:.3f})" for show, before, after in pairs]
    return [str(case), str(shape), *cells, "equal" if same_bytes else "DIFFER", f"{gap:.1g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a checkout whose C++ is built")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(PLAIN))
    parser.add_argument("--grids", nargs="+", type=GridShape.parse, default=[GridShape(1, 1), GridShape(2, 2)])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--alternate", action="store_true")
    args, more = parser.parse_known_args()
    header = ["Case", "Grid", "Epoch", "Set-up", "Peak memory", "Bytes", "Largest gap in the loss"]
    print_table(header, (compare(CASES[name], shape, args, more) for name in args.cases for shape in args.grids))


if __name__ == "__main__":
    main()
