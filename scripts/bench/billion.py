"""Store a synthetic graph of a billion entries under --memory 4G, and train an epoch on it.

    python -m scripts.bench.billion FOLDER [generate] [store] [train] [--scale 0.01]

FOLDER needs about 21 GB. The graph is a block model with skewed degrees, each edge listed once.
"""

import argparse
from pathlib import Path

import numpy as np

from dgcn._util.units import readable_memory
from dgcn.partition import open_store
from scripts.bench.common import print_table, run_training
from scripts.bench.store import measure_partition

VERTICES, EDGES, FEATURES, CLASSES, HOMOPHILY = 4_000_000, 505_000_000, 16, 32, 0.75
BATCH = 1 << 20
STEPS = ("generate", "store", "train")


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
        files = "--edges", folder / "edges.npy", "--labels", folder / "labels.npy", "--random-features", FEATURES
        _, peak = measure_partition(*files, "--memory", "4G", "--out", folder / "store", "--overwrite")
        facts = open_store(folder / "store").facts
        rows.append(["store", f"{facts.num_vertices:,} vertices, {facts.num_edges:,} entries", readable_memory(peak)])
    if "train" in steps:
        run = run_training("--graph", folder / "store", "--hidden", 16, "--epochs", 1, "--eval-every", 0)
        rows.append(["one epoch", f"loss {run.losses[0]:.4f}", readable_memory(max(run.summary["peak_memory_bytes"]))])
    if rows:
        print_table(["Step", "Result", "Peak memory"], rows)


if __name__ == "__main__":
    main()
