"""Models as users write them."""

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, MessagePassing, SAGEConv


class Gated(MessagePassing):
    """No fused layer passes these messages."""

    def __init__(self, width):
        super().__init__(aggr="mean")
        self.gate = nn.Linear(2 * width, width)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(torch.cat([x_i, x_j], 1)).sigmoid() * x_j


class Net(nn.Module):
    def __init__(self, in_channels, out_channels, hidden_channels=12, dropout=0.0, gain=1.0):
        super().__init__()
        self.first, self.norm = GCNConv(in_channels, hidden_channels), nn.BatchNorm1d(hidden_channels)
        self.gated, self.decoder = Gated(hidden_channels), nn.Linear(hidden_channels, out_channels)
        self.unused = nn.Linear(2, 2)
        self.dropout, self.gain = dropout, gain

    def embed(self, x, edge_index, edge_weight=None):
        x = self.norm(self.first(x, edge_index, edge_weight)).relu()
        return x + self.gain * self.gated(functional.dropout(x, self.dropout, self.training), edge_index)

    def forward(self, x, edge_index, edge_weight=None):
        return self.decoder(self.embed(x, edge_index, edge_weight))


class Lazy(nn.Module):
    """Takes the whole `Data`, as PyG's introduction does, and draws from torch's generator."""

    def __init__(self, num_classes):
        super().__init__()
        self.convs = nn.ModuleList([GCNConv(-1, 8, cached=True), SAGEConv(-1, 8), GATConv(-1, num_classes)])

    def forward(self, data):
        for conv in self.convs[:-1]:
            data.x = conv(data.x, data.edge_index).relu() * (1 + self.training * torch.rand(8))
        return self.convs[-1](data.x, data.edge_index).log_softmax(1)


class Table(nn.Module):
    def __init__(self, num_nodes, out_channels):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(num_nodes, 4), GCNConv(4, out_channels)

    def forward(self, x, edge_index):
        return self.conv(self.embedding.weight, edge_index)


class Sized(nn.Module):
    def __init__(self, in_features, width):
        super().__init__()
        self.lin = nn.Linear(in_features, width)

    def forward(self, x):
        return self.lin(x).squeeze(1)


class Edgy(Sized):
    def forward(self, x, edge_index, edge_attr):
        return self.lin(x)


class Pooled(Sized):
    def forward(self, x):
        return self.lin(x).mean(0, keepdim=True)
