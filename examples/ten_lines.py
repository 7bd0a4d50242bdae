"""Run as `python ten_lines.py`, as `mpirun -n 4 python ten_lines.py`, or with `%run ten_lines.py` in a notebook."""

import torch
from torch_geometric.datasets import KarateClub
from torch_geometric.nn.models import GCN

import dgcn

torch.manual_seed(0)
grid = dgcn.start()
graph = dgcn.distribute(KarateClub()[0], grid)
model = dgcn.wrap(GCN(graph.num_features, 16, 2, graph.num_classes, dropout=0.5), grid, reducer="dense")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    dgcn.loss(model(graph.x, graph), graph, graph.train_mask).backward()
    optimizer.step()
print(f"rank {grid.rank}: accuracy {dgcn.score(model.eval()(graph.x, graph), graph, ~graph.train_mask):.3f}")
