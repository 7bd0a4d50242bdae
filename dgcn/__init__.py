"""Exact full-graph GCN training on a 2D process grid."""

__version__ = "0.1.0"
