"""Time, peak memory and balance of the stores of some graphs.

python -m scripts.bench.store time data/Reddit01 data/Reddit [--memory 1G]
python -m scripts.bench.store balance STORE...
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dgcn.partition import open_store
from dgcn.shape import GridShape
from dgcn.units import readable_memory
from scripts.bench.common import print_table

SIDES = (2, 4, 8)


def measure_partition(*flags: object) -> tuple[float, int]:
    """The whole command's seconds and peak resident bytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "dgcn.partition", *map(str, flags), "--quiet"])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["time", "balance"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--memory", default="1G")
    arguments = parser.parse_args()
    if arguments.table == "time":
        header = ["Graph", "Entries", "Seconds", "ns per entry", "Peak memory"]
        print_table(header, time_rows(arguments.paths, arguments.memory))
    else:
        print_table(["Graph", "Order", *(f"{side}×{side}" for side in SIDES)], balance_rows(arguments.paths))


if __name__ == "__main__":
    main()
