"""PyG's graph autoencoder with edge dropout, on a synthetic graph. Without its dgcn lines it is plain PyG.

PyG's negative sampling and scores go through NumPy, so dgcn warns that it assembles their operands.
"""

import torch
import torch_geometric.transforms as T
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import GAE, GCNConv
from torch_geometric.utils import dropout_edge, stochastic_blockmodel_graph

import dgcn

seed_everything(0)
edge_index = stochastic_blockmodel_graph([40] * 5, 0.01 + 0.3 * torch.eye(5))
split = T.RandomLinkSplit(0, 0.2, is_undirected=True, split_labels=True, add_negative_train_samples=False)
data, _, test = split(Data(x=torch.eye(200), edge_index=edge_index))
grid = dgcn.start()
data = dgcn.distribute(data, grid)


class Encoder(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, 16), GCNConv(16, 8)

    def forward(self, x, edge_index):
        fewer, _ = dropout_edge(edge_index, p=0.2, training=self.training)
        return self.conv2(self.conv1(x, edge_index).relu(), fewer)


model = GAE(Encoder(data.num_features))
model = dgcn.wrap(model, grid)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(15):
    optimizer.zero_grad()
    loss = model.recon_loss(model.encode(data.x, data.edge_index), data.edge_index)
    loss.backward()
    optimizer.step()

z = model.eval().encode(data.x, data.edge_index)
auc, precision = model.test(z, test.pos_edge_label_index, test.neg_edge_label_index)
print(f"loss {loss:.4f}, ROC AUC {auc:.4f}, average precision {precision:.4f}")
