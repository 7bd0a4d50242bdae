"""Learning under the stationary schedule."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.nn.models import inputs_of
from dgcn.partition.source import GraphSource
from dgcn.runs.models import keeps_features, model_on
from dgcn.runs.record import RunRecord
from dgcn.train.config import TrainConfig
from dgcn.train.scoring import Scoring, Validation


def lay_out(grid: Grid, source: GraphSource, config: TrainConfig) -> LocalGraph:
    product, options = config.product, config.model
    return LocalGraph(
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


class StationaryLearner:
    batches = 1

    def __init__(self, grid: Grid, source: GraphSource, config: TrainConfig, record: RunRecord | None) -> None:
        options = config.model
        self._graph = graph = lay_out(grid, source, config)
        self.kernel = graph.kernel
        self.scoring = Scoring(graph, options, record)
        self.model = model_on(graph, options, source.facts.num_classes, config.loop.seed)
        self._training, self._validation = graph.prune(graph.train_mask), graph.prune(graph.val_mask)

    def begin_epoch(self, epoch: int) -> None:
        self._graph.begin_epoch(epoch)

    def loss(self) -> Tensor:
        outputs = self.model.train()(inputs_of(self.model, self._graph), self._training)
        with self._graph.grid.timer.phase("loss"):
            return self.scoring.loss_share(outputs)

    @torch.no_grad()
    def validate(self) -> Validation | None:
        if not self.scoring.validates:
            return None
        return self.scoring.validate(self.model.eval()(inputs_of(self.model, self._graph), self._validation))

    @torch.no_grad()
    def final_scores(self) -> dict[str, float]:
        return self.scoring.final_scores(self.model.eval()(inputs_of(self.model, self._graph), self._graph))
