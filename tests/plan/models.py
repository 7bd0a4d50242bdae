"""Models of a user's own."""

import torch
from torch import nn

from dgcn.nn import GCNConv, SAGEConv, SGConv


class HandWritten(nn.Module):
    """With batch statistics, torch's own random numbers, a layer of two hops, and a width that no flag names."""

    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first, self.norm = GCNConv(features, hidden), nn.BatchNorm1d(hidden)
        self.second, self.last = SAGEConv(hidden, 2 * hidden), SGConv(3 * hidden, classes, K=2)

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index)).relu()
        x = x + torch.randn_like(x)
        return self.last(torch.cat([x, self.second(x, edge_index).tanh()], 1), edge_index)


class Untraceable(nn.Module):
    def forward(self, x, edge_index):
        raise ValueError("too small a graph")
