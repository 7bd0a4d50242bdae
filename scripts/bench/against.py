"""This checkout against another on the peers benchmark's cases: time, memory, bytes and losses, with the runs in turn.

    git worktree add ../other COMMIT && (cd ../other && python setup.py build_ext --inplace)
    python -m scripts.bench.against ../other --data data

Each checkout writes its own stores. Flags that this command does not know go to `dgcn train`.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

from dgcn._util.units import readable_memory
from dgcn.layout import GridShape
from scripts.bench.common import Run, print_table, run_training
from scripts.bench.peers import CASES, Case
from scripts.bench.standin import write_standin

HERE = Path(__file__).parents[2]


def store_of(case: Case, checkout: Path, name: str, data: Path) -> Path:
    graph, store = data / case.folder, data / f"{case.folder}.{name}.store"
    if not graph.exists():
        write_standin(case.shape, graph, 1.0)
    if not store.exists():
        command = [sys.executable, "-m", "dgcn.partition", "--graph", graph, "--out", store, "--quiet"]
        subprocess.run(command, check=True, cwd=checkout)
    return store


def figures(runs: list[Run]) -> tuple[float, float, float]:
    """Seconds of an epoch and of set-up, and the largest rank's peak memory."""
    return (
        median(line["seconds"] for run in runs for line in run.epochs[1:]),
        median(run.summary["setup_seconds"] for run in runs),
        median(max(run.summary["peak_memory_bytes"]) for run in runs),
    )


def compare(case: Case, shape: GridShape, args: argparse.Namespace, more: list[str]) -> list[str]:
    checkouts = {"other": args.other, "this": HERE}
    stores = {name: store_of(case, checkout, name, args.data.resolve()) for name, checkout in checkouts.items()}
    flags = ["--layers", case.layers, "--hidden", case.hidden, "--dropout", 0, "--eval-every", 0]
    flags += ["--epochs", args.epochs, "--grid", shape, *(["--nproc", shape.size] if shape.size > 1 else []), *more]
    runs: dict[str, list[Run]] = {name: [] for name in checkouts}
    for turn in range(args.rounds):
        for name in sorted(checkouts, reverse=bool(turn % 2)):
            runs[name].append(run_training("--graph", stores[name], *flags, cwd=checkouts[name]))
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
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--grids", nargs="+", type=GridShape.parse, default=[GridShape(1, 1), GridShape(2, 2)])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=8)
    args, more = parser.parse_known_args()
    header = ["Case", "Grid", "Epoch", "Set-up", "Peak memory", "Bytes", "Largest gap in the loss"]
    print_table(header, (compare(CASES[name], shape, args, more) for name in args.cases for shape in args.grids))


if __name__ == "__main__":
    main()
