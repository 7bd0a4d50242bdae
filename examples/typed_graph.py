"""`to_hetero` with lazy layers, on a synthetic typed graph. Without its dgcn lines it is plain PyG."""

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric import seed_everything
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv, to_hetero

import dgcn

seed_everything(0)
topics, fields = torch.randint(3, (150,)), torch.arange(60) % 3
data = HeteroData()
data["paper"].x, data["paper"].y = torch.randn(150, 4), topics
data["author"].x = F.one_hot(fields).float() + torch.randn(60, 3) / 2
papers = torch.arange(150).repeat(3)
data["author", "writes", "paper"].edge_index = torch.stack([3 * torch.randint(20, (450,)) + topics[papers], papers])
data["paper", "cites", "paper"].edge_index = torch.randint(150, (2, 400))
data = T.Compose([T.ToUndirected(), T.RandomNodeSplit(num_val=0, num_test=0.4)])(data)
grid = dgcn.start()
data = dgcn.distribute(data, grid)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv((-1, -1), 16), SAGEConv((-1, -1), 3)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


model = to_hetero(Net(), data.metadata())
with torch.no_grad():
    model(data.x_dict, data.edge_index_dict)  # gives the lazy layers their widths
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
papers = data["paper"]
for _ in range(10):
    optimizer.zero_grad()
    out = model(data.x_dict, data.edge_index_dict)["paper"]
    loss = F.cross_entropy(out[papers.train_mask], papers.y[papers.train_mask])
    loss.backward()
    optimizer.step()

correct = model(data.x_dict, data.edge_index_dict)["paper"].argmax(dim=-1) == papers.y
print(f"loss {loss:.4f}, test accuracy {correct[papers.test_mask].float().mean():.4f}")
