"""Graph layers with the names, arguments and state-dict keys of `torch_geometric.nn`."""

from dgcn.nn.conv.appnp import APPNP
from dgcn.nn.conv.arma import ARMAConv
from dgcn.nn.conv.cheb import ChebConv
from dgcn.nn.conv.directed import DirGNNConv
from dgcn.nn.conv.gat import GATConv, GATv2Conv
from dgcn.nn.conv.gcn import GCNConv
from dgcn.nn.conv.gcn2 import GCN2Conv
from dgcn.nn.conv.gin import GINConv
from dgcn.nn.conv.graph_conv import GraphConv
from dgcn.nn.conv.light import LGConv
from dgcn.nn.conv.mixhop import MixHopConv
from dgcn.nn.conv.sage import SAGEConv
from dgcn.nn.conv.sg import SGConv
from dgcn.nn.conv.simple import SimpleConv
from dgcn.nn.conv.ssg import SSGConv
from dgcn.nn.conv.tag import TAGConv
from dgcn.nn.conv.transformer import TransformerConv

__all__ = [
    "APPNP",
    "ARMAConv",
    "ChebConv",
    "DirGNNConv",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "LGConv",
    "MixHopConv",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "SimpleConv",
    "TAGConv",
    "TransformerConv",
]
