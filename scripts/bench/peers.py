"""dgcn and its peers on the same graph, weights and cores: seconds per epoch and peak memory, once the losses agree.

    python -m scripts.bench.peers --data data --write docs/performance.md

Missing stand-in graphs are written into that folder. docs/performance.md says how to install the peers.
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
from safetensors.numpy import save_file

from dgcn._util.units import readable_memory
from scripts.bench.common import print_table, run_training
from scripts.bench.epoch_floor import epoch_floor
from scripts.bench.floors import measure_machine, print_machine
from scripts.bench.pages import write_rows
from scripts.bench.peer_models import PEERS
from scripts.bench.peer_worker import LEAST_EPOCHS, NOT_INSTALLED
from scripts.bench.standin import write_standin

EPOCHS = 8
LOSS_TOLERANCE = 1e-4
SPARE_MEMORY = 1 << 30


@dataclass(frozen=True)
class Case:
    shape: str
    folder: str
    layers: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.folder}-shaped, {self.layers}×{self.hidden}"


CASES = {
    "reddit-256": Case("reddit", "Reddit", 2, 256),
    "reddit-16": Case("reddit", "Reddit", 2, 16),
    "products": Case("products", "products", 3, 128),
    "arxiv": Case("arxiv", "arxiv", 3, 256),
}


@dataclass(frozen=True)
class Result:
    seconds: float
    memory: int
    loss_error: float = 0.0


@dataclass(frozen=True)
class Row:
    case: Case
    ours: Result
    floor: float | None
    peers: dict[str, Result | str]
    """A text says why there is no result."""

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.peers.values() if isinstance(result, Result)]


def compare(case: Case, args: argparse.Namespace) -> Row:
    graph = args.data / (case.folder if args.scale == 1 else f"{case.folder}-{args.scale:g}")
    if not graph.exists():
        write_standin(case.shape, graph, args.scale)
    flags = ["--graph", graph, "--layers", case.layers, "--hidden", case.hidden, "--dropout", 0, "--eval-every", 0]
    flags += ["--device", args.device, "--threads", args.threads]
    initial = run_training(*flags, "--epochs", 0).weights
    run = run_training(*flags, "--epochs", EPOCHS)
    memory = run.summary["peak_memory_bytes" if args.device == "cpu" else "peak_device_memory_bytes"][0]
    ours = Result(median(line["seconds"] for line in run.epochs[1:]), memory)
    print(f"{case}, dgcn: {ours}", file=sys.stderr)

    with tempfile.TemporaryDirectory(dir=args.data) as name:
        folder = Path(name)
        save_file(initial, folder / "initial.safetensors")
        adjacency, train = write_for_peers(graph / "raw", folder)
        widths = [
            initial["convs.0.lin.weight"].shape[1],
            *(len(initial[f"convs.{i}.bias"]) for i in range(case.layers)),
        ]
        floor = epoch_floor(adjacency, train, widths, measure_machine(args.threads)) if args.device == "cpu" else None
        del adjacency
        peers = {}
        for peer in args.peers:
            peers[peer] = run_peer(peer, folder, run.losses, args)
            print(f"{case}, {peer}: {peers[peer]}", file=sys.stderr)
    return Row(case, ours, floor, peers)


def write_for_peers(raw: Path, folder: Path) -> tuple[sp.csr_matrix, np.ndarray]:
    """Â in the file's vertex order, made with SciPy alone."""
    with np.load(raw / "reddit_data.npz") as data:
        train = np.flatnonzero(data["node_types"] == 1)
        np.savez(folder / "vertices.npz", x=data["feature"], y=data["label"], train=train)
    pattern = sp.load_npz(raw / "reddit_graph.npz").tocsr()
    adjacency = (pattern + sp.identity(pattern.shape[0], np.int8, "csr")).astype(np.float32)
    degrees = np.diff(adjacency.indptr)
    roots = (degrees**-0.5).astype(np.float32)
    adjacency.data = np.repeat(roots, degrees) * roots[adjacency.indices]
    sp.save_npz(folder / "adjacency.npz", adjacency, compressed=False)
    return adjacency, train


def run_peer(peer: str, folder: Path, losses: list[float], args: argparse.Namespace) -> Result | str:
    command = [sys.executable, "-m", "scripts.bench.peer_worker", peer, str(folder), "--device", args.device]
    command += ["--epochs", str(EPOCHS), "--enough", str(args.enough)]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads), "DGLBACKEND": "pytorch"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
        if reason := reason_to_stop(worker, args.limit, args.memory):
            worker.kill()
            return reason
        epochs = [json.loads(line) for line in worker.stdout]
    if worker.returncode:
        return "not installed" if worker.returncode == NOT_INSTALLED else f"failed with status {worker.returncode}"
    error = max(abs(epoch["loss"] / loss - 1) for epoch, loss in zip(epochs, losses, strict=False))
    if not error <= LOSS_TOLERANCE:
        raise SystemExit(f"the losses of {peer} differ from dgcn's: {[epoch['loss'] for epoch in epochs]}, {losses}")
    return Result(median(epoch["seconds"] for epoch in epochs[1:]), epochs[-1]["memory"], error)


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
    lead = f"{min(result.seconds for result in row.finished) / row.ours.seconds:.1f}×" if row.finished else ""
    return [row.case, *peers, f"**{row.ours.seconds:.3g}**", lead, "" if row.floor is None else f"{row.floor:.3g}"]


def memory_cells(row: Row) -> list[object]:
    results = [*row.peers.values(), row.ours]
    return [row.case, *(readable_memory(result.memory) if isinstance(result, Result) else "–" for result in results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the graphs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--enough", type=float, default=12, help="seconds after which a peer starts no more epochs")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a peer is stopped")
    parser.add_argument("--memory", type=float, default=math.inf, help="GiB at which a peer is stopped")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put each finished case into this page's tables")
    args = parser.parse_args()

    tables = {
        ("Seconds per epoch, layers × width", *args.peers, "dgcn", "Over the fastest peer", "Floor"): time_cells,
        ("Peak memory, set-up included", *args.peers, "dgcn"): memory_cells,
    }
    written = tables if args.write else {}
    for header in written:  # a page without these tables is refused before the measuring
        write_rows(args.write, header, [])
    rows = []
    for name in args.cases:
        rows.append(row := compare(CASES[name], args))
        for header, cells in written.items():
            write_rows(args.write, header, [cells(row)])
    for header, cells in tables.items():
        print_table(header, map(cells, rows))
    if args.device == "cpu":
        print_machine(measure_machine(args.threads))
    if errors := [result.loss_error for row in rows for result in row.finished]:
        print(f"Every peer's losses agree with dgcn's to {max(errors):.1e}, relative.")


if __name__ == "__main__":
    main()
