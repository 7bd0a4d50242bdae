"""The process grid: one rank's coordinates and the groups that it belongs to."""

from __future__ import annotations

from functools import cached_property
from types import TracebackType
from typing import Any, NoReturn

from dgcn.comm import Communicator
from dgcn.comm.timing import PhaseTimer
from dgcn.errors import UsageError
from dgcn.layout import GridShape


class Grid:
    """A job's ranks in R rows and C columns, from `dgcn.start`. A `with` block closes it.

    Attributes:
        rank: this process's number; that of rank (i, j) is i·C + j.
        world_size: the number of ranks.
        shape: has `rows` and `columns`, and prints as "2x3".
        device: where this rank computes.
    """

    def __init__(self, world: Communicator, shape: GridShape | str | None = None) -> None:
        if isinstance(shape, str):
            shape = GridShape.parse(shape)
        shape = shape or GridShape.near_square(world.size)
        shape.require_size(world.size)
        self.world = world
        self.shape = shape
        self.rank = world.rank
        self.world_size = world.size
        self.device = world.device
        self.row, self.column = divmod(world.rank, shape.columns)
        self.row_group = world.split([shape.row_ranks(row) for row in range(shape.rows)])
        self.column_group = world.split([shape.column_ranks(column) for column in range(shape.columns)])
        self.timer = PhaseTimer(world.traffic, world.device)

    @cached_property
    def transpose_group(self) -> Communicator:
        # Ranks (i, j) and (j, i), alone on the diagonal. The first use is collective.
        side = self.shape.rows
        if side != self.shape.columns:
            raise UsageError(f"only a square grid has transpose partners, and this one is {self.shape}")
        return self.world.split([sorted({i * side + j, j * side + i}) for i in range(side) for j in range(i, side)])

    @property
    def size(self) -> NoReturn:
        # Scripts divided their penalties by it, which would now weaken them without a word.
        raise UsageError(
            "grid.size is gone. If it divides a term of the loss, delete the division: every term now counts once. "
            "The number of ranks is grid.world_size"
        )

    def close(self) -> None:
        """Leave the job."""
        self.world.close()

    def __enter__(self) -> Grid:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        """A copy of a model goes on using the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError("a grid cannot be saved, nor can a model or graph that holds one; save model.state_dict()")

    def __repr__(self) -> str:
        return f"Grid({self.shape}, rank={self.rank}, device={self.device}, transport={self.world.transport})"
