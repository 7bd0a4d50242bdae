"""Learning under the stationary schedule."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.nn.models import Network
from dgcn.partition.source import GraphSource
from dgcn.runs.models import keeps_features, make_model, rehearses_narrowly
from dgcn.runs.network import network_on
from dgcn.runs.record import RunRecord
from dgcn.runs.users_model import UsersModel
from dgcn.train.config import TrainConfig
from dgcn.train.kept import Kept
from dgcn.train.scoring import Scoring, Validation


def lay_out(grid: Grid, source: GraphSource, config: TrainConfig, record: RunRecord | None, kept: Kept) -> LocalGraph:
    product, options, seed = config.product, config.model, config.loop.seed
    settings: dict[str, Any] = {
        "kernel": product.kernel,
        "dtype": torch.bfloat16 if product.dtype == "bf16" else torch.float32,
        "activation_bits": product.activation_bits,
        "overlap": product.overlap,
        "keep_features": keeps_features(options),
        "caches_set_up": True,
    }
    # Evaluation uses a constant product only if training has made it, and rounds otherwise without. So a graph goes
    # on only to a job that makes the same ones.
    changes = options.input_dropout, options.edge_dropout, options.embedding_dim, not config.loop.epochs
    constants = options.model, options.aggr, options.normalize_adjacency, options.residual, any(changes)
    features = record and record.scaling, source.facts.num_features
    key = settings, object() if options.is_users else constants, features
    graph = kept.get("graph", key, lambda: LocalGraph(grid, source, split=options.split, **settings))
    graph.take_split(source.read_vertices(graph.positions.start, graph.positions.stop), options.split)
    graph.dropout_keys.reseed(seed)
    graph.rounding_keys.reseed(seed)
    return graph


class StationaryLearner:
    batches = 1

    def __init__(
        self,
        grid: Grid,
        source: GraphSource,
        config: TrainConfig,
        record: RunRecord | None,
        users: UsersModel | None,
        kept: Kept,
    ) -> None:
        self._options = options = config.model
        self._graph = graph = lay_out(grid, source, config, record, kept)
        self.kernel = graph.kernel
        self.scoring = Scoring(graph, options, record)
        self._network = network = network_on(graph, source, options, source.facts.num_classes, config.loop.seed, users)
        self.model, self.on_sharded_rows = network.model, network.on_sharded_rows
        masks = options.split, config.output.init_from  # Starting weights withhold what they have seen.
        self._training, self._validation = kept.get(
            "pruning", masks, lambda: (graph.prune(graph.train_mask), graph.prune(graph.val_mask))
        )

    def understudy(self) -> StationaryLearner:
        """What makes this learner's plans soonest when it takes a step."""
        graph, classes = self._graph, self._graph.facts.num_classes
        if not rehearses_narrowly(self._options, classes, graph.grid.device.type):
            return self
        twin = copy.copy(self)
        twin.model = make_model(replace(self._options, hidden=1), graph.facts.num_features, classes, seed=0)
        twin._network = Network(twin.model, graph)
        return twin

    def begin_epoch(self, epoch: int) -> None:
        self._graph.begin_epoch(epoch)

    def loss(self) -> Tensor:
        self.model.train()
        outputs = self._network.outputs(self._training)
        with self._graph.grid.timer.phase("loss"):
            return self.scoring.loss_share(outputs)

    @torch.no_grad()
    def validate(self) -> Validation | None:
        self.model.eval()
        return self.scoring.validate(self._network.outputs(self._validation)) if self.scoring.validates else None

    @torch.no_grad()
    def final_scores(self) -> dict[str, float]:
        self.model.eval()
        return self.scoring.final_scores(self._network.outputs())
