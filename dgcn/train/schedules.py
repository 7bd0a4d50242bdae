"""The one place that knows which schedules there are."""

from __future__ import annotations

from dgcn.grid import Grid
from dgcn.partition.source import GraphSource
from dgcn.train.config import TrainConfig
from dgcn.train.learner import Learner
from dgcn.train.stationary import StationaryLearner


def make_learner(grid: Grid, source: GraphSource, config: TrainConfig) -> Learner:
    return StationaryLearner(grid, source, config)
