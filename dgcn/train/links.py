"""Learning to predict links."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dgcn.grid import Grid
from dgcn.nn.links import SliceLinks, decoder_of
from dgcn.runs.network import network_on
from dgcn.runs.prepared import PreparedGraph
from dgcn.runs.record import RunRecord
from dgcn.runs.users_model import UsersModel
from dgcn.summa import Decoder
from dgcn.train.config import TrainConfig
from dgcn.train.kept import Kept
from dgcn.train.link_scoring import LinkScoring
from dgcn.train.scoring import Validation
from dgcn.train.stationary import lay_out


class LinkLearner:
    def __init__(
        self,
        grid: Grid,
        source: PreparedGraph,
        config: TrainConfig,
        record: RunRecord | None,
        users: UsersModel | None,
        kept: Kept,
    ) -> None:
        options = config.model
        self._graph = graph = lay_out(grid, source, config, record, kept)
        self.kernel = graph.kernel
        self._links = links = SliceLinks(graph, options.loss, options.negatives)
        self.scoring = LinkScoring(links, source.store, options)
        self._network = network = network_on(graph, source, options, 0, config.loop.seed, users)
        self.model, self.on_sharded_rows = network.model, network.on_sharded_rows
        self.batches = -(-links.num_edges // (options.batch_size or links.num_edges))
        self._remaining: Iterator[Tensor] = iter(())

    def begin_epoch(self, epoch: int) -> None:
        self._graph.begin_epoch(epoch)
        self._remaining = iter(self._links.batches(self.batches) if self.batches > 1 else ())

    def loss(self) -> Tensor:
        return self._links.loss_share(*self._encode(training=True), next(self._remaining, None))

    @torch.no_grad()
    def validate(self) -> Validation | None:
        return self.scoring.validate(*self._encode(training=False)) if self.scoring.validates else None

    @torch.no_grad()
    def final_scores(self) -> dict[str, float]:
        return self.scoring.final_scores(*self._encode(training=False))

    def _encode(self, *, training: bool) -> tuple[Tensor, Decoder]:
        self.model.train(training)
        return self._network.outputs(), decoder_of(self._network.decoder, self._graph.dropout_keys)
