"""Layers, models, losses and metrics over a distributed graph."""

from dgcn.nn.conv import APPNP, GCN2Conv, GCNConv, GINConv, GraphConv, SAGEConv, SGConv
from dgcn.nn.embedding import VertexEmbedding
from dgcn.nn.models import GCN, GCNII, GIN, APPNPNet, GraphSAGE
from dgcn.nn.objective import Objective, probabilities

__all__ = [
    "APPNP",
    "GCN",
    "GCNII",
    "GIN",
    "APPNPNet",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "GraphSAGE",
    "Objective",
    "SAGEConv",
    "SGConv",
    "VertexEmbedding",
    "probabilities",
]
