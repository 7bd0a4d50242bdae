"""Time, peak memory, balance and the cost of the checksums, for the stores of some graphs.

python -m scripts.bench.store time data/Reddit01 data/Reddit [--memory 1G]
python -m scripts.bench.store balance STORE...
python -m scripts.bench.store checksums STORE... [--ranks 1 4]
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from pathlib import Path
from typing import IO, Any
from unittest import mock

import numpy as np

from dgcn._util.units import readable_memory
from dgcn.layout import GridShape
from dgcn.partition import open_store
from dgcn.partition.chunks import HEADER_BYTES, ArrayFile
from dgcn.partition.spill import read_into
from scripts.bench.common import print_table, run_training

SIDES = (2, 4, 8)


def measure_partition(*flags: object, kill_when: Callable[[], bool] | None = None) -> tuple[float, int]:
    """The whole command's seconds and peak resident bytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "dgcn.partition", *map(str, flags), "--quiet"])
    while not (ended := os.wait4(process.pid, os.WNOHANG if kill_when else 0))[0]:
        time.sleep(0.1)
        if kill_when():
            os.kill(process.pid, signal.SIGKILL)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != (-signal.SIGKILL if kill_when else 0):
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_rows(graphs: list[Path], memory: str) -> Iterator[list[str]]:
    for graph in graphs:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            seconds, peak = measure_partition("--graph", graph, "--memory", memory, "--out", Path(folder, "store"))
            entries = open_store(Path(folder, "store")).facts.num_edges
        yield [graph.name, f"{entries:,}", f"{seconds:.1f}", f"{seconds / entries * 1e9:.0f}", readable_memory(peak)]


def balance_rows(stores: list[Path]) -> Iterator[list[str]]:
    from dgcn.partition.report import count_blocks, imbalance

    for store in map(open_store, stores):
        excess = [imbalance(count_blocks(store, GridShape(side, side))) for side in SIDES]
        yield [store.path.name, store.order, *(f"{share:.2%}" for share in excess)]


def reading_seconds(path: Path, ranks: int, fill: Callable[..., None]) -> float:
    """Processor time inside all the reads of all ranks' set-up, made here one after another."""
    # These load torch, which would count in a child's peak memory.
    from dgcn.cost.sampling import START_UP_ENTRIES, SampledGraph
    from dgcn.runs.workload import workload_of

    seconds = 0.0

    def timed(*arguments: Any) -> None:
        nonlocal seconds
        started = time.thread_time()
        fill(*arguments)
        seconds += time.thread_time() - started

    store = open_store(path)
    with mock.patch.object(ArrayFile, "_fill", timed):
        if ranks > 1:
            SampledGraph(store, workload_of({}, store.facts.num_features, store.facts.num_classes), START_UP_ENTRIES)
        for span in pairwise(store.slice_bounds(ranks)):
            for read in (store.read_vertices, store.read_edges, store.read_features):
                read(*span)
    return seconds


def unchecked_fill(_: ArrayFile, file: IO[bytes], begin: int, wanted: np.ndarray) -> None:
    file.seek(HEADER_BYTES + begin)
    read_into(file, wanted)


def checksum_rows(stores: list[Path], rank_counts: list[int], repeats: int) -> Iterator[list[str]]:
    """The checksums cost less than a job's set-up varies by, so they are timed apart from it."""
    for path, ranks in product(stores, rank_counts):
        flags = "--graph", path, "--nproc", ranks, "--device", "cpu", "--epochs", 1, "--eval-every", 0
        setup = min(run_training(*flags).summary["setup_seconds"] for _ in range(repeats))
        fills = ArrayFile._fill, unchecked_fill
        checked, plain = np.min([[reading_seconds(path, ranks, fill) for fill in fills] for _ in range(7)], axis=0)
        added = (checked - plain) / min(ranks, os.cpu_count() or 1)
        yield [path.name, str(ranks), f"{setup:.2f}", f"{plain:.3f}", f"{checked:.3f}", f"{added / setup:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["time", "balance", "checksums"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--memory", default="1G")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--repeats", type=int, default=3, help="of the training job; the quickest counts")
    arguments = parser.parse_args()
    if arguments.table == "time":
        header = ["Graph", "Entries", "Seconds", "ns per entry", "Peak memory"]
        print_table(header, time_rows(arguments.paths, arguments.memory))
    elif arguments.table == "checksums":
        header = ["Graph", "Ranks", "Set-up, s", "Plain reads, CPU s", "Checked reads, CPU s", "Share of set-up"]
        print_table(header, checksum_rows(arguments.paths, arguments.ranks, arguments.repeats))
    else:
        print_table(["Graph", "Order", *(f"{side}×{side}" for side in SIDES)], balance_rows(arguments.paths))


if __name__ == "__main__":
    main()
