"""The trainer's scores and warnings for links."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dgcn._util.metric_names import BY_SOURCE, chosen_metric, cutoff_of, usual_metrics
from dgcn.config.model import ModelOptions
from dgcn.graph.stored import own_pairs
from dgcn.nn.links import SliceLinks, link_metrics
from dgcn.partition.source import HELD_OUT_SPLITS
from dgcn.partition.store import Store
from dgcn.summa import Decoder
from dgcn.train.scoring import Validation

_CHANCE = 0.52
"""A ROC AUC up to this is no better than guessing."""


class LinkScoring:
    """z has a row for each vertex of the slice. Collective."""

    positive_class = None

    def __init__(self, links: SliceLinks, store: Store, options: ModelOptions) -> None:
        self._links, self._pairs = links, own_pairs(store, links.world)
        self._metric = chosen_metric(options.metric, "link", 0)
        self._loss = ["loss"] if options.loss == "bce" else []
        self._splits = [split for split in HELD_OUT_SPLITS if store.count_pairs(f"{split}_edges")]
        self.validates = "val" in self._splits

    def validate(self, z: Tensor, decoder: Decoder) -> Validation:
        return Validation.by(self._metric, self._scores("val", z, decoder, [self._metric, *self._loss]))

    def final_scores(self, z: Tensor, decoder: Decoder) -> dict[str, float]:
        kind, k = cutoff_of(self._metric)
        by_source = [f"{each}@{k}" for each in BY_SOURCE] if kind in BY_SOURCE else []  # One ranking gives both.
        metrics = [self._metric, *by_source, *usual_metrics("link", 0), *self._loss]
        return {key: value for split in self._splits for key, value in self._scores(split, z, decoder, metrics).items()}

    def warnings(self, scores: dict[str, float]) -> list[str]:
        name = next((name for name in ("val_roc_auc", "test_roc_auc") if name in scores), None)
        if name is None or scores[name] > _CHANCE:
            return []
        return [
            f"the model is no better than guessing: {name} is {scores[name]:.4f}; try more epochs or --embedding-dim"
        ]

    def _scores(self, split: str, z: Tensor, decoder: Decoder, metrics: list[str]) -> dict[str, float]:
        """By the time of the test edges, those of validation are known too."""
        edges, negatives = self._pairs[f"{split}_edges"], self._pairs[f"{split}_negatives"]
        known = self._pairs["val_edges"] if split == "test" else torch.empty_like(edges[:, :0])
        scores = link_metrics(self._links, z, decoder, metrics, edges, negatives, known)
        return {f"{split}_{name}": value for name, value in scores.items() if math.isfinite(value)}
