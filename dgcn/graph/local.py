"""One rank's part of a graph in plain tensors, as the commands use it, and the view of it that fused layers take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from dgcn._util.choices import ACTIVATION_BITS
from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.graph.vertices import Vertices
from dgcn.grid import Grid
from dgcn.kernels import DropoutMask, EdgeDropout, Epilogue, KeyStream, Score
from dgcn.partition.set_up_files import size_limit
from dgcn.partition.source import GraphSource
from dgcn.summa import (
    Adjacency,
    BlockEntries,
    ConstantProducts,
    DenseStep,
    Directory,
    Extreme,
    MessageFlow,
    Operator,
    Pruning,
    RootStep,
    Route,
    SparseStep,
    Step,
    Wire,
    Witness,
    activate,
    attend,
    attention_weights,
    extreme,
    run_steps,
    select_rows,
    thinned,
)

Form = Literal["edge_index", "torch.sparse", "SparseTensor"]
"""How the edges were given. PyG's layers treat self-loops and weights differently in each, and so do these."""
OWN_LOOPS: dict[Form, Any] = {"edge_index": "preferred", "torch.sparse": "added", "SparseTensor": "dropped"}
"""What PyG's `gcn_norm` does with a vertex's own loops in each form, as `Normalised` names it."""


class LocalGraph(Vertices):
    """This rank's slice of the vertices and its block of the adjacency. Building one is collective."""

    def __init__(
        self,
        grid: Grid,
        source: GraphSource,
        *,
        split: int = 0,
        seed: int | None = 0,
        kernel: str = "auto",
        dtype: torch.dtype = torch.float32,
        activation_bits: int = 32,
        overlap: bool = True,
        keep_features: bool = True,
        form: Form = "edge_index",
        witness: Witness | None = None,
        caches_set_up: bool = False,
    ) -> None:
        super().__init__(grid, source, split, kernel, dtype)
        self.form = form
        self.dropout_keys = KeyStream(seed, "dropout", grid.device)
        self.rounding_keys = KeyStream(seed, f"rounding {grid.rank}", grid.device)
        self.wire = wire = Wire(self.kernel, grid.timer, self.rounding_keys, overlap, activation_bits, witness)
        span = self.positions
        with together(grid.world):
            if activation_bits not in ACTIVATION_BITS:
                raise UsageError(f"activations travel in 32, 16, 8, 4 or 2 bits, not {activation_bits}")
            limit = size_limit() if caches_set_up else None
            edges = source.read_edges(span.start, span.stop)
        with grid.timer.phase("delivering the adjacency"):
            adjacency = Adjacency(grid, self.layout, wire, self.facts, edges, self.origins, self.communities, limit)
        del edges
        with together(grid.world):
            self.x = torch.from_numpy(source.read_features(span.start, span.stop)).to(grid.device, dtype)
        self._whole = MessageFlow(adjacency)
        self._constants = ConstantProducts(self._whole, in_place=not keep_features)

    @property
    def adj_t(self) -> GraphView:
        """The edges with their weights."""
        return GraphView(self, self._whole)

    def prune(self, mask: Tensor) -> GraphView:
        """Edges with which a model returns only the rows in this rank's `mask`."""
        return replace(self.adj_t, pruning=Pruning(self._whole, mask.to(self.grid.device, copy=True)))

    def begin_epoch(self, epoch: int) -> None:
        self.dropout_keys.seek(epoch)
        self.rounding_keys.seek(epoch)

    def _lookup(self, vertices: Tensor) -> Route:
        world, size = self.grid.world, self.facts.num_vertices
        with together(world):
            if (
                not isinstance(vertices, Tensor)
                or vertices.dim() != 1
                or vertices.dtype not in (torch.int32, torch.int64)
            ):
                raise UsageError("vertices are looked up by a vector of integers")
            if len(outside := vertices[(vertices < 0) | (vertices >= size)]):
                raise UsageError(f"there is no vertex {int(outside[0])}: the graph has {size:,}")
        return self._directory.route(vertices.to(self.origins))

    @cached_property
    def _directory(self) -> Directory:
        return Directory(self.origins, self.facts.num_vertices, self.grid.world, self.wire)


@dataclass(frozen=True, eq=False)
class GraphView:
    """All that fused models and layers know of a graph: with or without its weights, and whole or pruned.

    They touch a rank's rows only through these methods, which a `ShardedView` repeats for sharded tensors.
    """

    graph: LocalGraph
    flow: MessageFlow
    """The rows that one layer reads and writes."""
    weighted: bool = True
    pruning: Pruning | None = None
    """The rows that a model is asked for."""
    is_reversed: bool = False
    """Whether messages go from the edges' destinations to their sources."""

    @property
    def num_rows(self) -> int:
        """Of the features."""
        return len(self.graph.origins)

    @property
    def lists_its_edges(self) -> bool:
        """Whether there can be `attention_weights`."""
        return True

    def layers(
        self, depth: int, pruned: int = 0, prune_features: bool = False, edge_dropout: float = 0.0
    ) -> list[GraphView]:
        """A view for each of a model's layers, which all drop the same edges. If this one is pruned, so are the last
        `pruned` of them."""
        flows = self.pruning.flows(pruned, prune_features and pruned == depth) if self.pruning and pruned else []
        flows = [self.flow] * (depth - len(flows)) + flows
        if edge_dropout:
            flows = thinned(flows, self.flow, edge_dropout, self._draw())
        return [replace(self, flow=flow, pruning=None) for flow in flows]

    def inputs_of(self, x: Tensor) -> Tensor:
        """Of a matrix over all vertices, the rows that the layer reads."""
        return x if self.flow.inputs is None else select_rows(x, self.flow.inputs, self.graph.kernel)

    def keep(self, x: Tensor) -> Tensor:
        """Of a matrix over the layer's inputs, the rows of its outputs."""
        return self.flow.keep(x)

    def wanted(self, x: Tensor) -> Tensor:
        """Of a matrix over all vertices, the rows that a model is asked for."""
        return x if self.pruning is None else self.pruning.select(x)

    def activate(self, x: Tensor, origins: Tensor, rate: float, *, relu: bool) -> Tensor:
        """ReLU and dropout on this rank's vertices `origins`. The mask is the same on every grid."""
        return activate(x, self.graph.wire, self.activation(origins, rate, relu=relu))

    def entries(self, *, new_loops: bool = False) -> BlockEntries:
        """This rank's edges one by one, with the routes to their ends. Collective."""
        return BlockEntries.of(self.flow.neighbourhoods(new_loops=new_loops))

    def lookup(self, vertices: Tensor) -> Route:
        """The route between a matrix over the whole slices and any vertices, by their original ids. Collective.

        Each rank names its own, in any order and with repeats. Keep the route for as long as they stay the same.
        """
        return self.graph._lookup(vertices)

    def run(self, x: Tensor, steps: Sequence[Step], *, training: bool) -> Tensor:
        """Apply a fused chain. The result may be a cached constant: do not change it."""
        start, wire, shortcut = int(isinstance(steps[0], RootStep)), self.graph.wire, None
        first = steps[start]
        if isinstance(first, SparseStep) and not first.epilogue and self.is_constant(x, first.operator, training):
            if isinstance(root := steps[0], RootStep):
                shortcut = run_steps(root.flow.keep(x), [DenseStep(root.weight)], wire, training=training)
            x, steps = self.graph._constants.of(x, first.flow, first.operator), steps[start + 1 :]
        return run_steps(x, steps, wire, training=training, shortcut=shortcut)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """x·weightᵀ + bias, on the graph's kernel."""
        return self.run(x, [DenseStep(weight, Epilogue(bias))], training=False)

    def extreme(self, x: Tensor, operator: Extreme, *, training: bool) -> Tensor:
        """The result may be a cached constant, or backward's own: do not change it."""
        if self.is_constant(x, operator, training):
            return self.graph._constants.of(x, self.flow, operator)
        return extreme(self.flow, x, operator)

    def attend(
        self, score: Score, queries: Tensor, keys: Tensor, values: Tensor, dropout: EdgeDropout | None, **options: bool
    ) -> Tensor:
        """As `dgcn.summa.attend`."""
        return attend(self.flow, score, queries, keys, values, dropout, **options)

    def attention_weights(
        self, score: Score, queries: Tensor, keys: Tensor, dropout: EdgeDropout | None = None, *, new_loops: bool
    ) -> tuple[Tensor, Tensor]:
        """This rank's edges by their original ids, each as often as it is repeated, and their weights."""
        entries = self.entries(new_loops=new_loops)
        edges, weights = entries.origins, attention_weights(entries, score, queries, keys, dropout)
        if (counts := entries.multiplicities) is None:
            return edges, weights
        return edges.repeat_interleave(counts.long(), 1), weights.repeat_interleave(counts.long(), 0)

    def is_constant(self, x: Tensor | None, operator: Operator | Extreme, training: bool) -> bool:
        """Whether operator·x costs nothing from now on. A lone inference pass does not pay for the wide product."""
        if x is not self.graph.x or x.requires_grad or x.is_inference() or self.flow.thinned_from:
            return False
        return training or self.graph._constants.has(x, operator)

    def activation(self, origins: Tensor, rate: float, *, relu: bool) -> Epilogue:
        """With the epoch's next mask, for rows with these original ids. A zero rate draws no key."""
        return Epilogue(relu=relu, dropout=DropoutMask(rate, self._draw(), origins) if rate else None)

    def attention_dropout(self, rate: float) -> EdgeDropout | None:
        return EdgeDropout(rate, self._draw()) if rate else None

    def _draw(self) -> Tensor:
        return self.graph.dropout_keys.draw()

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphView:
        return self
