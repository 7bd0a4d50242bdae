"""Activation bytes per epoch under each vertex order, on four ranks at hidden 16."""

import argparse
from itertools import product
from pathlib import Path

from dgcn._util.units import readable_bytes
from scripts.bench.batch import run_batch
from scripts.bench.common import print_table

ORDERS = ("random", "community", "metis")
GRIDS = ("2x2", "4x1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder of small real graphs")
    root = parser.parse_args().root
    graphs = {
        "Cora": ["--graph", "Cora", "--root", root],
        "4elt": ["--graph", root / "metis/4elt.graph", "--random-features", 32, "--random-labels", 16],
    }
    cases = list(product(graphs, GRIDS, ORDERS))
    common = ["--hidden", 16, "--epochs", 1, "--eval-every", 0]
    runs = run_batch(4, [[*graphs[name], "--grid", grid, "--order", order, *common] for name, grid, order in cases])
    sent = {case: run.summary["epoch_bytes"]["activations"] for case, run in zip(cases, runs, strict=True)}

    def row(name: str, grid: str) -> list[str]:
        random, *others = (sent[name, grid, order] for order in ORDERS)
        shares = [f"{readable_bytes(size)} ({size / random:.1%})" for size in others]
        return [name, grid.replace("x", "×"), readable_bytes(random), *shares]

    print_table(["Graph", "Grid", *(f"`{order}`" for order in ORDERS)], (row(*case) for case in product(graphs, GRIDS)))


if __name__ == "__main__":
    main()
