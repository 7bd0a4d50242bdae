"""The trainer's loss, scores and warnings, for any schedule."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass

from torch import Tensor

from dgcn._util.metric_names import LOWER_IS_BETTER, chosen_metric, usual_metrics
from dgcn.config.model import ModelOptions
from dgcn.errors import DataError, UsageError
from dgcn.graph import Vertices
from dgcn.nn.objective import SliceObjective, probabilities, rarer_class
from dgcn.nn.ranking import best_threshold
from dgcn.runs.record import RunRecord
from dgcn.runs.scaling import target_units

_MAJORITY_MARGIN = 0.002
"""An accuracy no further above the majority's share than this is no better."""


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    """Such as val_accuracy and val_loss."""
    merit: float
    """The score that chooses the best weights, signed so that more is better."""

    @classmethod
    def by(cls, metric: str, scores: dict[str, float]) -> Validation:
        merit = scores.get(f"val_{metric}", math.nan)
        return cls(scores, -merit if metric in LOWER_IS_BETTER else merit)


class Scoring:
    """Outputs have a row for each vertex of the slice, or only for those of the split in question. Collective."""

    def __init__(self, vertices: Vertices, options: ModelOptions, record: RunRecord | None) -> None:
        self._vertices = vertices
        self._facts = facts = vertices.facts
        names = record.schema["class_names"] if record else list(map(str, range(facts.num_classes)))
        self.positive_class = _choose_positive_class(vertices, names, options.positive_class)
        self._metric = chosen_metric(options.metric, facts.task, facts.num_classes)
        self._weighted = options.parsed_class_weights is not None
        self.training = SliceObjective(vertices, vertices.train_mask, class_weights=options.parsed_class_weights)
        if not self.training.size:
            raise DataError("the graph has no training vertices")
        present = [name for name, count in zip(names, self.training.class_counts, strict=False) if count]
        if facts.task == "multiclass" and len(present) == 1:
            raise DataError(f"every training vertex has the class {present[0]!r}, so there is nothing to learn")
        self._units = target_units(record.scaling if record else {}, vertices.grid.device)
        self.loss_share = self.training.loss_share if self._units is None else self._rescaled_loss_share
        if self._units is not None:
            rescaled = copy.copy(vertices)
            rescaled.y = (vertices.y - self._units[0]) / self._units[1]
            self._rescaled = SliceObjective(rescaled, vertices.train_mask)
        held_out = {
            split: SliceObjective(vertices, mask, class_weights=self.training.class_weights)
            for split, mask in (("val", vertices.val_mask), ("test", vertices.test_mask))
        }
        self._splits = {"train": self.training} | {split: part for split, part in held_out.items() if part.size}
        self.validates = "val" in self._splits

    def _rescaled_loss_share(self, outputs: Tensor) -> Tensor:
        """Its value is in the targets' own units, and its gradient is that of the rescaled targets."""
        share = self._rescaled.loss_share(outputs)
        return self.training.loss_share(self._in_own_units(outputs.detach())) + (share - share.detach())

    def validate(self, outputs: Tensor) -> Validation:
        extra = ["accuracy"] if self._facts.task == "multiclass" else []
        return Validation.by(self._metric, self._scores("val", outputs, [self._metric, *extra, "loss"]))

    def final_scores(self, outputs: Tensor) -> dict[str, float]:
        """Of a row for each vertex. Two classes also get the `threshold` that is best on the validation vertices."""
        metrics = [self._metric, *usual_metrics(self._facts.task, self._facts.num_classes), "loss"]
        scores = {key: value for split in self._splits for key, value in self._scores(split, outputs, metrics).items()}
        if self.positive_class is not None and self.validates:
            vertices, positive = self._vertices, self._vertices.positive_class
            chances = probabilities(outputs[vertices.val_mask], "multiclass")[:, positive]
            labels = vertices.y[vertices.val_mask]
            positives, negatives = (chances[labels == each] for each in (positive, 1 - positive))
            if (threshold := best_threshold(positives, negatives, vertices.grid.world)) is not None:
                scores["threshold"] = threshold
        return scores

    def warnings(self, scores: dict[str, float]) -> list[str]:
        if not scores:
            return []
        found = [self._trivial_model(scores, "val" if self.validates else next(reversed(self._splits)))]
        if self.validates and f"val_{self._metric}" not in scores:
            found.append(f"{self._metric} is undefined on the validation vertices; choose another --metric")
        return [warning for warning in found if warning]

    def _scores(self, split: str, outputs: Tensor, metrics: list[str]) -> dict[str, float]:
        scores = self._splits[split].scores(self._in_own_units(outputs), metrics)
        return {f"{split}_{name}": value for name, value in scores.items() if math.isfinite(value)}

    def _in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs if self._units is None else outputs.float() * self._units[1] + self._units[0]

    def _trivial_model(self, scores: dict[str, float], split: str) -> str | None:
        if self._facts.task == "regression":
            r2 = scores.get(f"{split}_r2", 1)
            return f"the model does no better than predicting the mean: {split}_r2 is {r2:.4f}" if r2 <= 0 else None
        advice = "" if self._weighted else ", or --class-weights balanced"
        if self._facts.task == "multilabel":
            if scores.get(f"{split}_micro_f1", 1) > 0.01:
                return None
            return f"the model only matches the majority class, predicting almost no labels; try more epochs{advice}"
        counts, part = self.training.class_counts, self._splits[split]
        baseline = part.class_counts[counts.index(max(counts))] / part.size
        accuracy = scores[f"{split}_accuracy"]
        # Class weights trade accuracy away on purpose, so falling below the majority is then no symptom.
        if accuracy > baseline + _MAJORITY_MARGIN or (self._weighted and accuracy < baseline - _MAJORITY_MARGIN):
            return None
        return (
            f"the model is no better than always predicting the majority class: {split}_accuracy is {accuracy:.4f} "
            f"against {baseline:.4f}; try more epochs, --standardize, --residual --norm layer{advice}"
        )


def _choose_positive_class(vertices: Vertices, names: list[str], asked: str | None) -> str | None:
    """Sets it on `vertices`, and returns its name; None unless there are two classes."""
    if vertices.facts.task != "multiclass" or len(names) != 2:
        if asked is not None:
            raise UsageError("--positive-class is for a graph with two classes")
        return None
    if asked is not None and asked not in names:
        raise UsageError(f"--positive-class is {names[0]!r} or {names[1]!r}, not {asked!r}")
    vertices.positive_class = rarer_class(vertices) if asked is None else names.index(asked)
    return names[vertices.positive_class]
