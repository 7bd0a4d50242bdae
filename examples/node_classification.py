"""Attention and batch norm with early stopping, on a synthetic graph. Without its dgcn lines it is plain PyG."""

import copy

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv
from torch_geometric.utils import stochastic_blockmodel_graph

import dgcn

seed_everything(0)
edge_index, y = stochastic_blockmodel_graph([75] * 4, 0.01 + 0.05 * torch.eye(4)), torch.arange(300) // 75
data = Data(F.one_hot(y, 8) + torch.randn(300, 8), edge_index, torch.rand(edge_index.size(1), 2), y)
data = T.RandomNodeSplit(num_val=0.2, num_test=0.2)(data)
grid = dgcn.start()
data = dgcn.distribute(data, grid)
train_idx = data.train_mask.nonzero().view(-1)


class Net(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.attention = GATConv(features, 8, heads=2, edge_dim=2, bias=False)
        self.norm = torch.nn.BatchNorm1d(16)
        self.conv = GCNConv(16, classes)
        self.skip = torch.nn.Linear(features, classes)

    def forward(self, data):
        h = F.elu(self.norm(self.attention(data.x, data.edge_index, data.edge_attr)))
        return F.log_softmax(self.conv(h, data.edge_index) + self.skip(data.x), dim=1)


@torch.no_grad()
def accuracy(mask):
    model.eval()
    return int((model(data).argmax(dim=1)[mask] == data.y[mask]).sum()) / int(mask.sum())


model = Net(data.num_features, int(data.y.max()) + 1)
model = dgcn.wrap(model, grid)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
best, best_epoch = 0, 0
for epoch in range(1, 16):
    model.train()
    optimizer.zero_grad()
    loss = F.nll_loss(model(data)[train_idx], data.y[train_idx])
    (loss + 1e-3 * model.skip.weight.square().sum()).backward()
    optimizer.step()
    score = accuracy(data.val_mask)
    if score > best:
        best, best_epoch, weights = score, epoch, copy.deepcopy(model.state_dict())
    elif epoch - best_epoch >= 4:
        break
model.load_state_dict(weights)
print(f"epochs {epoch}, loss {loss:.4f}, validation {best:.4f}, test {accuracy(data.test_mask):.4f}")
