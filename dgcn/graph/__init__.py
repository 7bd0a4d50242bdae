"""A graph spread over a grid, and the view of it that layers take."""

from dgcn.graph.graph import Graph, GraphView, in_torch_checkpoint, view_of
from dgcn.graph.stand_ins import EdgeWeights
from dgcn.graph.vertices import Vertices

__all__ = ["EdgeWeights", "Graph", "GraphView", "Vertices", "in_torch_checkpoint", "view_of"]
