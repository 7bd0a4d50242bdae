"""This machine's peak rates, and the times below which they keep any dense or sparse product.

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
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scripts.bench.common import print_table

_ATTEMPTS = 20
_CACHED_BYTES = 32 << 20
"""Data up to this size may never leave the caches."""


@dataclass(frozen=True)
class Machine:
    """Per second, over all threads."""

    flops: float
    cache_bytes: float
    """Loaded from the first-level cache and added up."""
    memory_bytes: float

    def dense_seconds(self, rows: int, inputs: int, outputs: int) -> float:
        """Every multiply-add at the peak rate, or both tall matrices passing once through memory."""
        return max(2 * rows * inputs * outputs / self.flops, self._memory_seconds(4 * rows * (inputs + outputs)))

    def sparse_seconds(self, entries: int, rows: int, columns: int, width: int) -> float:
        """A load of the operand's row for each entry, or operand, result and 16-bit indices passing once."""
        passing = 4 * width * (rows + columns) + 2 * entries
        return max(4 * width * entries / self.cache_bytes, self._memory_seconds(passing))

    def _memory_seconds(self, size: int) -> float:
        return max(0, size - _CACHED_BYTES) / self.memory_bytes


@functools.cache
def measure_machine(threads: int) -> Machine:
    with tempfile.TemporaryDirectory() as folder:
        target = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", target, "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", Path(folder, "floors.so")], check=True)
        loops = ctypes.CDLL(str(Path(folder, "floors.so")))
    return Machine(
        flops=_best_rate(loops.multiply_add, threads, 1024, 10_000_000),
        cache_bytes=_best_rate(loops.add_up, threads, 12 << 10, 500_000),
        memory_bytes=_best_rate(loops.add_up, threads, max(512 << 20, threads << 26) // threads, 2),
    )


def _best_rate(loop, threads: int, size: int, rounds: int) -> float:
    loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    buffers = [np.full(size + 4096, 0, np.uint8) for _ in range(threads)]
    addresses = [buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def run(thread: int) -> float:
        # Left alone, threads this brief often share a core.
        if len(cores) == threads:
            os.sched_setaffinity(0, {cores[thread]})
        return loop(addresses[thread], size, rounds)

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ATTEMPTS):
            start = time.perf_counter()
            rates.append(sum(pool.map(run, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def print_machine(machine: Machine) -> None:
    rates = (
        f"{machine.flops / 1e9:.0f} GFLOP/s",
        *(f"{rate / 1e9:.0f} GB/s" for rate in (machine.cache_bytes, machine.memory_bytes)),
    )
    print_table(["Multiply-adds", "First-level cache", "Memory"], [rates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    print_machine(measure_machine(parser.parse_args().threads))


if __name__ == "__main__":
    main()
