"""The bytes that all ranks send for one layer, forward and backward, on every grid of this many ranks.

mpirun -n 4 python -m scripts.bench.attention_traffic STORE
"""

import argparse

import dgcn
from dgcn.comm import gather_json
from dgcn.layout import GridShape
from scripts.bench.common import print_table


def bytes_of(layer: dgcn.nn.GCNConv, graph: dgcn.Graph, width: int) -> int:
    """Of the second pass, since the first also plans."""
    world, x = graph.grid.world, graph.x[:, :width].clone().requires_grad_()
    for _ in range(2):
        before = world.traffic.sent["activations"]
        layer(x, graph).sum().backward()
    return sum(gather_json(world, world.traffic.sent["activations"] - before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--heads", type=int, default=4)
    args = parser.parse_args()
    kinds, rows = (dgcn.nn.GATConv, dgcn.nn.GATv2Conv, dgcn.nn.TransformerConv), []
    with dgcn.start() as grid:
        for shape in GridShape.all_for(grid.world_size):
            graph = dgcn.distribute(args.store, dgcn.Grid(grid.world, shape))
            gcn = bytes_of(dgcn.nn.GCNConv(args.width, args.width), graph, args.width)
            sent = [
                bytes_of(kind(args.width, args.width // args.heads, args.heads), graph, args.width) for kind in kinds
            ]
            rows.append([shape, f"{gcn / 1e6:.1f} MB", *(f"{each / gcn:.2f}×" for each in sent)])
        if grid.rank == 0:
            print_table(["Grid", "`GCNConv`", *(f"`{kind.__name__}`" for kind in kinds)], rows)


if __name__ == "__main__":
    main()
