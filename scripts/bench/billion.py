"""Store a synthetic graph of a billion entries in 4 GB, with a kill on the way, check it, and train an epoch on it.

    python -m scripts.bench.billion FOLDER [generate] [store] [check] [train] [--scale 2.15]

FOLDER needs about 21 GB at scale 1, and 2.15 passes 2³¹ entries. The graph is a block model with skewed degrees, each
edge listed once.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dgcn._util.units import readable_memory
from dgcn.partition import open_store
from scripts.bench.common import print_table, run_training
from scripts.bench.store import measure_partition

VERTICES, EDGES, FEATURES, CLASSES, HOMOPHILY = 4_000_000, 505_000_000, 16, 32, 0.75
BATCH = 1 << 20
STEPS = ("generate", "store", "check", "train")
CAP_BYTES = 4 * 10**9
CHECKED_ROWS = 2000


def generate(folder: Path, scale: float) -> None:
    """Vertex v is in class v mod CLASSES."""
    members, edges, random = int(VERTICES * scale) // CLASSES, int(EDGES * scale), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "labels.npy", np.arange(members * CLASSES) % CLASSES)
    with open(folder / "edges.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i4", "fortran_order": False, "shape": (edges, 2)})
        for start in range(0, edges, BATCH):
            count = min(BATCH, edges - start)
            draws = random.random((count, 2), np.float32)
            places = np.minimum((draws * (draws + 0.25) * (0.8 * members)).astype("<i4"), members - 1)
            classes = random.integers(0, CLASSES, (count, 2), np.uint8)
            inside = int(HOMOPHILY * count)
            classes[:inside, 1] = classes[:inside, 0]
            file.write(places * CLASSES + classes)


def store(folder: Path) -> Iterator[list[str]]:
    """The system refuses the command more than `CAP_BYTES`. It is killed once it has merged the edges and gone on."""
    files = "--edges", folder / "edges.npy", "--labels", folder / "labels.npy", "--random-features", FEATURES
    flags = *files, "--memory", "4G", "--out", folder / "store", "--overwrite"
    journal = folder / ".store.partial/steps/journal.json"

    def is_ordering_edges() -> bool:
        steps = json.loads(journal.read_bytes())["steps"] if journal.exists() else ()
        return "writing the features" in steps and time.time() - journal.stat().st_mtime > 5

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, limits[1]))
    for name, kill_when in (("store, until killed", is_ordering_edges), ("store, to the end", None)):
        seconds, peak = measure_partition(*flags, kill_when=kill_when)
        yield [name, f"{seconds:.0f} s", readable_memory(peak)]
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def check(folder: Path) -> str:
    """Every checksum, and some rows from all over the store against the edges as they were listed."""
    opened = open_store(folder / "store")
    opened.verify()
    size = opened.facts.num_vertices
    origins, rows = opened.read_vertices(0, size).origins, np.linspace(0, size - 1, CHECKED_ROWS, dtype=int)
    is_chosen, found = np.zeros(size, bool), []
    is_chosen[origins[rows]] = True
    with open(folder / "edges.npy", "rb") as file:
        np.lib.format.read_magic(file), np.lib.format.read_array_header_1_0(file)
        while len(pairs := np.fromfile(file, "<i4", 2 * BATCH).reshape(-1, 2)):
            found += [ends[is_chosen[ends[:, 0]] & (ends[:, 0] != ends[:, 1])] for ends in (pairs, pairs[:, ::-1])]
    listed = np.unique(np.concatenate(found), axis=0)
    for row in rows:
        expected = listed[slice(*np.searchsorted(listed[:, 0], [origins[row], origins[row] + 1])), 1]
        if not np.array_equal(np.sort(origins[opened.read_edges(row, row + 1).columns]), expected):
            sys.exit(f"error: row {row} is wrong")
    beyond = sum(opened.read_offsets(row, row)[0] >= 2**31 for row in rows)
    return f"{size:,} vertices, {opened.facts.num_edges:,} entries; {len(rows):,} rows right, {beyond} of them past 2³¹"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)} (all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies vertices and edges alike")
    arguments = parser.parse_args()
    folder, steps, rows = arguments.folder, arguments.steps or STEPS, []
    if not set(steps) <= set(STEPS):
        parser.error(f"the steps are {', '.join(STEPS)}")
    if "generate" in steps:
        generate(folder, arguments.scale)
    if "store" in steps:
        rows += store(folder)
    if "check" in steps:
        rows.append(["check", check(folder), ""])
    if "train" in steps:
        run = run_training("--graph", folder / "store", "--hidden", 16, "--epochs", 1, "--eval-every", 0)
        rows.append(["one epoch", f"loss {run.losses[0]:.4f}", readable_memory(max(run.summary["peak_memory_bytes"]))])
    if rows:
        print_table(["Step", "Result", "Peak memory"], rows)


if __name__ == "__main__":
    main()
