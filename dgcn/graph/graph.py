"""A graph spread over a grid, and the view of it that layers take."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from dgcn._util.choices import ACTIVATION_BITS
from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.graph.stand_ins import EdgeWeights, NotATensor
from dgcn.graph.vertices import Vertices
from dgcn.grid import Grid
from dgcn.kernels import DropoutMask, Epilogue, KeyStream
from dgcn.partition.source import GraphSource
from dgcn.summa import (
    Adjacency,
    BlockEntries,
    ConstantProducts,
    DenseStep,
    MessageFlow,
    Operator,
    Pruning,
    Route,
    SparseStep,
    Wire,
    route_to,
    run_steps,
)

Form = Literal["edge_index", "torch.sparse", "SparseTensor"]
"""How the edges were given. PyG's layers treat self-loops and weights differently in each, and so do these."""


class Graph(Vertices, NotATensor):
    """This rank's slice of the vertices and its block of the adjacency. Layers take it in place of `edge_index`.

    Make one with `dgcn.distribute`.

    Attributes:
        x, y, train_mask, val_mask, test_mask: as in PyG, but with a row for each vertex of the slice.
        origins: each row's index in the original graph.
        grid: the one that it is spread over.
        kernel: its `description` names the back end in use.
        positive_class: of two classes, the one that the average precision is for.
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
        self.dropout_keys = KeyStream(seed, "dropout", grid.device)
        self.rounding_keys = KeyStream(seed, f"rounding {grid.rank}", grid.device)
        self._wire = wire = Wire(self.kernel, grid.timer, self.rounding_keys, overlap, activation_bits)
        span = self.positions
        with together(grid.world):
            if activation_bits not in ACTIVATION_BITS:
                raise UsageError(f"activations travel in 32, 16, 8, 4 or 2 bits, not {activation_bits}")
            edges = source.read_edges(span.start, span.stop)
        with grid.timer.phase("delivering the adjacency"):
            adjacency = Adjacency(grid, self.layout, wire, self.facts, edges, self.origins, self.communities)
        del edges
        with together(grid.world):
            self.x = torch.from_numpy(source.read_features(span.start, span.stop)).to(grid.device, dtype)
        self._whole = MessageFlow(adjacency)
        self._constants = ConstantProducts(self._whole, in_place=not keep_features)

    @property
    def num_features(self) -> int:
        """The width of `x`."""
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
    def edge_index(self) -> GraphView:
        """The edges alone. As in PyG, layers use the weights only if they also get `edge_weight`."""
        return self.adj_t.edge_index

    @property
    def edge_weight(self) -> EdgeWeights | None:
        """Stands for the edges' weights, beside `edge_index`; None if they have none."""
        return self.adj_t.edge_weight

    @property
    def adj_t(self) -> GraphView:
        """The edges with their weights, like the graph itself."""
        return GraphView(self, self._whole)

    def prune(self, mask: Tensor) -> GraphView:
        """Edges with which a model returns only some rows, and skips what work it can. Keep and reuse them.

        Args:
            mask: a bool for each vertex of the slice. `model(x, graph.prune(mask))` equals `model(x, graph)[mask]`.
        """
        return self.adj_t.prune(mask)

    def begin_epoch(self, epoch: int) -> None:
        """Key dropout and rounding by the epoch rather than by all earlier calls, so that a resumed loop repeats them.

        Args:
            epoch: any number that differs from step to step.
        """
        self.dropout_keys.seek(epoch)
        self.rounding_keys.seek(epoch)

    def _lookup(self, vertices: Tensor) -> Route:
        world, size = self.grid.world, self.num_vertices
        with together(world):
            if (
                not isinstance(vertices, Tensor)
                or vertices.dim() != 1
                or vertices.dtype not in (torch.int32, torch.int64)
            ):
                raise UsageError("vertices are looked up by a vector of integers")
            if len(outside := vertices[(vertices < 0) | (vertices >= size)]):
                raise UsageError(f"there is no vertex {int(outside[0])}: the graph has {size:,}")
        directory = route_to(vertices.to(self.origins), self.layout.bounds, world, self._wire)
        return route_to(directory.gather(self._positions_by_id), self.layout.bounds, world, self._wire)

    @cached_property
    def _positions_by_id(self) -> Tensor:
        """This rank's slice of the table that says where each original id lies, which no rank could hold whole."""
        positions = torch.arange(self.positions.start, self.positions.stop, device=self.grid.device)
        return route_to(self.origins, self.layout.bounds, self.grid.world, self._wire).reduce(positions, "sum")

    def __repr__(self) -> str:
        return f"Graph({len(self.positions)} of {self.facts.num_vertices} vertices on {self.grid})"


@dataclass(frozen=True, eq=False)
class GraphView(NotATensor):
    """All that models and layers know of a graph: with or without its weights, and whole or pruned."""

    graph: Graph
    flow: MessageFlow
    """The rows that one layer reads and writes."""
    weighted: bool = True
    pruning: Pruning | None = None
    """The rows that a model is asked for."""

    @property
    def x(self) -> Tensor:
        return self.graph.x

    @property
    def edge_index(self) -> GraphView:
        return self if self.edge_weight is None else replace(self, weighted=False)

    @property
    def edge_weight(self) -> EdgeWeights | None:
        return EdgeWeights() if self.graph.facts.weights == "given" and self.graph.form == "edge_index" else None

    @property
    def adj_t(self) -> GraphView:
        return self

    def prune(self, mask: Tensor) -> GraphView:
        return replace(self, pruning=Pruning(self.graph._whole, self.graph.check_mask(mask).clone()))

    def layers(self, depth: int, pruned: int = 0, prune_features: bool = False) -> list[GraphView]:
        """A view for each of a model's layers. If this one is pruned, so are the last `pruned` of them."""
        flows = self.pruning.flows(pruned, prune_features and pruned == depth) if self.pruning and pruned else []
        return [GraphView(self.graph, flow, self.weighted) for flow in [self.flow] * (depth - len(flows)) + flows]

    def entries(self) -> BlockEntries:
        """This rank's edges one by one, with the routes to their ends. Collective at first use."""
        return self.flow.entries

    def lookup(self, vertices: Tensor) -> Route:
        """The route between a matrix over the whole slices and any vertices, by their original ids. Collective.

        Each rank names its own, in any order and with repeats. Keep the route for as long as they stay the same.
        """
        return self.graph._lookup(vertices)

    def run(self, x: Tensor, steps: Sequence[DenseStep | SparseStep], *, training: bool) -> Tensor:
        """Apply a fused chain of products. The result may be a cached constant: do not change it."""
        first = steps[0] if steps else None
        if isinstance(first, SparseStep) and not first.epilogue and self.is_constant(x, first.operator, training):
            x, steps = self.graph._constants.of(x, first.flow, first.operator), steps[1:]
        return run_steps(x, steps, self.graph._wire, training=training)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """x·weightᵀ + bias, on the graph's kernel."""
        return self.run(x, [DenseStep(weight, Epilogue(bias))], training=False)

    def is_constant(self, x: Tensor | None, operator: Operator, training: bool) -> bool:
        """Whether operator·x costs nothing from now on. A lone inference pass does not pay for the wide product."""
        if x is not self.graph.x or x.requires_grad or x.is_inference():
            return False
        return training or self.graph._constants.has(x, operator)

    def dropout_mask(self, origins: Tensor, rate: float) -> DropoutMask | None:
        """The epoch's next mask, for rows with these original ids. A zero rate draws no key."""
        if rate == 0:
            return None
        if in_torch_checkpoint():
            raise UsageError(
                "torch.utils.checkpoint would not replay this model's dropout; build it with recompute=True"
            )
        return DropoutMask(rate, self.graph.dropout_keys.draw(), origins)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphView:
        return self


def view_of(edges: Graph | GraphView, edge_weight: EdgeWeights | None = None, *, pruned: bool = False) -> GraphView:
    """From what a layer gets for `edge_index` and `edge_weight`. Only a model may get a `pruned` graph."""
    view = edges.adj_t if isinstance(edges, Graph) else edges
    if not isinstance(view, GraphView):
        raise UsageError(
            f"a distributed layer takes a dgcn.Graph or its edge_index, not a {type(edges).__name__}; "
            "make one with dgcn.distribute(data, grid)"
        )
    if view.pruning is not None and not pruned:
        raise UsageError(
            "a pruned graph goes to a model of dgcn.nn, or one from dgcn.convert or dgcn.wrap, not a layer"
        )
    if edge_weight is not None and not isinstance(edge_weight, EdgeWeights):
        raise UsageError(
            "cannot distribute the argument edge_weight: weights are fixed when the graph is distributed, so set "
            "data.edge_weight before that, and pass graph.edge_weight"
        )
    return view if edge_weight is None else replace(view, weighted=True)


def in_torch_checkpoint() -> bool:
    """Whether torch will run the calling code twice, or is doing so. It rewinds only its own generators."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)
