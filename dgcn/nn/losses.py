"""The task's loss and metrics on sharded tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from torch import Tensor

from dgcn.errors import UsageError
from dgcn.graph import Graph, local_graph, own_mask, vertex_rows
from dgcn.nn.objective import ClassWeights, SliceObjective
from dgcn.sharded import begin, to_local


class Objective:
    """The loss and metrics of a graph's task, with the labels counted once. All its calls are collective.

    The loss is the mean cross-entropy, binary cross-entropy or squared error, over the labelled vertices.

    Args:
        graph: from `dgcn.distribute`.
        mask: a bool for each vertex; by default all count.
        class_weights: "balanced", or a number for each class: torch's `weight`, or `pos_weight` for multiple labels.

    Shapes:
        outputs `[n, classes]`, for all n vertices or only for those in `mask`. Two classes may have one logit.
    """

    def __init__(self, graph: Graph, mask: Tensor | None = None, *, class_weights: ClassWeights = None) -> None:
        vertices, self._vertices = copy.copy(local_graph(graph)), vertex_rows(graph)
        own = None if mask is None else own_mask(graph, mask)
        family, vertices.positive_class = self._vertices.family, graph.positive_class
        if vertices.facts.has_labels:
            begin(family, "counting the labels", graph.y, mask)
            vertices.y = to_local(graph.y.detach(), self._vertices).to(family.world.device)
        self._chosen = self._vertices if own is None else self._vertices.select(own).rows
        family.meet()
        self._own = SliceObjective(vertices, own, class_weights=class_weights)
        self.size = self._own.size
        """How many labels there are."""
        self.class_counts = self._own.class_counts
        """How many vertices have each class or label."""
        self.class_weights = self._own.class_weights

    def loss(self, outputs: Tensor) -> Tensor:
        """The loss of `outputs`."""
        return self._own.loss(self._local("the loss", outputs))

    def loss_share(self, outputs: Tensor) -> Tensor:
        """The same as `loss`, for `outputs`: no rank sees a part of it."""
        return self.loss(outputs)

    def scores(self, outputs: Tensor, metrics: Iterable[str] = ("auto",)) -> dict[str, float]:
        """Each of `metrics` for `outputs`, by name, and NaN where it is undefined."""
        metrics = list(metrics)
        return self._own.scores(self._local(f"scoring by {', '.join(metrics)}", outputs.detach()), metrics)

    def _local(self, name: str, outputs: Tensor) -> Tensor:
        rows = next((rows for rows in (self._vertices, self._chosen) if outputs.shape[:1] == (rows.size,)), None)
        if rows is None or outputs.dim() > 2:
            raise UsageError(
                f"the outputs need a row for each of the {self._vertices.size} vertices, or for the "
                f"{self._chosen.size} in the mask, not shape {list(outputs.shape)}"
            )
        begin(rows.family, f"{name} on {self._chosen.size} vertices", outputs)
        local = to_local(outputs, rows)
        rows.family.meet()
        return local
