"""Test accuracy with quantised activations, beside exact runs with the same seeds.

The recipe is Kipf and Welling's. Its input dropout means that both layers exchange quantised rows. Unknown flags go to
`dgcn.train`, and override it.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev

from dgcn.layout import GridShape
from scripts.bench.batch import run_batch
from scripts.bench.common import print_table

GRAPHS = {"Cora": "Cora", "CiteSeer": "CiteSeer", "amazon_photo": "{root}/gnn_benchmark/amazon_photo.npz"}
RECIPE = ["--hidden", 16, "--dropout", 0.5, "--input-dropout", 0.5, "--weight-decay", 5e-4]


def measure(name: str, options: argparse.Namespace, overrides: list[str]) -> list[str]:
    root, seeds, widths = options.root, options.seeds, (32, *options.bits)
    flags = ["--graph", GRAPHS[name].format(root=root), "--root", root, "--grid", options.grid, *RECIPE]
    flags += ["--epochs", options.epochs, "--eval-every", 5, *overrides]
    lines = [[*flags, "--activation-bits", bits, "--seed", seed] for bits in widths for seed in range(seeds)]
    points = [100 * run.summary["test_accuracy"] for run in run_batch(options.grid.size, lines)]
    exact, *quantised = (points[start : start + seeds] for start in range(0, len(points), seeds))
    cells = [name, str(options.grid).replace("x", "×"), f"{fmean(exact):.2f}"]
    for scores in quantised:
        changes = [score - paired for score, paired in zip(scores, exact, strict=True)]
        cells.append(f"{fmean(scores):.2f} ({fmean(changes):+.2f} ± {stdev(changes) / seeds**0.5:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("root", type=Path, help="the folder of small real graphs")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--grid", type=GridShape.parse, default="2x2")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 2])
    parser.add_argument("--seeds", type=int, default=10, help="at least 2")
    parser.add_argument("--epochs", type=int, default=100)
    options, overrides = parser.parse_known_args()
    rows = (measure(name, options, overrides) for name in options.graphs)
    print_table(["Graph", "Grid", "Exact", *(f"{bits} bits" for bits in options.bits)], rows)


if __name__ == "__main__":
    main()
