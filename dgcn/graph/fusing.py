"""The fused products on sharded tensors, and how a layer knows that its edges are still the graph's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.graph.local import GraphView
from dgcn.kernels import EdgeDropout, Score
from dgcn.sharded import (
    Rows,
    ShardedTensor,
    begin,
    from_local,
    in_torch_checkpoint,
    part_of,
    rows_for,
    shared,
    to_local,
)
from dgcn.summa import (
    BlockEntries,
    Extreme,
    MessageFlow,
    NormStep,
    Operator,
    Pruning,
    SparseStep,
    Step,
    attention_weights,
    parameters_of,
    with_parameters,
)


class CannotFuse(UsageError):
    """What only PyG's own layer can do. It is raised on all ranks, before the layer has computed anything."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardedView(GraphView):
    """Takes tensors with the whole graph's shape, and unwraps them once, around each chain of products."""

    vertices: Rows
    owner: Any
    """The `Graph`, whose `x` has a constant product."""
    _layouts: WeakKeyDictionary[MessageFlow | Pruning, tuple[Rows, Rows]] = field(default_factory=WeakKeyDictionary)

    @property
    def num_rows(self) -> int:
        return self.vertices.size

    @property
    def lists_its_edges(self) -> bool:
        view = marked_view(self.owner.edge_index, "edges")
        return self.graph.form == "edge_index" and view is not None and view.graph is self.graph

    @torch._disable_dynamo
    def inputs_of(self, x: Tensor) -> Tensor:
        if self.flow.inputs is None:
            return x
        self._begin("pruning", x)
        rows = self._ends(self.flow)[0]
        return from_local(super().inputs_of(to_local(x, self.vertices)), rows)

    @torch._disable_dynamo
    def keep(self, x: Tensor) -> Tensor:
        if self.flow.outputs is None:
            return x
        self._begin("pruning", x)
        inputs, outputs = self._ends(self.flow)
        return from_local(super().keep(to_local(x, inputs)), outputs)

    @torch._disable_dynamo
    def wanted(self, x: Tensor) -> Tensor:
        if self.pruning is None:
            return x
        self._begin("pruning", x)
        if self.pruning not in self._layouts:
            self._layouts[self.pruning] = self.vertices, self.vertices.select(self.pruning.mask).rows
        return from_local(super().wanted(to_local(x, self.vertices)), self._layouts[self.pruning][1])

    @torch._disable_dynamo
    def layers(
        self, depth: int, pruned: int = 0, prune_features: bool = False, edge_dropout: float = 0.0
    ) -> list[GraphView]:
        if self.pruning is not None or edge_dropout:
            self._begin("pruning")
            self.vertices.family.meet()
        return super().layers(depth, pruned, prune_features, edge_dropout)

    @torch._disable_dynamo
    def activate(self, x: Tensor, origins: Tensor, rate: float, *, relu: bool) -> Tensor:
        if not (rate or relu):
            return x
        self._begin("dropout", x)
        rows = self._rows_of(x)
        return from_local(super().activate(to_local(x, rows), rows.keys, rate, relu=relu), rows)

    @torch._disable_dynamo
    def run(self, x: Tensor, steps: Sequence[Step], *, training: bool) -> Tensor:
        flows, family = [step.flow for step in steps if isinstance(step, SparseStep)], self.vertices.family
        batches = [step.batch[0] for step in steps if isinstance(step, NormStep) and step.batch]
        parameters = [tensor for step in steps for tensor in parameters_of(step)]
        self._begin("a fused layer", x, *parameters, *(buffer for batch in batches for buffer in batch.buffers()))
        inputs, outputs = (self._ends(flows[0])[0], self._ends(flows[-1])[1]) if flows else [self._rows_of(x)] * 2
        local = self._local(x, inputs)
        steps = [with_parameters(step, partial(shared, family=family)) for step in steps]
        if meets := bool(flows) or any(batch.training for batch in batches):
            family.meet()
        return from_local(super().run(local, steps, training=training), outputs, meets=meets)

    @torch._disable_dynamo
    def extreme(self, x: Tensor, operator: Extreme, *, training: bool) -> Tensor:
        self._begin("a fused layer", x)
        inputs, outputs = self._ends(self.flow)
        local = self._local(x, inputs)
        self.vertices.family.meet()
        return from_local(super().extreme(local, operator, training=training), outputs, meets=True)

    @torch._disable_dynamo
    def attend(
        self, score: Score, queries: Tensor, keys: Tensor, values: Tensor, dropout: EdgeDropout | None, **options: bool
    ) -> Tensor:
        self._begin("attention", queries, keys, values, score.vector)
        (inputs, outputs), family = self._ends(self.flow), self.vertices.family
        own_queries, own_values = self._local(queries, outputs), self._local(values, inputs)
        own_keys = own_values if keys is values else self._local(keys, inputs)
        score = replace(score, vector=shared(score.vector, family))
        family.meet()
        out = super().attend(score, own_queries, own_keys, own_values, dropout, **options)
        return from_local(out, outputs, meets=True)

    @torch._disable_dynamo
    def attention_weights(
        self, score: Score, queries: Tensor, keys: Tensor, dropout: EdgeDropout | None = None, *, new_loops: bool
    ) -> tuple[Tensor, Tensor]:
        """For all edges, in PyG's order: those of the graph's `edge_index`, and then any new loops."""
        edges, family = self.owner.edge_index, self.vertices.family
        if not self.lists_its_edges:
            raise CannotFuse("attention weights need the edge_index that the graph was distributed with")
        if new_loops:
            loops = torch.arange(self.vertices.size, device=edges.device).to(edges.dtype).expand(2, -1)
            edges = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        self._begin("attention weights", edges, queries, keys, score.vector)
        rows = part_of(edges).rows or rows_for(family, edges.shape[1])
        ends = part_of(edges).at(rows, 1).long()
        lookups = [self.vertices.lookup(end, rows.size, wraps=False) for end in ends]
        sources, destinations = (replace(route, index=places) for route, places in lookups)
        operands = self._local(queries, self.vertices), self._local(keys, self.vertices)
        score = replace(score, vector=shared(score.vector, family))
        family.meet()
        weights = attention_weights(BlockEntries(sources, destinations, ends), score, *operands, dropout)
        return edges, from_local(weights, rows, meets=True)

    def is_constant(self, x: Tensor | None, operator: Operator | Extreme, training: bool) -> bool:
        return super().is_constant(self._features(x) if isinstance(x, ShardedTensor) else x, operator, training)

    def attention_dropout(self, rate: float) -> EdgeDropout | None:
        if rate and in_torch_checkpoint():
            raise CannotFuse("torch.utils.checkpoint would not replay a fused layer's dropout; use PyG's layer")
        return super().attention_dropout(rate)

    def _draw(self) -> Tensor:
        if in_torch_checkpoint():
            raise UsageError(
                "torch.utils.checkpoint would not replay this model's dropout; build it with recompute=True"
            )
        return super()._draw()

    def _local(self, x: Tensor, rows: Rows) -> Tensor:
        if len(x) != rows.size:
            raise CannotFuse(f"a fused layer needs a row for each of {rows.size} vertices, not {list(x.shape)}")
        features = self._features(x)
        return to_local(x, rows) if features is None else features

    def _features(self, x: Tensor) -> Tensor | None:
        """This rank's rows of `x`, if it is the graph's own, which a script may have replaced."""
        if x is not self.owner.x or not isinstance(x, ShardedTensor) or x.requires_grad or x.cell.root is not x.cell:
            return None
        part = part_of(x)
        if part.rows is not self.vertices or part.dim:
            return None
        self.graph.x = part.local
        return part.local

    def _begin(self, name: str, *operands: Tensor | None) -> None:
        begin(self.vertices.family, name, *operands)

    def _rows_of(self, x: Tensor) -> Rows:
        part = part_of(x)
        return part.rows if part.rows is not None and part.dim == 0 else self.vertices

    def _ends(self, flow: MessageFlow) -> tuple[Rows, Rows]:
        """The layouts of the rows that a flow reads, and of those that it writes."""

        def layout(chosen: Tensor | None) -> Rows:
            if chosen is None:
                return self.vertices
            mask = torch.zeros_like(self.graph.origins, dtype=torch.bool).index_fill_(0, chosen, True)
            return self.vertices.select(mask).rows

        flow = flow.thinned_from or flow
        if flow not in self._layouts:
            self._layouts[flow] = layout(flow.inputs), layout(flow.outputs)
        return self._layouts[flow]


@dataclass(frozen=True, eq=False)
class _Mark:
    view: ShardedView
    role: str
    state: Any

    def __reduce__(self) -> Any:
        return type(None), ()  # a saved or copied tensor is an ordinary one


def mark(edges: Any, view: ShardedView, role: str) -> None:
    """Remember that this tensor holds the graph's "edges" or "weights", for as long as nothing is written to it."""
    edges.dgcn_mark = _Mark(view, role, _state(edges))


def marked_view(edges: Any, role: str) -> ShardedView | None:
    found = getattr(edges, "dgcn_mark", None)
    if not isinstance(found, _Mark) or found.role != role or found.state != _state(edges):
        return None
    return found.view


def _state(edges: Any) -> Any:
    if isinstance(edges, ShardedTensor):
        edges.cell.root.follow_mirror()
        return edges.cell, edges.cell.root.version, edges.requires_grad
    if isinstance(edges, Tensor):
        return id(edges), edges._version, edges.requires_grad
    values = edges.storage.value()  # torch-sparse's SparseTensor
    return id(edges.storage), None if values is None else (id(values), values._version, values.requires_grad)
