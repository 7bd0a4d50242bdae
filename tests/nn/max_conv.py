"""A layer that is no sparse product, written on the two primitives alone."""

from torch import nn

from dgcn.nn.layer import view_of


class MaxConv(nn.Module):
    """PyG's `SAGEConv(aggr="max")`: x'ᵢ = W_l·max(xⱼ) + b + W_r·xᵢ, over the edges j → i."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin_l = nn.Linear(in_channels, out_channels)
        self.lin_r = nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x, edge_index):
        view = view_of(edge_index)
        entries = view.entries()
        messages = entries.sources.gather(x)
        largest = entries.destinations.reduce(messages, "max", entries.multiplicities)
        return self.lin_l(largest) + self.lin_r(view.flow.keep(x))
