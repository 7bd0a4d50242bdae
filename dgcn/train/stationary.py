"""Learning under the stationary schedule."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dgcn.errors import DataError
from dgcn.graph import Graph
from dgcn.grid import Grid
from dgcn.nn.losses import cross_entropy_share
from dgcn.partition.source import GraphSource
from dgcn.summa.hop import Hop
from dgcn.train.config import TrainConfig
from dgcn.train.learner import Validation
from dgcn.train.models import make_model


class StationaryLearner:
    def __init__(self, grid: Grid, source: GraphSource, config: TrainConfig) -> None:
        product, facts = config.product, source.facts
        self._options = config.model
        self._graph = graph = Graph(
            grid,
            source,
            split=config.model.split,
            seed=config.loop.seed,
            kernel=product.kernel,
            dtype=torch.bfloat16 if product.dtype == "bf16" else torch.float32,
            activation_bits=product.activation_bits,
            overlap=product.overlap,
        )
        self.kernel = graph.kernel
        self.model = make_model(config.model, facts.num_features, facts.num_classes, config.loop.seed).to(grid.device)
        self._masks = {"train": graph.train_mask, "val": graph.val_mask, "test": graph.test_mask}
        self._sizes = dict(zip(self._masks, self._total([mask.sum() for mask in self._masks.values()]), strict=True))
        if not self._sizes["train"]:
            raise DataError("the graph has no training vertices")

    def loss(self, epoch: int) -> Tensor:
        self._graph.begin_epoch(epoch)
        self.model.train()
        hops, labels = self._training
        logits = self.model(self._graph.x, hops)
        with self._graph.grid.timer.phase("loss"):
            return cross_entropy_share(logits, labels, int(self._sizes["train"]), self.kernel)

    @torch.no_grad()
    def validate(self) -> Validation | None:
        if not self._sizes["val"]:
            return None
        self.model.eval()
        hops, labels = self._validation
        scores = self._score("val", self.model(self._graph.x, hops), labels)
        return Validation(scores, scores["val_accuracy"])

    @torch.no_grad()
    def final_scores(self) -> dict[str, float]:
        self.model.eval()
        logits = self.model(self._graph.x, self._graph)
        scores: dict[str, float] = {}
        for split, mask in self._masks.items():
            if self._sizes[split]:
                scores |= self._score(split, logits[mask], self._graph.y[mask])
        return scores

    def warnings(self, scores: dict[str, float]) -> list[str]:
        return []

    @cached_property
    def _training(self) -> tuple[list[Hop], Tensor]:
        return self._pruned_to(self._graph.train_mask, prune_features=self._options.input_dropout > 0)

    @cached_property
    def _validation(self) -> tuple[list[Hop], Tensor]:
        return self._pruned_to(self._graph.val_mask, prune_features=False)

    def _pruned_to(self, mask: Tensor, *, prune_features: bool) -> tuple[list[Hop], Tensor]:
        hops = self._graph.hops(mask, self._options.layers, prune_features=prune_features)
        return hops, hops[-1].at_outputs(self._graph.y.where(mask, -1))

    def _score(self, split: str, logits: Tensor, labels: Tensor) -> dict[str, float]:
        correct, loss = self._total([(logits.argmax(1) == labels).sum(), self.kernel.cross_entropy(logits, labels, 1)[0]])
        return {f"{split}_accuracy": correct / self._sizes[split], f"{split}_loss": loss / self._sizes[split]}

    def _total(self, values: list[Tensor]) -> list[float]:
        sums = torch.stack([value.double() for value in values])
        self._graph.grid.world.all_reduce(sums, kind="control").wait()
        return sums.tolist()
