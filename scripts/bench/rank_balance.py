"""Rank 0's peak memory beside the other ranks', and what all ranks read of the store, through the life of a run.

    python -m scripts.bench.rank_balance FOLDER [--ranks 4 8 16 32] [--vertices 1000000]
    python -m scripts.bench.rank_balance FOLDER --classes 5000 --vertices 100000 --ranks 1

The graph is synthetic and directed, with a self-loop on every vertex and text for ids. It fails if rank 0 needs more
than a tenth and 32 MiB above the median of the others, or if the ranks read twice the store.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dgcn._util.units import readable_memory
from scripts.bench.common import NO_KEPT_SET_UP, print_table

DEGREE, FEATURES = 8, 16
# This reducer keeps three copies of the model on each rank.
TRAINING = "--hidden 16 --layers 3 --reducer sketch --optimizer sgd --momentum 0.9 --double-buffer --checkpoint-every 1"

_RANK = """
import atexit, json, resource, runpy, sys
from dgcn.partition import chunks
read, plain = [0], chunks.read_into
def counted(file, array):
    read[0] += array.nbytes
    plain(file, array)
chunks.read_into = counted
atexit.register(lambda: print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, read[0]])))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def write_graph(folder: Path, vertices: int, classes: int) -> None:
    random = np.random.default_rng(0)
    ids = pa.array(np.char.add("vertex-", np.arange(vertices).astype(str)))
    ends = np.concatenate(
        [random.integers(0, vertices, (2, DEGREE * vertices)), np.tile(np.arange(vertices), (2, 1))], 1
    )
    pyarrow.parquet.write_table(
        pa.table({"source": ids.take(ends[0]), "target": ids.take(ends[1])}), folder / "e.parquet"
    )
    columns = {f"x{column}": random.standard_normal(vertices, np.float32) for column in range(FEATURES)}
    table = pa.table({"id": ids, **columns, "label": random.integers(0, classes, vertices)})
    pyarrow.parquet.write_table(table, folder / "v.parquet")


def run_ranks(ranks: int, module: str, *flags: object) -> tuple[list[int], int]:
    """Each rank's peak resident bytes, and the bytes that all have read from stores."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command = [sys.executable, "-c", _RANK, module, *map(str, flags), "--quiet", "--timeout", "900", "--device", "cpu"]
    environments = ({**os.environ, **meeting, "RANK": str(rank)} for rank in range(ranks))
    processes = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE) for each in environments]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"error: {module} failed")
    peaks, reads = zip(*map(json.loads, outputs), strict=True)
    return list(peaks), sum(reads)


def commands(folder: Path, store: Path, ranks: int, flags: list[str]) -> Iterator[tuple[str, int, list[object]]]:
    run, tuned = folder / "run", folder / "tuned"
    for path in (run, tuned):
        shutil.rmtree(path, ignore_errors=True)
    training = ["dgcn.train", "--graph", store, *TRAINING.split(), *flags]
    predicting = ["dgcn.predict", "--run", run, "--overwrite"]
    yield "train", ranks, [*training, "--epochs", 2, "--out", run]
    yield "resume", ranks, [*training, "--epochs", 3, "--out", run, "--resume"]
    yield "predict", ranks, [*predicting, "--out", folder / "one.npy"]
    if ranks > 1:
        yield "predict --parts", ranks, [*predicting, "--out", folder / "parts.parquet", "--parts"]
        yield "--init-from", ranks, [*training, "--epochs", 1, "--out", tuned, "--init-from", run]
        yield "resume on fewer", ranks - 2, [*training, "--epochs", 4, "--out", run, "--resume"]


def main() -> int:
    os.environ.update(NO_KEPT_SET_UP)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--vertices", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    folder = arguments.folder
    store, misses = folder / f"store-{arguments.vertices}-{arguments.classes}", []
    if not store.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_graph(folder, arguments.vertices, arguments.classes)
        files = "--edges", folder / "e.parquet", "--features", folder / "v.parquet", "--label-column", "label"
        reading = "--directed", "--task", "multiclass", "--out", store, "--quiet"
        subprocess.run([sys.executable, "-m", "dgcn.partition", *files, *reading], check=True)
        os.execv(sys.executable, sys.orig_argv)  # A child's peak starts from its parent's.
    stored = sum(file.stat().st_size for file in store.iterdir())

    def row(name: str, ranks: int, command: list) -> list[object]:
        (first, *others), read = run_ranks(ranks, *command)
        usual = median(others or [first])
        misses.append(first > 1.1 * usual + (32 << 20) or read >= 2 * stored)
        return [
            name,
            ranks,
            *map(readable_memory, (first, usual)),
            f"{read / stored:.2f}",
            "no" if misses[-1] else "yes",
        ]

    rows = (row(*each) for ranks in arguments.ranks for each in commands(folder, store, ranks, flags))
    print_table(["Step", "Ranks", "Rank 0", "The others", "Stores read", "Within the limits"], rows)
    return int(any(misses))


if __name__ == "__main__":
    sys.exit(main())
