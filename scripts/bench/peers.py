"""dgcn and its peers on the same graph, weights and cores: seconds per epoch and peak memory, once the losses agree.

    python -m scripts.bench.peers --data data --write docs/performance.md

Missing stand-in graphs and their stores are written into that folder. docs/performance.md says how to install the
peers, and scripts/gpu.sh has the flags for a GPU.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import scipy.sparse as sp
from safetensors.torch import save_file

from dgcn._util.choices import KERNELS
from dgcn._util.units import readable_memory
from dgcn.config.model import ModelOptions
from dgcn.partition import GraphRequest, open_store
from dgcn.partition.build import write_store
from dgcn.runs.models import make_model
from scripts.bench.common import Run, print_table, run_training
from scripts.bench.epoch_floor import epoch_floor
from scripts.bench.floors import measure_machine, print_machine
from scripts.bench.pages import write_rows
from scripts.bench.peer_models import PEERS
from scripts.bench.peer_worker import LEAST_EPOCHS, NOT_INSTALLED
from scripts.bench.standin import write_standin

FAILED = "failed with status"
LOSS_TOLERANCE = 1e-4
SPARE_MEMORY = 1 << 30


@dataclass(frozen=True)
class Case:
    shape: str
    folder: str
    options: ModelOptions
    scale: float = 1.0
    """Where the peers could not hold the whole graph."""

    def __str__(self) -> str:
        graph, options = f"{self.folder}-shaped{'' if self.scale == 1 else f' at {self.scale:g}'}", self.options
        model = f"{'' if options.model == 'gcn' else f'{options.model} '}{options.layers}×{options.hidden}"
        more = [*["residual"] * options.residual, *[f"{options.norm} norm"] * (options.norm != "none")]
        return ", ".join([graph, model, *more])

    def name(self, shrunk: float = 1.0) -> str:
        return self.folder if self.scale * shrunk == 1 else f"{self.folder}-{self.scale * shrunk:g}"

    @property
    def flags(self) -> list[object]:
        options = self.options
        sizes = "--layers", options.layers, "--hidden", options.hidden
        return ["--model", options.model, *sizes, "--norm", options.norm, *["--residual"] * options.residual]


PLAIN = {
    "reddit-256": Case("reddit", "Reddit", ModelOptions("gcn", 2, 256)),
    "reddit-16": Case("reddit", "Reddit", ModelOptions("gcn", 2, 16)),
    "products": Case("products", "products", ModelOptions("gcn", 3, 128)),
    "arxiv": Case("arxiv", "arxiv", ModelOptions("gcn", 3, 256)),
}
RECIPES = {
    f"{shape}-{name}": Case(shape, folder, options, scale)
    for shape, folder, scale in (("reddit", "Reddit", 1.0), ("products", "products", 0.25), ("arxiv", "arxiv", 1.0))
    for name, options in {
        "gcn": ModelOptions("gcn", 3, 256, norm="batch"),
        "sage": ModelOptions("sage", 3, 256, norm="batch"),
        "deep": ModelOptions("gcn", 6, 128, norm="layer", residual=True),
    }.items()
}
"""OGB's two, and a deep one."""
CASES = PLAIN | RECIPES | {name: Case("reddit", "Reddit", ModelOptions(name, 2, 64), 0.1) for name in ("gat", "gatv2")}


@dataclass(frozen=True)
class Result:
    seconds: float
    memory: int
    loss_error: float = 0.0


@dataclass(frozen=True)
class Row:
    case: Case
    ours: list[Result]
    """For each kernel. The last is held against the peers."""
    floors: tuple[float, float] | None
    """Of the dense products, and of the sparse ones."""
    peers: dict[str, Result | str]
    """A text says why there is no result."""
    repeats: list[tuple[Run, float]]
    """The last kernel's runs, each with the seconds from its command to its first epoch."""

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.peers.values() if isinstance(result, Result)]

    @property
    def repeatable(self) -> bool:
        return len({(*run.losses, run.summary["model_sha256"]) for run, _ in self.repeats}) == 1


def prepare(case: Case, args: argparse.Namespace) -> tuple[Path, Path]:
    """dgcn's store and the peers' folder. What is missing is written, under another name until it is whole."""
    scale = case.scale * args.scale
    name = case.name(args.scale)
    graph, store, for_peers = (args.data / f"{name}{suffix}" for suffix in ("", ".store", ".peers"))
    writers = {
        graph: lambda folder: write_standin(case.shape, folder, scale, device=args.device),
        store: lambda folder: write_store(GraphRequest(str(graph.resolve())), folder),
        for_peers: lambda folder: write_for_peers(graph / "raw", folder),
    }
    args.data.mkdir(parents=True, exist_ok=True)
    for path, write in writers.items():
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=args.data) as scratch:
                write(Path(scratch, path.name))
                Path(scratch, path.name).rename(path)
    return store, for_peers


def compare(case: Case, args: argparse.Namespace) -> Row:
    """The peers must agree with the first kernel without dropout, and the other kernels with it, on the same masks."""
    store, for_peers = prepare(case, args)
    first, *others = args.kernels
    exact = run_dgcn(case, store, first, 0, args)
    repeats = [run_dgcn(case, store, first, args.dropout, args) if args.dropout else exact]
    losses = repeats[0][0].losses
    ours = [result_of(repeats[0][0], losses)]

    facts, peers = open_store(store).facts, {}
    model = make_model(case.options, facts.num_features, facts.num_classes, 0)
    with tempfile.TemporaryDirectory() as scratch:
        save_file(model.state_dict(), weights := Path(scratch, "initial.safetensors"))
        for peer in args.peers:
            peers[peer] = run_peer(peer, case, for_peers, weights, exact[0].losses, args)
            print(f"{case}, {peer}: {peers[peer]}", file=sys.stderr)

    for kernel in others:
        repeats = [run_dgcn(case, store, kernel, args.dropout, args)]
        ours.append(result_of(repeats[0][0], losses))
    if args.repeat:
        repeats.append(run_dgcn(case, store, args.kernels[-1], args.dropout, args))
    floors = floors_of(case, for_peers, (facts.num_features, facts.num_classes), args.threads) if args.floor else None
    return Row(case, ours, floors, peers, repeats)


def run_dgcn(case: Case, store: Path, kernel: str, dropout: float, args: argparse.Namespace) -> tuple[Run, float]:
    """The run, and the seconds from its command to its first epoch."""
    flags = ["--graph", store, *case.flags, "--eval-every", 0]
    flags += ["--device", args.device, "--threads", args.threads, "--epochs", args.epochs, *["--timing"] * args.floor]
    start = time.time()
    run = run_training(*flags, "--kernel", kernel, "--dropout", dropout)
    if kernel not in ("auto", run.summary["kernel"]):
        raise SystemExit(f"dgcn ran on {run.summary['kernel_description']}")
    print(f"{case}, dgcn, {kernel}, dropout {dropout:g}: {result_of(run, run.losses)}", file=sys.stderr)
    return run, run.began - start


def result_of(run: Run, expected: list[float]) -> Result:
    memory = run.summary["peak_memory_bytes" if run.summary["device"] == "cpu" else "peak_device_memory_bytes"][0]
    error = loss_error(f"the {run.summary['kernel']} kernel", run.losses, expected)
    return Result(median(line["seconds"] for line in run.epochs[1:]), memory, error)


def loss_error(contender: str, losses: list[float], expected: list[float]) -> float:
    error = np.abs(np.divide(losses, expected[: len(losses)]) - 1).max()
    if not error <= LOSS_TOLERANCE:
        raise SystemExit(f"the losses of {contender} are {losses}, and dgcn's {expected}")
    return float(error)


def floors_of(case: Case, for_peers: Path, ends: tuple[int, int], threads: int) -> tuple[float, float]:
    """A stand-in's classes are its communities."""
    with np.load(for_peers / "vertices.npz") as arrays:
        graph = sp.load_npz(for_peers / "adjacency.npz"), arrays["y"].astype(np.int16), arrays["train"]
    return epoch_floor(*graph, case.options, ends, measure_machine(threads))


def write_for_peers(raw: Path, folder: Path) -> None:
    """Â in the file's vertex order, made with SciPy alone."""
    folder.mkdir()
    with np.load(raw / "reddit_data.npz") as data:
        train = np.flatnonzero(data["node_types"] == 1)
        classes = np.unique(data["label"], return_inverse=True)[1]  # a small graph lacks some
        np.savez(folder / "vertices.npz", x=data["feature"], y=classes, train=train)
    pattern = sp.load_npz(raw / "reddit_graph.npz").tocsr()
    adjacency = (pattern + sp.identity(pattern.shape[0], np.int8, "csr")).astype(np.float32)
    degrees = np.diff(adjacency.indptr)
    roots = (degrees**-0.5).astype(np.float32)
    adjacency.data = np.repeat(roots, degrees) * roots[adjacency.indices]
    sp.save_npz(folder / "adjacency.npz", adjacency, compressed=False)


def run_peer(
    peer: str, case: Case, folder: Path, weights: Path, losses: list[float], args: argparse.Namespace
) -> Result | str:
    command = [sys.executable, "-m", "scripts.bench.peer_worker", peer, case.options.model, folder, weights]
    command += ["--device", args.device, "--epochs", args.epochs, "--enough", args.enough, "--dropout", args.dropout]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads), "DGLBACKEND": "pytorch"}
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.PIPE) as worker:
        if reason := reason_to_stop(worker, args.limit, args.memory):
            worker.kill()
            return reason
        epochs = [json.loads(line) for line in worker.stdout]
    if worker.returncode:
        return "not installed" if worker.returncode == NOT_INSTALLED else f"{FAILED} {worker.returncode}"
    error = loss_error(peer, [epoch["loss"] for epoch in epochs if not epoch["dropout"]], losses)
    seconds = [epoch["seconds"] for epoch in epochs if epoch["dropout"] == args.dropout]
    return Result(median(seconds[1:]), epochs[-1]["memory"], error)


def reason_to_stop(worker: subprocess.Popen, limit: float, most_gib: float) -> str | None:
    """Waits for the worker to end, unless it takes too long or is about to take the machine down with it."""
    deadline = time.monotonic() + limit
    while worker.poll() is None:
        if psutil.virtual_memory().available < SPARE_MEMORY:
            return "out of memory"
        if psutil.Process(worker.pid).memory_info().rss > most_gib * 2**30:
            return f"over {most_gib:g} GiB"
        if time.monotonic() > deadline:
            return f"no {LEAST_EPOCHS} epochs in {limit:g} s"
        time.sleep(0.1)
    return None


def time_cells(row: Row) -> list[object]:
    peers = [f"{result.seconds:.3g}" if isinstance(result, Result) else result for result in row.peers.values()]
    *others, last = (result.seconds for result in row.ours)
    lead = f"{min(result.seconds for result in row.finished) / last:.1f}×" if row.finished else ""
    ours = [*(f"{seconds:.3g}" for seconds in others), f"**{last:.3g}**"]
    return [row.case, *peers, *ours, lead, "" if row.floors is None else f"{sum(row.floors):.3g}"]


def floor_cells(row: Row) -> list[object]:
    """The median epoch, divided among the phases as `--timing` divides the mean one."""
    epoch, floors = row.ours[-1].seconds, row.floors or ()
    phases = {name: spent["seconds"]["mean"] for name, spent in row.repeats[-1][0].summary["timing"].items()}
    dense, sparse = (
        epoch * sum(seconds for name, seconds in phases.items() if name.endswith(kinds)) / sum(phases.values())
        for kinds in ("dense product", ("sparse product", "attention"))
    )
    products = [f"{seconds:.3g} ({floor:.3g})" for seconds, floor in zip((dense, sparse), floors, strict=True)]
    return [row.case, *products, f"{epoch - dense - sparse:.2g}", f"{epoch / sum(floors):.2f}"]


def memory_cells(row: Row) -> list[object]:
    results = [*row.peers.values(), *row.ours]
    return [row.case, *(readable_memory(result.memory) if isinstance(result, Result) else "–" for result in results)]


def repeat_cells(row: Row) -> list[object]:
    """The second run finds compiled kernels in their cache. Its set-up leaves out Python's and CUDA's own start."""
    (_, cold), (run, warm) = row.repeats
    seconds = (f"{value:.2g}" for value in (cold, warm, run.summary["setup_seconds"]))
    return [row.case, *seconds, run.summary["replay_obstacle"] or "yes", "yes" if row.repeatable else "NO"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*PLAIN, *RECIPES])
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all that have the model")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["auto"], help="dgcn's; the last one counts")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--repeat", action="store_true", help="run dgcn again: time its start, and compare the bits")
    parser.add_argument("--prepare", action="store_true", help="only write the graphs and stores that are missing")
    parser.add_argument("--no-floor", dest="floor", action="store_false", help="do not measure the CPU's peak rates")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the graphs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--enough", type=float, default=12, help="seconds after which a peer starts no more epochs")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a peer is stopped")
    parser.add_argument("--memory", type=float, default=math.inf, help="GiB at which a peer is stopped")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put each finished case into this page's tables")
    args = parser.parse_args()
    models = {CASES[name].options.model for name in args.cases}
    able = [peer for peer in PEERS if models <= PEERS[peer].keys()]
    args.peers = able if args.peers is None else args.peers
    if unable := set(args.peers) - set(able):
        parser.error(f"{' and '.join(sorted(unable))} cannot run all of these cases")
    args.floor &= args.device == "cpu"
    if args.epochs < LEAST_EPOCHS:
        parser.error(f"--epochs must be at least {LEAST_EPOCHS}")
    if args.prepare:
        for name in args.cases:
            prepare(CASES[name], args)
        return

    contenders = *args.peers, *("dgcn" if kernel == "auto" else f"dgcn, {kernel}" for kernel in args.kernels)
    tables = {
        ("Seconds per epoch, layers × width", *contenders, "Over the fastest peer", "Floor"): time_cells,
        ("Peak memory, set-up included", *contenders): memory_cells,
    }
    if args.repeat:
        starts = "Seconds to the first epoch", "First run", "Second run", "Of which set-up"
        tables[(*starts, "CUDA graph", "Bitwise equal")] = repeat_cells
    written = dict(tables) if args.write else {}
    if args.floor:
        tables["Seconds (floor)", "Dense products", "Sparse products", "The rest", "Epoch over floor"] = floor_cells
    for header in written:  # a page without these tables is refused before the measuring
        write_rows(args.write, header, [])
    rows = []
    for name in args.cases:
        rows.append(row := compare(CASES[name], args))
        for header, cells in written.items():
            write_rows(args.write, header, [cells(row)])
    for header, cells in tables.items():
        print_table(header, map(cells, rows))
    if args.floor:
        print_machine(measure_machine(args.threads))
    if errors := [result.loss_error for row in rows for result in row.finished]:
        print(f"Every peer's losses agree with dgcn's to {max(errors):.1e}, relative.")
    if not all(row.repeatable for row in rows):
        raise SystemExit("two runs of dgcn differ")
    if any(str(result).startswith(FAILED) for row in rows for result in row.peers.values()):
        raise SystemExit("a peer failed")


if __name__ == "__main__":
    main()
