"""`--grid auto`."""

from __future__ import annotations

from dgcn.comm import Communicator
from dgcn.partition.store import Store
from dgcn.shape import GridShape
from dgcn.train.config import TrainConfig


def choose_grid(world: Communicator, store: Store, config: TrainConfig) -> tuple[GridShape, str]:
    """The same shape on every rank, and the reason for it. Collective."""
    return GridShape.near_square(world.size), "the shape nearest to a square"
