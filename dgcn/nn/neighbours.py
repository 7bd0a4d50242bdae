"""The graph as one layer sees it, and the operator that gives PyG's result for each kind of layer."""

from __future__ import annotations

from dataclasses import dataclass

from dgcn.errors import UsageError
from dgcn.graph.graph import Edges, EdgeWeights, Form, Graph, as_edges, as_hop
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.hop import Hop
from dgcn.summa.operators import Incoming, Mean, Operator, Scales, Sum, Symmetric


@dataclass(frozen=True)
class Neighbours:
    hop: Hop
    form: Form
    weighted: bool

    @classmethod
    def along(cls, hop: Hop, edges: Edges) -> Neighbours:
        return cls(hop, edges.graph.form, edges.weighted)

    def normalised(self, *, add_self_loops: bool, improved: bool = False) -> Operator:
        """PyG's `gcn_norm`. Without weights, an `edge_index` gets loops of weight 1 even if `improved`."""
        if not add_self_loops:
            return Symmetric(None, self._weighted(True))
        if self.form != "edge_index":
            return _MatrixSymmetric(2.0 if improved else 1.0, keeps_loops=self.form == "torch.sparse")
        return Symmetric(2.0 if improved and self._has_weights and self.weighted else 1.0, self._weighted(True))

    def aggregation(self, aggr: str, *, takes_weights: bool) -> Operator:
        """A layer with no `edge_weight` argument still sees the values of a torch sparse matrix."""
        weighted = self._weighted(takes_weights or self.form == "torch.sparse")
        if aggr != "mean":
            return Sum(weighted)
        return _WeightedMean(self.hop.local.adjacency) if weighted and self._has_weights else Mean()

    @property
    def _has_weights(self) -> bool:
        return self.hop.local.adjacency.uses_weights(Sum())

    def _weighted(self, wanted: bool) -> bool:
        # One spelling for a graph without weights, so that layers share its constant products.
        return (wanted and self.weighted) or not self._has_weights


AnyGraph = Graph | Edges | Neighbours


def as_neighbours(graph: AnyGraph, edge_weight: EdgeWeights | None = None) -> Neighbours:
    if isinstance(graph, Neighbours):
        return graph
    edges = as_edges(graph, edge_weight)
    if edges.pruning is not None:
        raise UsageError(
            "a pruned graph goes to a model of dgcn.nn, or one from dgcn.convert or dgcn.wrap, not a layer"
        )
    return Neighbours.along(as_hop(edges.graph), edges)


@dataclass(frozen=True)
class _MatrixSymmetric:
    """On a sparse matrix, the new loops are added to the old ones (torch) or replace them (torch-sparse)."""

    added_loop: float
    keeps_loops: bool
    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        loops = incoming.loops * self.keeps_loops + self.added_loop
        return Symmetric(None).scales(Incoming(incoming.edges, loops, loops))


@dataclass(frozen=True)
class _WeightedMean:
    """The weighted sum over the number of edges, not over their total weight."""

    adjacency: Adjacency
    weighted: bool = True

    def scales(self, incoming: Incoming) -> Scales:
        share = self.adjacency.scales(Mean()).left
        assert share is not None
        return Scales(share, None, share * incoming.loops)
