"""Models that the commands do not have."""

import torch
from torch import nn

from dgcn.nn import GCNConv, SAGEConv, SGConv
from dgcn.nn.layer import view_of
from dgcn.nn.norms import make_norms


class HandWritten(nn.Module):
    """With batch statistics, torch's own random numbers, a layer of two hops, and a width that no flag names."""

    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first, self.norm = GCNConv(features, hidden), make_norms("batch", hidden, 1)[0]
        self.second, self.last = SAGEConv(hidden, 2 * hidden), SGConv(3 * hidden, classes, K=2)

    def forward(self, x, edge_index):
        view = view_of(edge_index, pruned=True)
        (whole,) = view.layers(1)
        x = self.norm(self.first(x, whole), view).relu()
        x = x + torch.randn_like(x)
        return view.wanted(self.last(torch.cat([x, self.second(x, whole).tanh()], 1), whole))


class Untraceable(nn.Module):
    def forward(self, x, edge_index):
        raise ValueError("too small a graph")
