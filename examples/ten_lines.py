"""Run as `python ten_lines.py`, as `mpirun -n 4 python ten_lines.py`, or with `%run ten_lines.py` in a notebook."""

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub
from torch_geometric.nn.models import GCN

import dgcn

torch.manual_seed(0)
grid = dgcn.start()
data = dgcn.distribute(KarateClub()[0], grid)
model = dgcn.wrap(GCN(data.num_features, 16, 2, 4, dropout=0.5), grid)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()
correct = model.eval()(data.x, data.edge_index).argmax(1) == data.y
print(f"accuracy {correct[~data.train_mask].float().mean():.3f}")
