"""The one place that knows which schedules there are, and what each cannot do. Importing it does not import torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from dgcn.errors import UsageError
from dgcn.layout import GridShape

if TYPE_CHECKING:
    from dgcn.comm import Communicator
    from dgcn.grid import Grid
    from dgcn.partition.source import GraphSource
    from dgcn.runs.record import RunRecord
    from dgcn.train.config import TrainConfig
    from dgcn.train.learner import Learner

_CLASSIC_NEEDS = {
    "model": "gcn",
    "norm": "none",
    "residual": False,
    "recompute": False,
    "activation_bits": 32,
    "dtype": "float32",
}


def refuse_flags(config: TrainConfig) -> None:
    """Raise for what the flags alone rule out."""
    if config.product.schedule != "classic":
        return
    flags = config.flags()
    for name, needed in _CLASSIC_NEEDS.items():
        if flags[name] != needed:
            value = "" if flags[name] is True else f" {flags[name]}"
            raise _beyond_classic(f"does not support --{name.replace('_', '-')}{value}")
    if config.product.grid != "auto":
        shape = GridShape.parse(config.product.grid)
        if shape.rows != shape.columns:
            raise _beyond_classic(f"needs a square grid, not {shape}")
    if config.launch.nproc is not None:
        _square(config.launch.nproc)


def fixed_grid(world: Communicator, config: TrainConfig) -> Grid | None:
    """The grid that the flags leave no choice about. Collective, and the last refusals come here, before any data."""
    from dgcn.grid import Grid

    shape = None if config.product.grid == "auto" else GridShape.parse(config.product.grid)
    if config.product.schedule == "classic":
        _refuse_reducer(world, config.updates.reducer)
        shape = shape or _square(world.size)
    return None if shape is None else Grid(world, shape)


def make_learner(grid: Grid, source: GraphSource, config: TrainConfig, record: RunRecord | None = None) -> Learner:
    """`record` has the names of the classes and the scaling of the targets."""
    if config.product.schedule == "classic":
        from dgcn.train.classic import ClassicLearner

        return ClassicLearner(grid, source, config, record)
    from dgcn.train.stationary import StationaryLearner

    return StationaryLearner(grid, source, config, record)


def _square(ranks: int) -> GridShape:
    side = math.isqrt(ranks)
    if side * side != ranks:
        raise _beyond_classic(f"needs a square number of ranks, such as {side**2} or {(side + 1) ** 2}, not {ranks}")
    return GridShape(side, side)


def _refuse_reducer(world: Communicator, spec: str) -> None:
    from dgcn.comm import together
    from dgcn.reducers import make_reducer

    with together(world):
        if make_reducer(spec, world).needs_whole_gradients:
            raise _beyond_classic(f"gives each rank one block of a gradient, and --reducer {spec} needs all of it")


def _beyond_classic(reason: str) -> UsageError:
    return UsageError(f"the classic schedule {reason}; use --schedule stationary")
