"""`--parts`: a folder with a Parquet file from each rank. It appears whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

from dgcn._util.access import Access
from dgcn._util.files import write_error
from dgcn._util.outputs import refuse_to_replace
from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import UsageError
from dgcn.predict.writers import PREDICTIONS


class Parts:
    """The ranks write into a hidden folder, which goes with `stack` unless it was finished. Collective."""

    def __init__(self, world: Communicator, stack: ExitStack, path: Path, overwrite: bool) -> None:
        self._world, self._overwrite = world, overwrite
        real, token = gather_json(world, [os.path.realpath(path), os.urandom(4).hex()])[0]
        self._path = Path(real)
        self._staging = self._path.with_name(f".{self._path.name}.{token}.partial")
        self.own = self._staging / f"part-{world.rank:05d}.parquet"
        self._refuse_to_replace()
        with together(world):
            if world.rank == 0:
                try:
                    self._staging.mkdir(0o700 if self._path.exists() else 0o777, parents=True)
                except OSError as error:
                    raise write_error(path, error) from None
                stack.callback(shutil.rmtree, self._staging, ignore_errors=True)
        with together(world):
            if not self._staging.is_dir():
                raise UsageError(f"--parts needs a shared folder, and rank {world.rank} cannot see {path}")

    def finish(self) -> None:
        """Call it once every rank's file is in place."""
        self._refuse_to_replace()  # A file may have appeared or changed during the work.
        with together(self._world):
            if self._world.rank == 0:
                try:
                    self._take_place()
                except OSError as error:
                    raise write_error(self._path, error) from None

    def _take_place(self) -> None:
        if (access := Access.of(self._path)) is None:
            self._staging.rename(self._path)
            return
        folder = os.open(self._staging, os.O_RDONLY)
        access.give_to(folder)
        os.close(folder)
        earlier = self._path.rename(self._staging.with_suffix(".earlier"))
        try:
            self._staging.rename(self._path)
        except OSError:
            earlier.rename(self._path)
            raise
        shutil.rmtree(earlier, ignore_errors=True)

    def _refuse_to_replace(self) -> None:
        """Not even --overwrite removes a file that is not a part. The ranks share the checking of those that are."""
        path, world = self._path, self._world
        with together(world):
            if path.exists() and not path.is_dir():
                raise UsageError(f"{path} is a file, and --parts writes a folder; remove it, or name another")
            names = sorted(os.listdir(path)) if path.exists() else []
            if other := next((name for name in names if not re.fullmatch(r"part-[0-9]{5,}\.parquet", name)), None):
                raise UsageError(f"replacing {path} would delete {path / other}; move that first, or name another")
            refuse_to_replace({path / name: PREDICTIONS for name in names[world.rank :: world.size]}, self._overwrite)
