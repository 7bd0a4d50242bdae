"""This machine's peak rates: of multiply-adds, of reading memory in order, and of reading rows at random.

    python -m scripts.bench.floors

The rates come from the loops in floors.cpp, which need a C++ compiler.
"""

import argparse
import ctypes
import functools
import os
import platform
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dgcn._util.units import readable_memory
from scripts.bench.common import print_table

_ATTEMPTS = 8
TABLE_BYTES = 1 << np.arange(14, 31)
PIECE_LINES = (1, 2, 4, 8)
_CACHED_BYTES = 32 << 20
"""Data up to this size may never leave the caches."""


@dataclass(frozen=True)
class Machine:
    """Per second, over all threads."""

    flops: float
    memory_bytes: float
    scattered_bytes: dict[int, np.ndarray]
    """Read at random in pieces of so many cache lines, from a table of each of `TABLE_BYTES`."""

    def dense_seconds(self, rows: int, inputs: int, outputs: int) -> float:
        """Every multiply-add at the peak rate, or both tall matrices passing once through memory."""
        return max(2 * rows * inputs * outputs / self.flops, self.memory_seconds(4 * rows * (inputs + outputs)))

    def row_seconds(self, rows: np.ndarray, width: int) -> np.ndarray:
        """To read one of so many rows at random. The columns may be taken in passes, whose table is smaller."""
        sizes, pieces = np.log(TABLE_BYTES), [lines for lines in PIECE_LINES if lines == 1 or 16 * lines <= width]
        rates = (np.interp(np.log(64 * lines * rows), sizes, self.scattered_bytes[lines]) for lines in pieces)
        return 4 * width / functools.reduce(np.maximum, rates)

    def memory_seconds(self, size: int) -> float:
        return max(0, size - _CACHED_BYTES) / self.memory_bytes


@functools.cache
def measure_machine(threads: int) -> Machine:
    with tempfile.TemporaryDirectory() as folder:
        target = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", target, "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", Path(folder, "floors.so")], check=True)
        loops = ctypes.CDLL(str(Path(folder, "floors.so")))
    memory = np.full(TABLE_BYTES[-1] + (2 << 20), 0, np.uint8)
    start = memory.ctypes.data + -memory.ctypes.data % (2 << 20)
    share = int(TABLE_BYTES[-1]) // threads // 64 * 64
    apart, together = [start + thread * share for thread in range(threads)], [start] * threads

    def scattered(lines: int, size: int) -> float:
        rounds = 8000 if size <= 1 << 20 else 2000
        return max(_best_rate(getattr(loops, f"read_{lines}_{ahead}"), together, size, rounds) for ahead in (0, 64))

    return Machine(
        flops=_best_rate(loops.multiply_add, apart, 1024, 60_000_000),
        memory_bytes=_best_rate(loops.add_up, apart, share, 2),
        scattered_bytes={lines: np.array([scattered(lines, int(n)) for n in TABLE_BYTES]) for lines in PIECE_LINES},
    )


def _best_rate(loop, addresses: list[int], size: int, rounds: int) -> float:
    """With a thread for each address. Each times itself, since waking them takes about as long as a brief loop."""
    loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    threads, barrier = len(addresses), threading.Barrier(len(addresses))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def run(thread: int) -> float:
        # Left alone, threads this brief often share a core.
        if len(cores) == threads:
            os.sched_setaffinity(0, {cores[thread]})
        barrier.wait()
        start = time.perf_counter()
        return loop(addresses[thread], size, rounds) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return max(sum(pool.map(run, range(threads))) for _ in range(_ATTEMPTS))


def print_machine(machine: Machine) -> None:
    print(f"{machine.flops / 1e9:.0f} GFLOP/s, and {machine.memory_bytes / 1e9:.0f} GB/s from memory in order.\n")
    print_table(
        ["GB/s at random, in pieces of", *map(readable_memory, TABLE_BYTES[::2])],
        (
            [f"{64 * n} B", *(f"{rate / 1e9:.0f}" for rate in rates[::2])]
            for n, rates in machine.scattered_bytes.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    print_machine(measure_machine(parser.parse_args().threads))


if __name__ == "__main__":
    main()
