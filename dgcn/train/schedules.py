"""The grid and the learner that `--schedule` calls for."""

from __future__ import annotations

from dgcn.comm import Communicator, together
from dgcn.config.classic import beyond_classic, square_grid
from dgcn.grid import Grid
from dgcn.layout import GridShape
from dgcn.partition.source import GraphSource
from dgcn.reducers import make_reducer
from dgcn.runs.prepared import PreparedGraph
from dgcn.runs.record import RunRecord
from dgcn.runs.users_model import UsersModel
from dgcn.train.config import TrainConfig
from dgcn.train.kept import Kept
from dgcn.train.learner import Learner


def fixed_grid(world: Communicator, config: TrainConfig) -> GridShape | None:
    """The grid that the flags leave no choice about. Collective, and the last refusals come here, before any data."""
    shape = None if config.product.grid == "auto" else GridShape.parse(config.product.grid)
    if config.product.schedule == "classic":
        _refuse_reducer(world, config.updates.reducer)
        shape = shape or square_grid(world.size)
    if shape is not None:
        shape.require_size(world.size)
    return shape


def make_learner(
    grid: Grid,
    source: GraphSource,
    config: TrainConfig,
    record: RunRecord | None = None,
    users: UsersModel | None = None,
    kept: Kept | None = None,
) -> Learner:
    """`record` has the names of the classes and the scaling of the targets."""
    if config.product.schedule == "classic":
        from dgcn.train.classic import ClassicLearner

        return ClassicLearner(grid, source, config, record)
    if isinstance(source, PreparedGraph) and source.facts.task == "link":
        from dgcn.train.links import LinkLearner

        return LinkLearner(grid, source, config, record, users, kept or Kept())
    from dgcn.train.stationary import StationaryLearner

    return StationaryLearner(grid, source, config, record, users, kept or Kept())


def _refuse_reducer(world: Communicator, spec: str) -> None:
    with together(world):
        if make_reducer(spec, world).needs_whole_gradients:
            raise beyond_classic(f"gives each rank one block of a gradient, and --reducer {spec} needs all of it")
