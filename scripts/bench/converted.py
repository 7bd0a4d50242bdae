"""The epoch time of wrapped PyG GCNs in an ordinary training loop, beside that of the command line.

Run it alone, or under a launcher.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from statistics import median

import torch
from torch.nn import functional
from torch_geometric.nn import GCN, GCNConv

import dgcn
from dgcn.train.config import parse_config
from dgcn.train.job import train
from scripts.bench.common import print_table


class HandWritten(torch.nn.Module):
    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, hidden), GCNConv(hidden, classes)

    def forward(self, x, edge_index):
        x = functional.dropout(self.conv1(x, edge_index).relu(), 0.5, self.training)
        return self.conv2(x, edge_index)


def time_loop(model: torch.nn.Module, data: dgcn.Graph, prunes: bool, epochs: int) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seconds, pruned = [], data.prune(data.train_mask) if prunes else None
    for _ in range(1 + epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        out = model(data.x, pruned) if prunes else model(data.x, data.edge_index)[data.train_mask]
        functional.cross_entropy(out, data.y[data.train_mask]).backward()
        optimizer.step()
        data.grid.world.barrier()
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def time_command(grid: dgcn.Grid, store: str, hidden: int, epochs: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--hidden {hidden} --epochs {epochs} --grid {grid.shape} --eval-every 0 --checkpoint-every 0 --quiet"
        config = parse_config(["--graph", store, *flags.split(), "--out", out])
        return train(grid.world, config).summary["epoch_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--hidden", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--epochs", type=int, default=7)
    parser.add_argument("--turns", type=int, default=3, help="each row keeps its best")
    options = parser.parse_args()
    with dgcn.start() as grid:
        data = dgcn.distribute(options.store, grid)
        rows: dict[tuple[str, str], list[str]] = {}
        for hidden in options.hidden:
            sizes = data.num_features, hidden, data.num_classes
            turns: dict[tuple[str, str], list[float]] = defaultdict(list)
            for _ in range(options.turns):
                turns["`dgcn train`", ""].append(time_command(grid, options.store, hidden, options.epochs))
                for name, model, prunes in (
                    ("PyG's `GCN`", GCN(*sizes[:2], 2, sizes[2], dropout=0.5), False),
                    ("PyG's `GCN`", GCN(*sizes[:2], 2, sizes[2], dropout=0.5), True),
                    ("two `GCNConv`, by hand", HandWritten(*sizes), False),
                ):
                    edges = "`data.prune(mask)`" if prunes else "`data.edge_index`"
                    turns[name, edges].append(time_loop(dgcn.wrap(model, grid), data, prunes, options.epochs))
            for key, seconds in turns.items():
                ratio = min(seconds) / min(turns["`dgcn train`", ""])
                rows.setdefault(key, []).append(f"{1000 * min(seconds):.1f} ms ({ratio:.2f}×)")
        if grid.rank == 0:
            header = ["Model", "Called with", *(f"Hidden {hidden}" for hidden in options.hidden)]
            print_table(header, ([*key, *cells] for key, cells in rows.items()))


if __name__ == "__main__":
    main()
