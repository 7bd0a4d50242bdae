"""What `distribute` returns: a PyG `Data` whose tensors are sharded."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.graph.fusing import CannotFuse, ShardedView, marked_view
from dgcn.graph.local import OWN_LOOPS, GraphView, LocalGraph
from dgcn.graph.vertices import check_kind
from dgcn.grid import Grid
from dgcn.sharded import Family, Rows, assembled, begin, from_local, rows_for, to_local
from dgcn.summa import MeanAggregation, Normalised, Operator, SparseStep, SumAggregation


@dataclass(eq=False)
class Placement:
    """How a graph lies on the ranks. Copies of a `Graph` share it."""

    grid: Grid
    family: Family
    extras: dict[str, Any]
    """Attributes that the graph has beside those of its `Data`, which come first."""
    view: ShardedView | None = None
    """A typed graph has none, since it has no fused products."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Placement:
        return self


class Graph:
    """A graph on a grid, from `dgcn.distribute`. It is also an instance of the PyG class that it was made from.

    Its tensors have the whole graph's shape and order, while each rank holds only its own rows. Fused layers also take
    the graph itself for `edge_index`, and then use its weights.

    Attributes:
        x, y, edge_index, edge_weight, edge_attr, train_mask, val_mask, test_mask: and all others, as in PyG.
        num_vertices, num_features, num_classes: classes are also the labels of a multi-label task, or the targets.
        origins: `torch.arange(num_vertices)`, sharded.
        grid: the one that it is spread over.
        kernel: its `description` names the back end in use.
        positive_class: of two classes, the one that the average precision is for.
    """

    _placement: Placement

    def shard(self, tensor: Tensor) -> Tensor:
        """A tensor with the same values, of which each rank keeps only its rows. Wrap it in a `Parameter` to learn it.

        Args:
            tensor: the same on all ranks, such as an embedding table. It lies with the vertices if it is as long.
        """
        family = self._placement.family
        begin(family, "shard", tensor)
        rows = rows_for(family, len(tensor))
        return from_local(to_local(tensor, rows).to(family.world.device, copy=True), rows)

    @overload
    def gather(self, values: Tensor) -> Tensor: ...

    @overload
    def gather(self, values: Tensor, *, to: int) -> Tensor | None: ...

    def gather(self, values: Tensor, *, to: int | None = None) -> Tensor | None:
        """A plain tensor with the same values, however large, and with no warning. Collective.

        Args:
            values: any tensor.
            to: the one rank that gets it, detached, while the others get None. By default all do, and it is
                differentiable.
        """
        family = self._placement.family
        world = family.world
        if to is not None and not 0 <= to < world.size:
            raise UsageError(f"there is no rank {to} to gather to: the job has {world.size}")
        begin(family, "gather" if to is None else f"gather to rank {to}", values)
        if to is None or not values.dim():
            return assembled(values, asked=True) if to in (None, world.rank) else None
        everything = torch.arange(len(values) * (world.rank == to), device=world.device)
        whole = to_local(values.detach(), Rows.of(family, len(values), everything)) if len(values) else values.cpu()
        return whole if world.rank == to else None

    def propagate(self, x: Tensor, aggr: Literal["sum", "mean", "gcn"] = "sum") -> Tensor:
        """Each vertex's aggregate of the rows of its sources, with the edges' weights. It holds no message for an edge.

        Args:
            x: a float32 or bfloat16 matrix with a row for each vertex. The result is differentiable in it.
            aggr: "sum"; "mean", which divides by the number of edges; or "gcn", the normalised sum of `GCNConv`.
        """
        view = sharded_view(self)
        operators: dict[str, Operator] = {
            "sum": SumAggregation(),
            "mean": MeanAggregation(True),
            "gcn": Normalised(own_loops=OWN_LOOPS[view.graph.form]),
        }
        if aggr not in operators:
            raise UsageError(f"aggr is 'sum', 'mean' or 'gcn', not {aggr!r}")
        if not isinstance(x, Tensor) or x.dim() != 2:
            raise UsageError("propagate takes a matrix with a row for each vertex")
        # A view of the features, since their own product is cached, and the caller may write to the result.
        return view.run(x[:], [SparseStep(view.flow, operators[aggr])], training=True)

    def prune(self, mask: Tensor) -> GraphView:
        """Edges with which a converted model returns only some rows, and skips what work it can. Keep and reuse them.

        Args:
            mask: a bool for each vertex. `model(x, graph.prune(mask))` equals `model(x, graph)[mask]`.
        """
        view = sharded_view(self)
        return replace(view, owner=self, pruning=view.graph.prune(own_mask(self, mask)).pruning)

    def begin_epoch(self, epoch: int) -> None:
        """Key dropout and rounding by the epoch rather than by all earlier calls, so that a resumed loop repeats them.

        Args:
            epoch: any number that differs from step to step.
        """
        self._placement.family.dropout_keys.seek(epoch)
        self._placement.family.wire.rounding.seek(epoch)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            extras = getattr(vars(self).get("_placement"), "extras", {})
            if name == "adj_t" and "origins" in extras:
                return self
            if name not in extras:
                raise AttributeError(f"the graph has no attribute {name!r}") from None
            return extras[name]

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds the `Data` that was distributed, and opens without dgcn."""
        plain: Any = copy.copy(self)
        del vars(plain)["_placement"]
        object.__setattr__(plain, "__class__", type(self).__bases__[-1])
        return copy.copy, (plain,)


Edges = Graph | LocalGraph | GraphView | Tensor
"""What a fused layer takes for `edge_index`."""


def sharded_view(edges: Any, edge_weight: Tensor | None = None) -> ShardedView:
    """From a graph, or from its own `edge_index` and `edge_weight`."""
    if isinstance(edges, Graph):
        _untyped_view(edges)
        edges, edge_weight = edges.edge_index, edges.edge_weight if edge_weight is None else edge_weight
    view = edges if isinstance(edges, ShardedView) else marked_view(edges, "edges")
    if view is None:
        raise CannotFuse(
            "a layer of dgcn.nn takes a graph from dgcn.distribute, or its edge_index unchanged; for other edges, use "
            "PyG's layer, which dgcn.wrap fuses whenever it can"
        )
    if edge_weight is None:
        return view
    if getattr(marked_view(edge_weight, "weights"), "graph", None) is not view.graph:
        raise CannotFuse(
            "a layer of dgcn.nn takes only the graph's own edge_weight, unchanged; for others, use PyG's layer"
        )
    return replace(view, weighted=True)


def _untyped_view(graph: Graph) -> ShardedView:
    check_kind(graph, Graph, "dgcn.distribute")
    if (view := graph._placement.view) is None:
        raise CannotFuse("this needs a graph with one type of vertices and edges, not a HeteroData")
    return view


def local_graph(graph: Graph) -> LocalGraph:
    return _untyped_view(graph).graph


def vertex_rows(graph: Graph) -> Rows:
    return _untyped_view(graph).vertices


def own_mask(graph: Graph, mask: Tensor) -> Tensor:
    """This rank's part of a mask over the vertices."""
    rows = vertex_rows(graph)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (rows.size,):
        found = f"{mask.dtype}{list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise UsageError(
            f"a mask has one bool for each of the {rows.size} vertices, and this is {found}; make one from indices "
            "with torch.isin(graph.origins, indices)"
        )
    begin(rows.family, "a mask", mask)
    return to_local(mask, rows).to(rows.family.world.device)
