"""What a `Data` and a store have in common on their way to a `Graph`."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from dgcn.graph.fusing import ShardedView, mark
from dgcn.graph.graph import Graph, Placement
from dgcn.graph.local import LocalGraph
from dgcn.sharded import Family, Part, Rows, ShardedTensor, history_of, wrap


class Attributes(SimpleNamespace):
    """Stands for PyG's `Data` where PyG is not installed."""

    def __copy__(self) -> Attributes:
        return type(self)(**vars(self))


def family_of(local: LocalGraph, assemble_limit: int) -> tuple[Family, Rows]:
    """The family of a graph's tensors, and the layout of its vertices."""
    family = Family(ShardedTensor, local.grid.world, local.wire, local.dropout_keys, assemble_limit)
    size = local.facts.num_vertices
    family.homes[size], family.elements = Rows.of(family, size, local.origins), size + local.facts.num_edges
    return family, family.homes[size]


def named(name: str, part: Part) -> Tensor:
    assert part.rows is not None
    return wrap(part.rows.family, part, history_of(name))


def as_graph(data: Any, placement: Placement, **members: Any) -> Graph:
    """Turn `data` into a `Graph` that is still of its own class."""
    kind: Any = type(data)
    object.__setattr__(data, "__class__", type(kind)(kind.__name__, (Graph, kind), members))
    vars(data)["_placement"] = placement
    return data


def fused_graph(data: Any, local: LocalGraph, vertices: Rows, edges: Any, weights: Tensor | None) -> Graph:
    """`data` as a graph whose `edges` and `weights` fused layers recognise."""
    extras = {
        "grid": local.grid,
        "kernel": local.kernel,
        "origins": named("origins", Part(local.origins.clone(), vertices)),
        "num_vertices": vertices.size,
        "num_classes": local.facts.num_classes,
        "positive_class": local.positive_class,
    }
    placement, is_matrix = Placement(local.grid, vertices.family, extras), local.form != "edge_index"
    # Layers take `graph.edge_index` in whichever form the edges came.
    graph = as_graph(data, placement, **({"edge_index": _MATRIX} if is_matrix and "adj_t" in data else {}))
    placement.view = view = ShardedView(local, local.adj_t.flow, vertices=vertices, owner=graph)
    if edges is not None:
        mark(edges, replace(view, weighted=is_matrix), "edges")
    if weights is not None:
        mark(weights, view, "weights")
    return graph


_MATRIX = property(
    lambda graph: graph["edge_index" if "edge_index" in graph else "adj_t"],
    lambda graph, edges: graph.__setitem__("edge_index", edges),
)
