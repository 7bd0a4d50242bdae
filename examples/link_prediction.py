"""A dot-product decoder with fresh negatives, on a synthetic graph. Without its dgcn lines it is plain PyG."""

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import stochastic_blockmodel_graph

import dgcn

seed_everything(0)
edge_index = stochastic_blockmodel_graph([40] * 5, 0.01 + 0.3 * torch.eye(5))
data = Data(x=torch.randn(200, 8), edge_index=edge_index)
train, _, test = T.RandomLinkSplit(0, 0.2, is_undirected=True, add_negative_train_samples=False)(data)
grid = dgcn.start()
train, test = dgcn.distribute(train, grid), dgcn.distribute(test, grid)

embedding = torch.nn.Embedding(data.num_nodes, 8)
model = GraphSAGE(8, 16, num_layers=2)
model = dgcn.wrap(model, grid)
optimizer = torch.optim.Adam([*model.parameters(), *embedding.parameters()], lr=0.02)


def decode(z, pairs):
    return (z[pairs[0]] * z[pairs[1]]).sum(dim=-1)


for _ in range(15):
    optimizer.zero_grad()
    z = model(train.x + embedding.weight, train.edge_index)
    negatives = torch.randint(train.num_nodes, train.edge_label_index.shape)
    scores = decode(z, torch.cat([train.edge_label_index, negatives], dim=1))
    loss = F.binary_cross_entropy_with_logits(scores, torch.cat([train.edge_label, 0 * train.edge_label]))
    loss.backward()
    optimizer.step()

with torch.no_grad():
    scores = decode(model(test.x + embedding.weight, test.edge_index), test.edge_label_index)
    threshold = scores[test.edge_label == 0].topk(100).values[-1]
    print(f"loss {loss:.4f}, Hits@100 {(scores[test.edge_label == 1] > threshold).float().mean():.4f}")
