"""Layers, models, losses and metrics over a distributed graph."""

from dgcn.nn.attention_models import GAT, GraphTransformer
from dgcn.nn.conv import (
    APPNP,
    ARMAConv,
    ChebConv,
    DirGNNConv,
    GATConv,
    GATv2Conv,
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
    TransformerConv,
)
from dgcn.nn.embedding import VertexEmbedding
from dgcn.nn.links import Links, PerceptronDecoder
from dgcn.nn.losses import Objective
from dgcn.nn.models import GCN, GCNII, GIN, APPNPNet, GraphSAGE, LightGCN
from dgcn.nn.objective import probabilities

__all__ = [
    "APPNP",
    "GAT",
    "GCN",
    "GCNII",
    "GIN",
    "APPNPNet",
    "ARMAConv",
    "ChebConv",
    "DirGNNConv",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "GraphSAGE",
    "GraphTransformer",
    "LGConv",
    "LightGCN",
    "Links",
    "MixHopConv",
    "Objective",
    "PerceptronDecoder",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "SimpleConv",
    "TAGConv",
    "TransformerConv",
    "VertexEmbedding",
    "probabilities",
]
