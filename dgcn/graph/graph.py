"""A graph spread over a grid, as one rank sees it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor

from dgcn._util.choices import ACTIVATION_BITS
from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.graph.vertices import Vertices
from dgcn.kernels.noise import KeyStream
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.hop import Hop, Slice
from dgcn.summa.selection import select_rows
from dgcn.summa.wire import Wire

if TYPE_CHECKING:
    from dgcn.grid import Grid
    from dgcn.partition.source import GraphSource

Form = Literal["edge_index", "torch.sparse", "SparseTensor"]
"""How the edges were given. PyG's layers treat self-loops and weights differently in each, and so do these."""


class _NoSuchAttribute(UsageError, AttributeError):
    pass


class _NotATensor:
    """Explains itself where code that was written for `edge_index` looks inside."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """It is already on its rank's device."""
        return self

    def __getitem__(self, index: Any) -> NoReturn:
        raise _not_a_tensor("indexing")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name == "num_nodes":
                raise _NoSuchAttribute("for num_nodes, use len(graph.x) on this rank, or graph.num_vertices for all")
            if not name.startswith("_") and hasattr(Tensor, name):
                raise _NoSuchAttribute(*_not_a_tensor(name).args)
            raise AttributeError(f"a dgcn {type(self).__name__} has no attribute {name!r}")

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise _not_a_tensor(getattr(function, "__name__", "this operation"))


def _not_a_tensor(operation: str) -> UsageError:
    return UsageError(f"cannot distribute {operation} on the edges: no rank has them all, so only layers can take them")


class Graph(Vertices, _NotATensor):
    """This rank's slice of the vertices and its block of the adjacency. Layers take it in place of `edge_index`.

    `x`, `y` and the masks have one row per vertex of the slice, and `origins` holds each row's index in the original
    graph. Building a graph is collective.
    """

    def __init__(
        self,
        grid: Grid,
        source: GraphSource,
        *,
        split: int = 0,
        seed: int = 0,
        kernel: str = "auto",
        dtype: torch.dtype = torch.float32,
        activation_bits: int = 32,
        overlap: bool = True,
        keep_features: bool = True,
        form: Form = "edge_index",
    ) -> None:
        super().__init__(grid, source, split, kernel, dtype)
        self.form = form
        span = self.positions
        with together(grid.world):
            if activation_bits not in ACTIVATION_BITS:
                raise UsageError(f"activations travel in 32, 16, 8, 4 or 2 bits, not {activation_bits}")
            edges = source.read_edges(span.start, span.stop)
        with grid.timer.phase("delivering the adjacency"):
            adjacency = Adjacency(grid, self.layout, self.kernel, self.facts, edges, self.communities)
        del edges
        with together(grid.world):
            features = torch.from_numpy(source.read_features(span.start, span.stop)).to(grid.device, dtype)

        wire = Wire(self.kernel, grid.timer, KeyStream(seed, f"rounding {grid.rank}"), overlap, activation_bits)
        self._local = Slice(grid, adjacency, wire, features, self.origins, KeyStream(seed, "dropout"), keep_features)
        self._whole = Hop(self._local)

    @property
    def x(self) -> Tensor:
        return self._local.features

    @x.setter
    def x(self, features: Tensor) -> None:
        self._local.features = features

    @property
    def num_features(self) -> int:
        return self.x.shape[1]

    num_node_features = num_features

    @property
    def num_vertices(self) -> int:
        """Of the whole graph."""
        return self.facts.num_vertices

    @property
    def num_classes(self) -> int:
        """Classes, labels of a multi-label task, or regression targets."""
        return self.facts.num_classes

    @property
    def edge_index(self) -> Edges:
        """As in PyG, layers that take this use the edge weights only if they also get `edge_weight`."""
        return Edges(self).edge_index

    @property
    def edge_weight(self) -> EdgeWeights | None:
        return Edges(self).edge_weight

    @property
    def adj_t(self) -> Edges:
        """The edges with their weights, like the graph itself."""
        return Edges(self)

    def prune(self, mask: Tensor) -> Edges:
        """Edges with which a model returns only the rows in `mask`, and skips what work it can. Keep and reuse them."""
        return Edges(self).prune(mask)

    def begin_epoch(self, epoch: int) -> None:
        """Make dropout and rounding depend on the epoch rather than on all earlier calls, as resuming needs."""
        self._local.dropout.seek(epoch)
        self._local.wire.rounding.seek(epoch)

    def __repr__(self) -> str:
        return f"Graph({len(self.positions)} of {self.facts.num_vertices} vertices on {self.grid})"


@dataclass(eq=False)
class Pruning:
    """The rows that are wanted, and the hops that have been planned towards them."""

    graph: Graph
    mask: Tensor
    rows: Tensor
    planned: dict[tuple[int, bool], list[Hop]] = field(default_factory=dict)

    def hops(self, depth: int, prune_features: bool) -> list[Hop]:
        """One hop for each of `depth` layers, which together compute only what the wanted rows need.

        The first reads all of `x`, or with `prune_features` only its `input_rows`. Collective at first use.
        """
        if (depth, prune_features) not in self.planned:
            whole, hops = as_hop(self.graph), list[Hop]()
            with self.graph.grid.timer.phase("planning"):
                outputs = whole.subset(self.mask)
                for remaining in reversed(range(depth)):
                    hops.insert(0, whole.towards(outputs, prune_inputs=remaining > 0 or prune_features))
                    outputs = hops[0].inputs
            self.planned[depth, prune_features] = hops
        return self.planned[depth, prune_features]

    def select(self, values: Tensor) -> Tensor:
        """The wanted rows of a tensor over the whole slice."""
        return values if len(self.rows) == len(values) else select_rows(values, self.rows, self.graph.kernel)


@dataclass(frozen=True, eq=False)
class Edges(_NotATensor):
    """What a model takes for `edge_index`: a graph, with or without its weights, whole or pruned."""

    graph: Graph
    weighted: bool = True
    pruning: Pruning | None = None

    @property
    def x(self) -> Tensor:
        return self.graph.x

    @property
    def edge_index(self) -> Edges:
        return self if self.edge_weight is None else replace(self, weighted=False)

    @property
    def edge_weight(self) -> EdgeWeights | None:
        apart = self.graph.facts.weights == "given" and self.graph.form == "edge_index"
        return EdgeWeights() if apart else None

    @property
    def adj_t(self) -> Edges:
        return self

    def prune(self, mask: Tensor) -> Edges:
        mask = self.graph.check_mask(mask).clone()
        return replace(self, pruning=Pruning(self.graph, mask, mask.nonzero().view(-1)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Edges:
        return self


class EdgeWeights(_NotATensor):
    """Stands for the weights that the graph was built with."""


def as_hop(graph: Graph) -> Hop:
    """The hop over the whole graph."""
    return graph._whole


def as_edges(graph: Graph | Edges, edge_weight: EdgeWeights | None = None) -> Edges:
    edges = Edges(graph) if isinstance(graph, Graph) else graph
    if not isinstance(edges, Edges):
        raise UsageError(
            f"a distributed layer takes a dgcn.Graph or its edge_index, not a {type(graph).__name__}; "
            "make one with dgcn.distribute(data, grid)"
        )
    if edge_weight is None:
        return edges
    if not isinstance(edge_weight, EdgeWeights):
        raise UsageError(
            "cannot distribute the argument edge_weight: weights are fixed when the graph is distributed, so set "
            "data.edge_weight before that, and pass graph.edge_weight"
        )
    return replace(edges, weighted=True)
