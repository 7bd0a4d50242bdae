"""Bytes per epoch on a 2×2 grid at hidden 16, by the loopback counter and by dgcn's own count, beside CAGNET's.

An epoch is a twentieth of the difference between a 30-epoch and a 10-epoch run; the rest is set-up.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dgcn._util.units import readable_bytes
from scripts.bench import network
from scripts.bench.common import NO_KEPT_SET_UP, print_table

# CAGNET's own code, by the same counter, on the Reddit-shaped graph at --scale 0.1. It grows linearly with the scale.
CAGNET_BYTES, CAGNET_VERTICES = 776e6, 23_296


def count(graph: str, bits: int, epochs: int) -> tuple[int, dict]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--nproc 4 --grid 2x2 --hidden 16 --eval-every 0 --epochs {epochs} --activation-bits {bits}".split()
        job = network.measure([sys.executable, "-m", "dgcn.train", "--graph", graph, *flags, "--out", f"{folder}/run"])
        if job.returncode:
            sys.exit(job.stderr)
        return job.bytes, json.loads(Path(folder, "run/summary.json").read_text())


def measure(graph: str, all_bits: list[int]) -> Iterator[list[object]]:
    for bits in all_bits:
        (short, _), (long, summary) = count(graph, bits, 10), count(graph, bits, 30)
        epoch, own = (long - short) / 20, sum(summary["epoch_bytes"].values())
        cagnet = CAGNET_BYTES * summary["graph"]["num_vertices"] / CAGNET_VERTICES
        yield [
            "exact" if bits == 32 else f"{bits} bits",
            readable_bytes(epoch),
            f"{readable_bytes(own)} ({own / epoch - 1:+.1%})",
            f"1/{cagnet / epoch:.0f} of {readable_bytes(cagnet)}",
            readable_bytes(short - 10 * epoch),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="the Reddit-shaped graph, at any scale")
    parser.add_argument("--bits", type=int, nargs="+", default=[32, 8, 4])
    arguments = parser.parse_args()
    os.environ.update(NO_KEPT_SET_UP)
    if reason := network.unavailable():
        sys.exit(reason)
    header = ["Exchange", "Epoch, loopback", "Epoch, own count", "Against CAGNET", "Set-up, loopback"]
    print_table(header, measure(arguments.graph, arguments.bits))


if __name__ == "__main__":
    main()
