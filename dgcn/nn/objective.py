"""Losses and metrics over the vertices of all ranks, from each rank's own rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from dgcn._util.metric_names import chosen_metric
from dgcn.comm import Communicator
from dgcn.errors import DataError, UsageError
from dgcn.graph.vertices import Vertices
from dgcn.nn.ranking import ranking_tallies
from dgcn.nn.tasks import Columns, Multiclass, Task

ClassWeights = Tensor | Sequence[float] | Literal["balanced"] | None

_TALLY_OF = {
    "loss": "loss",
    "accuracy": "correct",
    "micro_f1": "confusion",
    "macro_f1": "confusion",
    "roc_auc": "ranking",
    "average_precision": "ranking",
    "rmse": "errors",
    "mae": "errors",
    "r2": "errors",
}


class SliceObjective:
    """The loss and metrics of a graph's task, with the labels counted once. Building one is collective.

    Outputs have a row for each vertex of the slice, or only for those in `mask`.
    """

    def __init__(self, graph: Vertices, mask: Tensor | None = None, *, class_weights: ClassWeights = None) -> None:
        self._facts = facts = graph.facts
        self._world = graph.grid.world
        if not facts.has_labels:
            raise DataError("the graph has no labels; write a loss of your own in plain torch")
        self._task: Task = (
            Multiclass(facts.num_classes, graph.kernel, graph.positive_class)
            if facts.task == "multiclass"
            else Columns(facts.num_classes, facts.task == "regression")
        )
        self._mask = torch.ones_like(graph.train_mask) if mask is None else mask.clone()
        self._targets = self._task.targets(graph.y)[self._mask]
        (census,) = _add_up([self._task.census(self._targets)], self._world)
        self._known, self._sums, self._squares = census
        self.size = int(self._known[0] if facts.task == "multiclass" else self._known.sum())
        """How many labels there are on all ranks."""
        self.class_counts: list[int] = [] if facts.task == "regression" else self._sums.long().tolist()
        """How many vertices have each class or label."""

        weights = self._checked_weights(class_weights)
        self.class_weights = None if weights is None else weights.to(graph.grid.device, torch.float32)
        weighs_rows = weights is not None and facts.task == "multiclass"
        self._total = float(self._sums @ weights) if weights is not None and weighs_rows else self.size

    def loss_share(self, outputs: Tensor) -> Tensor:
        """This rank's part of the loss of `outputs`, with no communication. Parts add up, as do their gradients."""
        if not self._total:
            raise DataError("no vertex in the mask has a label" + (" of non-zero weight" if self.size else ""))
        outputs = self._checked_outputs(outputs)
        targets = self._targets if len(outputs) == len(self._targets) else self._slice_targets
        return self._task.loss_share(outputs, targets, self.class_weights, self._total)

    def loss(self, outputs: Tensor) -> Tensor:
        """The whole loss of `outputs`, whose gradient is that of `loss_share`. Collective."""
        return with_total(self.loss_share(outputs), self._world)

    @torch.no_grad()
    def scores(self, outputs: Tensor, metrics: Iterable[str] = ("auto",)) -> dict[str, float]:
        """Each of `metrics` for `outputs`, by name: the same on all ranks, and NaN where undefined. Collective."""
        names = [chosen_metric(name, self._facts.task, self._facts.num_classes) for name in metrics]
        if not self.size:
            raise DataError("no vertex in the mask has a label")
        outputs = self._checked_outputs(outputs)
        outputs = (outputs if len(outputs) == len(self._targets) else outputs[self._mask]).float()
        kinds = list(dict.fromkeys(_TALLY_OF[name] for name in names))
        tallies = dict(zip(kinds, _add_up([self._tally(kind, outputs) for kind in kinds], self._world), strict=True))
        return {name: float(self._finish(name, tallies[_TALLY_OF[name]])) for name in names}

    def _tally(self, kind: str, outputs: Tensor) -> Tensor:
        task, targets = self._task, self._targets
        if kind == "loss":
            return task.loss_share(outputs, targets, self.class_weights, self._total or math.nan)
        if kind == "ranking":
            return ranking_tallies(*task.ranked(outputs, targets), self._world)
        if kind == "errors":
            errors = (outputs.double() - targets).masked_fill(targets.isnan(), 0)
            return torch.stack([errors.square().sum(0), errors.abs().sum(0)])
        return task.correct(outputs, targets) if kind == "correct" else task.confusion(outputs, targets)

    def _finish(self, name: str, tally: Tensor) -> Tensor:
        match name:
            case "accuracy":
                return tally / self.size
            case "micro_f1":
                return 2 * tally[1].sum() / (tally[0] + self._sums).sum()
            case "macro_f1":
                return (2 * tally[1] / (tally[0] + self._sums)).nanmean()
            case "roc_auc":
                return tally[0] / tally[2]
            case "average_precision":
                return tally[1] / tally[2]
            case "rmse":
                return (tally[0].sum() / self.size).sqrt()
            case "mae":
                return tally[1].sum() / self.size
            case "r2":
                spread = self._squares - self._sums.square() / self._known
                return (1 - tally[0] / spread)[spread > 1e-14 * self._squares].mean()
        return tally

    @cached_property
    def _slice_targets(self) -> Tensor:
        targets = self._targets.new_full((len(self._mask), *self._targets.shape[1:]), self._task.missing)
        targets[self._mask] = self._targets
        return targets

    def _checked_outputs(self, outputs: Tensor) -> Tensor:
        return self._task.outputs(outputs[:, None] if outputs.dim() == 1 else outputs)

    def _checked_weights(self, weights: ClassWeights) -> Tensor | None:
        if weights is None:
            return None
        task, classes = self._facts.task, self._facts.num_classes
        if task == "regression":
            raise UsageError("class weights do not apply to regression")
        if isinstance(weights, str):
            if weights != "balanced":
                raise UsageError(f"class weights are 'balanced' or one number for each class, not {weights!r}")
            others = self._known / classes if task == "multiclass" else self._known - self._sums
            return torch.where((self._sums > 0) & (others > 0), others / self._sums, 1.0)
        values = torch.as_tensor(weights).detach().to("cpu", torch.float64)
        if values.shape != (classes,):
            raise UsageError(f"the graph has {classes} classes, but there are {values.numel()} class weights")
        if not (values.isfinite() & (values >= 0)).all():
            raise UsageError(f"class weights must be finite and not negative: {values.tolist()}")
        return values


def rarer_class(graph: Vertices) -> int:
    """Of two, among the training vertices; the second in a tie. Collective."""
    first, second = SliceObjective(graph, graph.train_mask).class_counts
    return int(second <= first)


def probabilities(outputs: Tensor, task: str) -> Tensor:
    """A model's outputs as probabilities.

    Args:
        outputs: logits, `[n, classes]`.
        task: "multiclass" takes the softmax of each row, and "multilabel" the sigmoid of each element.
    """
    if task not in ("multiclass", "multilabel"):
        raise UsageError(f"a {task} task has no probabilities")
    return outputs.float().softmax(1) if task == "multiclass" else outputs.float().sigmoid()


def with_total(share: Tensor, world: Communicator) -> Tensor:
    """The sum of the ranks' shares, with the gradient of this rank's."""
    total = share.detach().clone()
    world.all_reduce(total, kind="control").wait()
    return total + (share - share.detach())


def _add_up(tallies: Sequence[Tensor], world: Communicator) -> list[Tensor]:
    """Sums over ranks in one message, as float64 on the CPU."""
    joined = torch.cat([tally.double().flatten() for tally in tallies])
    world.all_reduce(joined, kind="control").wait()
    parts = joined.cpu().split([tally.numel() for tally in tallies])
    return [part.view(tally.shape) for part, tally in zip(parts, tallies, strict=True)]
