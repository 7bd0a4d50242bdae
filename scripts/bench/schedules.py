"""Bytes and seconds per epoch of both SUMMA schedules, beside the closed-form byte counts."""

import argparse
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from dgcn._util.units import readable_bytes, readable_seconds
from scripts.bench.common import print_table, run_training

KINDS = ("adjacency", "activations", "gradients")


def classic_bytes(side: int, vertices: int, edges: int, widths: Sequence[int], weighted: bool) -> dict[str, float]:
    """What all ranks send in one training step. `widths` runs from the features to the classes.

    Exact if the grid's side divides the vertices evenly or divides every layer's input width.
    """
    peers, layers = side - 1, list(pairwise(widths))
    blocks = (8 if weighted else 4) * edges + 8 * side * (vertices + side)
    forward = sum(2 * inputs for inputs, _ in layers)
    backward = sum(3 * outputs + inputs + inputs / side for inputs, outputs in layers) - widths[1]
    softmax = 4
    return {
        "adjacency": 2 * len(layers) * peers * blocks,
        "activations": 4 * peers * vertices * (forward + backward + softmax),
        "gradients": _gradient_bytes(side, widths),
    }


def stationary_bytes(side: int, vertices: int, widths: Sequence[int]) -> dict[str, float]:
    """An upper bound without input dropout, which a complete graph reaches when all its vertices train."""
    narrower = sum(map(min, pairwise(widths[1:])))
    return {
        "adjacency": 0,
        "activations": 16 * (side - 1) * vertices * narrower,
        "gradients": _gradient_bytes(side, widths),
    }


def _gradient_bytes(side: int, widths: Sequence[int]) -> int:
    """A ring all-reduce of the weights, the biases and the loss."""
    return 8 * (side**2 - 1) * (1 + sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths)))


def measure(graph: str, ranks: Sequence[int], hidden: int, epochs: int) -> Iterator[list[object]]:
    for size in ranks:
        side = math.isqrt(size)
        for schedule in ("classic", "stationary"):
            flags = ["--graph", graph, "--nproc", size, "--grid", f"{side}x{side}", "--schedule", schedule]
            run = run_training(*flags, "--hidden", hidden, "--epochs", epochs, "--eval-every", 0)
            facts, sent = run.summary["graph"], run.summary["epoch_bytes"]
            widths = [facts["num_features"], hidden, facts["num_classes"]]
            if schedule == "classic":
                weighted = facts["weights"] != "none"
                counts = classic_bytes(side, facts["num_vertices"], facts["num_edges"], widths, weighted)
            else:
                counts = stationary_bytes(side, facts["num_vertices"], widths)
            cells = [f"{readable_bytes(sent[kind])} ({readable_bytes(counts[kind])})" for kind in KINDS]
            total, seconds = readable_bytes(sum(sent.values())), readable_seconds(run.epoch_seconds)
            yield [f"{side}×{side}", f"`{schedule}`", *cells, total, seconds, f"{run.losses[-1]:.6f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="as for --graph")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 9], help="square numbers")
    parser.add_argument("--hidden", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    header = ["Grid", "Schedule", *map(str.capitalize, KINDS), "All bytes", "Epoch", "Last loss"]
    print_table(header, measure(arguments.graph, arguments.ranks, arguments.hidden, arguments.epochs))


if __name__ == "__main__":
    main()
