"""Layers, models, losses and metrics over a distributed graph."""

from dgcn.nn.conv import (
    APPNP,
    ARMAConv,
    ChebConv,
    DirGNNConv,
    GCN2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    LGConv,
    MixHopConv,
    SAGEConv,
    SGConv,
    SimpleConv,
    SSGConv,
    TAGConv,
)
from dgcn.nn.embedding import VertexEmbedding
from dgcn.nn.losses import Objective
from dgcn.nn.models import GCN, GCNII, GIN, APPNPNet, GraphSAGE
from dgcn.nn.objective import probabilities

__all__ = [
    "APPNP",
    "GCN",
    "GCNII",
    "GIN",
    "APPNPNet",
    "ARMAConv",
    "ChebConv",
    "DirGNNConv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "GraphSAGE",
    "LGConv",
    "MixHopConv",
    "Objective",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "SimpleConv",
    "TAGConv",
    "VertexEmbedding",
    "probabilities",
]
