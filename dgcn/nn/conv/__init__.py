"""Graph layers with the names, arguments and state-dict keys of `torch_geometric.nn`."""

from dgcn.nn.conv.appnp import APPNP
from dgcn.nn.conv.gcn import GCNConv
from dgcn.nn.conv.gcn2 import GCN2Conv
from dgcn.nn.conv.gin import GINConv
from dgcn.nn.conv.graph_conv import GraphConv
from dgcn.nn.conv.sage import SAGEConv
from dgcn.nn.conv.sg import SGConv

__all__ = ["APPNP", "GCN2Conv", "GCNConv", "GINConv", "GraphConv", "SAGEConv", "SGConv"]
