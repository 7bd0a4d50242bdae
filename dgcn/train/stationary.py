"""Learning under the stationary schedule."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.partition.source import GraphSource
from dgcn.runs.models import keeps_features, make_model
from dgcn.runs.record import RunRecord
from dgcn.train.config import TrainConfig
from dgcn.train.scoring import Scoring, Validation


class StationaryLearner:
    def __init__(self, grid: Grid, source: GraphSource, config: TrainConfig, record: RunRecord | None) -> None:
        product, options = config.product, config.model
        self._graph = graph = LocalGraph(
            grid,
            source,
            split=options.split,
            seed=config.loop.seed,
            kernel=product.kernel,
            dtype=torch.bfloat16 if product.dtype == "bf16" else torch.float32,
            activation_bits=product.activation_bits,
            overlap=product.overlap,
            keep_features=keeps_features(options),
        )
        self.kernel = graph.kernel
        self.scoring = Scoring(graph, options, record)
        self.model = make_model(options, source.facts.num_features, source.facts.num_classes, config.loop.seed).to(
            grid.device
        )
        self._training, self._validation = graph.prune(graph.train_mask), graph.prune(graph.val_mask)

    def begin_epoch(self, epoch: int) -> None:
        self._graph.begin_epoch(epoch)

    def loss(self) -> Tensor:
        outputs = self.model.train()(self._graph.x, self._training)
        with self._graph.grid.timer.phase("loss"):
            return self.scoring.loss_share(outputs)

    @torch.no_grad()
    def validate(self) -> Validation | None:
        if not self.scoring.validates:
            return None
        return self.scoring.validate(self.model.eval()(self._graph.x, self._validation))

    @torch.no_grad()
    def final_scores(self) -> dict[str, float]:
        return self.scoring.final_scores(self.model.eval()(self._graph.x, self._graph))
