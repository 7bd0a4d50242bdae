"""The network that the flags describe, of dgcn's models or the user's, on one rank's part of a graph."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from dgcn.config.model import ModelOptions
from dgcn.errors import UsageError
from dgcn.graph import GraphView, LocalGraph
from dgcn.graph.graph import vertex_rows
from dgcn.graph.stored import stored_graph
from dgcn.nn import VertexEmbedding
from dgcn.nn.convert import convert
from dgcn.nn.models import Model, Network
from dgcn.partition.source import GraphSource
from dgcn.runs.models import make_model
from dgcn.runs.users_model import UsersModel, call, seeded
from dgcn.sharded import begin, to_local

_ASSEMBLE_LIMIT = 2**30


class ShardedNetwork(Network):
    """A model of the user's, on the sharded tensors that a script would give it."""

    on_sharded_rows = True

    def __init__(
        self, model: nn.Module, graph: LocalGraph, source: GraphSource, inputs: tuple[str, ...], classes: int
    ) -> None:
        super().__init__(model, graph)
        self._data = stored_graph(graph, source, _ASSEMBLE_LIMIT)
        self._inputs, self._classes = inputs, classes

    def outputs(self, pruned: GraphView | None = None) -> Tensor:
        outputs = self._own_rows("__call__")
        if (outputs.shape[1], self._classes) == (1, 2) and self.graph.facts.task != "regression":
            return functional.pad(outputs, (1, 0))  # one logit, as for a sigmoid
        if self._classes not in (0, outputs.shape[1]):
            raise UsageError(f"the graph needs {self._classes} outputs, but the model gives {outputs.shape[1]}")
        return outputs

    def embeddings(self) -> Tensor:
        if not callable(getattr(self.model, "embed", None)):
            raise UsageError(f"{type(self.model).__name__} has no method embed, which would take what forward takes")
        return self._own_rows("embed")

    def _own_rows(self, method: str) -> Tensor:
        rows = vertex_rows(self._data)
        # What the model draws then depends on the seed and the epoch alone, so a resumed run repeats it.
        with seeded(int(self.graph.dropout_keys.draw()), self.graph.grid.device):
            result = call(self.model, self._inputs, self._data, method)
        if not isinstance(result, Tensor) or result.dim() not in (1, 2) or len(result) != rows.size:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UsageError(f"a model must return one tensor with a row for each of {rows.size} vertices, not {found}")
        begin(rows.family, "the model's outputs", result)
        own = to_local(result, rows)
        # The caller may write to them, and they may be a constant of the model's.
        return (own[:, None] if own.dim() == 1 else own).to(torch.float32, copy=not own.requires_grad)


def network_on(
    graph: LocalGraph, source: GraphSource, options: ModelOptions, classes: int, seed: int, users: UsersModel | None
) -> Network:
    """On the graph's device. No `classes` means links. Collective."""
    if users is not None:
        converted = convert(users.module, graph.grid).to(graph.grid.device)
        is_ours = isinstance(converted, Model) and type(converted).forward is Model.forward
        if is_ours and classes in (0, converted.out_channels):
            return Network(converted, graph)
        return ShardedNetwork(converted, graph, source, users.inputs, classes)
    model = make_model(options, graph.facts.num_features, classes, seed).to(graph.grid.device)
    if width := options.embedding_dim:
        glorot = (2 / (graph.facts.num_vertices + width)) ** 0.5
        model.embedding = VertexEmbedding(graph, width, std=glorot, seed=seed)
    return Network(model, graph, getattr(model, "embedding", None), getattr(model, "decoder", None))
