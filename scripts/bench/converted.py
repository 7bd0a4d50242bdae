"""The epoch time of converted PyG GCNs in a plain training loop, beside that of the command line.

Run it alone, or under a launcher.
"""

import argparse
import tempfile
import time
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


def time_loop(model: torch.nn.Module, graph: dgcn.Graph, edges: object, epochs: int) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seconds = []
    for _ in range(1 + epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        dgcn.loss(model(graph.x, edges), graph, graph.train_mask).backward()
        optimizer.step()
        graph.grid.world.barrier()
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
    options = parser.parse_args()
    with dgcn.start() as grid:
        graph = dgcn.distribute(options.store, grid)
        views = {"`graph`": graph, "`graph.prune(mask)`": graph.prune(graph.train_mask)}
        rows: dict[tuple[str, str], list[str]] = {}
        for hidden in options.hidden:
            command = time_command(grid, options.store, hidden, options.epochs)
            rows.setdefault(("`dgcn train`", ""), []).append(f"{command:.3f} s")
            models = {
                "PyG's `GCN`": GCN(graph.num_features, hidden, 2, graph.num_classes, dropout=0.5),
                "two `GCNConv`, by hand": HandWritten(graph.num_features, hidden, graph.num_classes),
            }
            for name, model in models.items():
                for view, edges in views.items():
                    seconds = time_loop(dgcn.wrap(model, grid), graph, edges, options.epochs)
                    rows.setdefault((name, view), []).append(f"{seconds:.3f} s ({seconds / command:.2f}×)")
        if grid.rank == 0:
            header = ["Model", "Called with", *(f"Hidden {hidden}" for hidden in options.hidden)]
            print_table(header, ([*key, *cells] for key, cells in rows.items()))


if __name__ == "__main__":
    main()
