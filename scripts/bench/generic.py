"""PyG's own layers on sharded tensors: their time beside PyG's on one rank, or each rank's memory on any grid.

    python -m scripts.bench.generic STORE
    mpirun -n 4 python -m scripts.bench.generic STORE --memory GATConv

Working memory is the peak resident size during three passes, less the size before the edges were first looked at.
"""

import argparse
import re
import time
from pathlib import Path

import torch
import torch_geometric.nn as pyg

import dgcn
from dgcn.comm import gather_json
from scripts.bench.common import print_table

WIDTH = 16
LAYERS = {
    "GCNConv": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda: pyg.SAGEConv(WIDTH, WIDTH, aggr="max"),
    "GATConv": lambda: pyg.GATConv(WIDTH, WIDTH // 2, heads=2),
}


def time_pass(layer: torch.nn.Module, x: torch.Tensor, edges: torch.Tensor) -> float:
    start = time.perf_counter()
    layer(x.clone().requires_grad_(), edges).square().sum().backward()
    return time.perf_counter() - start


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def compare_times(data: dgcn.Graph, x: torch.Tensor, turns: int) -> None:
    plain, rows = (data.gather(x), data.gather(data.edge_index)), []
    for name, make in LAYERS.items():
        layer = make()
        pairs = [(time_pass(layer, *plain), time_pass(layer, x, data.edge_index)) for _ in range(1 + turns)]
        theirs, ours = map(min, zip(*pairs[1:], strict=True))
        rows.append([f"`{name}`", f"{theirs:.2f} s", f"{ours:.2f} s ({ours / theirs:.2f}×)", f"{pairs[0][1]:.2f} s"])
    print_table(["Layer", "PyG", "Sharded", "Its first pass"], rows)


def measure_memory(data: dgcn.Graph, x: torch.Tensor, name: str) -> None:
    layer, world = LAYERS[name](), data.grid.world
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    for _ in range(3):
        sent = world.traffic.total
        time_pass(layer, x, data.edge_index)
    peaks, traffic = zip(*gather_json(world, [resident("VmHWM") - before, world.traffic.total - sent]), strict=True)
    if world.rank == 0:
        row = [f"`{name}`", data.grid.shape, f"{max(peaks) / 2**20:,.0f} MiB", f"{max(traffic) / 1e6:.1f} MB"]
        print_table(["Layer", "Grid", "Largest rank", "Sent in a pass"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--memory", choices=LAYERS)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with dgcn.start() as grid:
        data = dgcn.distribute(options.store, grid)
        x = data.x[:, :WIDTH].clone()
        if options.memory:
            measure_memory(data, x, options.memory)
        else:
            compare_times(data, x, options.turns)


if __name__ == "__main__":
    main()
