"""Learning under the classic schedule."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.classic import DenseMatrix
from dgcn.classic.gcn import activate, convolve, dropout_mask
from dgcn.classic.graph import BlockedGraph
from dgcn.classic.loss import SplitCrossEntropy, gather_outputs
from dgcn.graph import Vertices
from dgcn.grid import Grid
from dgcn.kernels import Epilogue, KeyStream
from dgcn.nn import GCNConv
from dgcn.partition.source import GraphSource
from dgcn.runs.models import make_model
from dgcn.runs.record import RunRecord
from dgcn.summa import Normalised, SumAggregation
from dgcn.train.config import TrainConfig
from dgcn.train.scoring import Scoring, Validation


class ClassicLearner:
    """The stationary schedule's model holds the weights, but its `forward` is never called."""

    batches = 1
    on_sharded_rows = False

    def __init__(self, grid: Grid, source: GraphSource, config: TrainConfig, record: RunRecord | None) -> None:
        options, facts = config.model, source.facts
        self._grid, self._options = grid, options
        vertices = Vertices(grid, source, options.split, config.product.kernel)
        self.kernel = vertices.kernel
        self.scoring = Scoring(vertices, options, record)
        self._graph = BlockedGraph(vertices, source, Normalised() if options.normalize_adjacency else SumAggregation())
        self._cross_entropy: SplitCrossEntropy | None = None
        if facts.task == "multiclass" and options.parsed_class_weights is None:
            labels = vertices.y.where(vertices.train_mask, -1)
            self._cross_entropy = SplitCrossEntropy(self._graph, labels, facts.num_classes, self.scoring.training.size)
        self.model = make_model(options, facts.num_features, facts.num_classes, config.loop.seed).to(grid.device)
        self._layers = [layer for layer in self.model.modules() if isinstance(layer, GCNConv)]
        self._keys = KeyStream(config.loop.seed, "dropout", grid.device)

    def begin_epoch(self, epoch: int) -> None:
        self._keys.seek(epoch)

    def loss(self) -> Tensor:
        outputs = self._forward(self._options.input_dropout, self._options.dropout)
        with self._grid.timer.phase("loss"):
            if self._cross_entropy is not None:
                return self._cross_entropy(outputs)
            return self.scoring.loss_share(gather_outputs(self._graph, outputs))

    def validate(self) -> Validation | None:
        return self.scoring.validate(self._predict()) if self.scoring.validates else None

    def final_scores(self) -> dict[str, float]:
        return self.scoring.final_scores(self._predict())

    @torch.no_grad()
    def _predict(self) -> Tensor:
        return self._graph.to_slice(self._forward(0, 0))

    def _forward(self, input_dropout: float, dropout: float) -> DenseMatrix:
        graph, width = self._graph, sum(self._graph.features.columns)
        x = graph.matrix(activate(graph, graph.features.block, self._activation(False, width, input_dropout)), width)
        *hidden, last = self._layers
        relu = self._options.activation == "relu"
        for layer in hidden:
            x = convolve(graph, x, layer.lin.weight, layer.bias, self._activation(relu, layer.out_channels, dropout))
        return convolve(graph, x, last.lin.weight, last.bias, Epilogue())

    def _activation(self, relu: bool, width: int, rate: float) -> Epilogue:
        return Epilogue(None, relu, dropout_mask(self._graph, width, rate, self._keys.draw()) if rate > 0 else None)
