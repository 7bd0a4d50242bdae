"""A graph spread over a grid: whole in sharded tensors for scripts, and in a rank's own rows for the commands."""

from dgcn.graph.fusing import CannotFuse
from dgcn.graph.graph import Edges, Graph, local_graph, own_mask, sharded_view, vertex_rows
from dgcn.graph.local import GraphView, LocalGraph
from dgcn.graph.vertices import Vertices

__all__ = [
    "CannotFuse",
    "Edges",
    "Graph",
    "GraphView",
    "LocalGraph",
    "Vertices",
    "local_graph",
    "own_mask",
    "sharded_view",
    "vertex_rows",
]
