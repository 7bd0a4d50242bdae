"""One rank's slice of the vertices, without edges or features."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.kernels import make_kernel
from dgcn.layout import Layout
from dgcn.partition.source import TEST, TRAIN, VALIDATION

if TYPE_CHECKING:
    from dgcn.grid import Grid
    from dgcn.partition.source import GraphSource, VertexRows


class Vertices:
    """`y`, the masks and `origins`, each row's index in the original graph. Building is collective."""

    def __init__(
        self, grid: Grid, source: GraphSource, split: int = 0, kernel: str = "auto", dtype: torch.dtype = torch.float32
    ) -> None:
        self.grid = grid
        self.facts = facts = source.facts
        self.layout = Layout(grid.shape, tuple(source.slice_bounds(grid.world_size)), facts.num_edges)
        self.positions = span = range(*self.layout.bounds[grid.rank : grid.rank + 2])
        """The slice, in the source's vertex order."""

        with together(grid.world):
            check_split(split, facts.num_splits)
            self.kernel = make_kernel(kernel, grid.device, dtype)
            rows = source.read_vertices(span.start, span.stop)
        self.positive_class = 1
        """Of two classes, the one that the average precision is for."""
        self.y = torch.from_numpy(rows.labels).to(grid.device)
        self.origins = torch.from_numpy(rows.origins).to(grid.device)
        self.communities = torch.from_numpy(rows.communities).to(grid.device)
        self.take_split(rows, split)

    def take_split(self, rows: VertexRows, split: int) -> None:
        roles = torch.from_numpy(rows.splits[:, split]) if self.facts.num_splits else torch.zeros(len(self.positions))
        self.train_mask, self.val_mask, self.test_mask = (
            (roles == role).to(self.grid.device) for role in (TRAIN, VALIDATION, TEST)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Vertices:
        """A copy of a model that holds its graph goes on using the same one."""
        return self


def check_kind(value: object, kind: type, maker: str) -> None:
    """The grid, the graph and its labels are easily mixed up."""
    if not isinstance(value, kind):
        raise UsageError(f"expected what {maker} returns, not a {type(value).__name__}")


def check_split(split: int, count: int) -> None:
    if not 0 <= split < max(1, count):
        raise UsageError(f"there is no split {split}: the graph has {count}, counted from 0")
