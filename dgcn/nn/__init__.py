"""Layers, models, losses and metrics over a distributed graph."""

from dgcn.nn.gcn import GCN, GCNConv

__all__ = ["GCN", "GCNConv"]
