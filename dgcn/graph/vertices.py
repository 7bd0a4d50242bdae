"""One rank's slice of the vertices, without edges or features."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from dgcn.comm import gather_json, together
from dgcn.errors import UsageError
from dgcn.kernels import make_kernel
from dgcn.layout import Layout
from dgcn.partition.source import TEST, TRAIN, VALIDATION

if TYPE_CHECKING:
    from dgcn.grid import Grid
    from dgcn.partition.source import GraphSource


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
        roles = torch.from_numpy(rows.splits[:, split]) if facts.num_splits else torch.zeros(len(span))
        self.train_mask, self.val_mask, self.test_mask = (
            (roles == role).to(grid.device) for role in (TRAIN, VALIDATION, TEST)
        )

    @overload
    def gather(self, values: Tensor) -> Tensor: ...

    @overload
    def gather(self, values: Tensor, *, to: int) -> Tensor | None: ...

    def gather(self, values: Tensor, *, to: int | None = None) -> Tensor | None:
        """All ranks' rows in the original vertex order, detached. Collective.

        Args:
            values: a row for each vertex of the slice.
            to: the one rank that gets the rows, while the others get None. By default all do.
        """
        world, own = self.grid.world, len(self.origins)
        with together(world):
            if to is not None and not 0 <= to < world.size:
                raise UsageError(f"there is no rank {to} to gather to: the job has {world.size}")
            if values.shape[:1] != (own,):
                raise UsageError(f"gather needs a row for each of a rank's {own} vertices, not {list(values.shape)}")
        kinds = set(gather_json(world, f"{values.dtype}{list(values.shape[1:])}"))
        if len(kinds) > 1:
            raise UsageError(f"the ranks gather different rows: {' and '.join(sorted(kinds))}")

        def collect(rows: Tensor, root: int) -> Tensor:
            sent = [own if peer == root else 0 for peer in range(world.size)]
            received = self.layout.sizes(list(range(world.size))) if world.rank == root else [0] * world.size
            arrived = rows.new_empty(sum(received), *rows.shape[1:])
            world.all_to_all(arrived, rows, received, sent, kind="control").wait()
            return arrived

        rows, origins = (
            collect(part.detach().to(world.device).contiguous(), to or 0) for part in (values, self.origins)
        )
        whole = rows.new_empty(len(rows) if to is not None else self.facts.num_vertices, *rows.shape[1:])
        whole[origins] = rows
        if to is None:
            world.broadcast(whole, 0, kind="control").wait()
        return whole if to in (None, world.rank) else None

    def check_mask(self, mask: Tensor) -> Tensor:
        rows = len(self.origins)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (rows,):
            found = f"{mask.dtype}{list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
            raise UsageError(
                f"a mask has one bool for each of this rank's {rows} vertices, and this is {found}; make one with "
                "whole_mask[graph.origins] or torch.isin(graph.origins, indices)"
            )
        return mask.to(self.grid.device)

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
