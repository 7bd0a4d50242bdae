"""The ranks that a call from Python runs on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch

from dgcn._util.flags import declared
from dgcn.comm import Communicator
from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.launch import LaunchOptions, connect


def split_grid(settings: Mapping[str, Any]) -> tuple[dict[str, Any], Grid | None]:
    """The settings that are given, with the shape in place of a `Grid`; and that grid."""
    given = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(grid := given.get("grid"), Grid):
        return given, None
    for name in given.keys() & declared(LaunchOptions):
        raise UsageError(f"the grid's ranks have started already, so {name} would change nothing")
    return given | {"grid": str(grid.shape)}, grid


@contextmanager
def ranks_of(grid: Grid | None, options: LaunchOptions, *, alone: bool = False) -> Iterator[Communicator]:
    """Those of the grid; or else, for the length of the block, those of the launcher, or this process `alone`."""
    if grid is not None:
        yield grid.world
        return
    threads = torch.get_num_threads()
    try:
        with closing(connect(options, alone=alone)) as world:
            yield world
    finally:
        torch.set_num_threads(threads)
