"""Writing a store's files so that nothing half-written ever opens as a store."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dgcn._util.files import read_json
from dgcn._util.lock import Lock, LockHeldError
from dgcn._util.outputs import doubt_about
from dgcn.errors import DataError, UsageError
from dgcn.partition.chunks import ArrayFile, ArrayWriter
from dgcn.partition.modes import copy_access, limit_access, make_private
from dgcn.partition.store import FORMAT, FORMAT_VERSION, MANIFEST, is_store, manifest_checksum

PICTURE = "block picture"
"""The one other kind of output that a store's folder may hold."""

_SYNC_BYTES = 64 << 20


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.steps = folder, folder.with_name("steps")
        self.sources: list[Path] = []
        """A new store is no more readable than these files."""
        self.arrays: dict[str, dict[str, Any]] = {}
        """The manifest's entries of those that are finished."""
        self.is_resumable = False
        """Whether an interruption leaves the work for the next process."""

    def keep_only(self, arrays: dict[str, dict[str, Any]]) -> None:
        """Of what an earlier process wrote. Raises `Damage` unless these are sound."""
        self.arrays = {}
        for file in set(self.folder.iterdir()) - {self.folder / f"{name}.npy" for name in arrays}:
            file.unlink()
        for name, entry in arrays.items():
            deque(ArrayFile(self.folder / f"{name}.npy", entry).verify(), maxlen=0)
        self.arrays = arrays

    @contextmanager
    def array(self, name: str, dtype: str, row_shape: tuple[int, ...] = ()) -> Iterator[Any]:
        """Yields a function that appends rows. They go to the disk meanwhile, or `finish` would wait for them all."""
        with open(self.folder / f"{name}.npy", "wb") as file, ThreadPoolExecutor(1) as disk:
            writer, syncs = ArrayWriter(file, dtype, row_shape), list[Future[None]]()

            def append(rows: np.ndarray) -> None:
                writer.append(rows)
                if file.tell() > _SYNC_BYTES * (len(syncs) + 1):
                    syncs.append(disk.submit(os.fsync, file.fileno()))

            yield append
            for sync in syncs:
                sync.result()
            self.arrays[name] = writer.finish()

    def write(self, name: str, dtype: str, blocks: Iterable[np.ndarray], row_shape: tuple[int, ...] = ()) -> None:
        with self.array(name, dtype, row_shape) as append:
            for block in blocks:
                append(block)

    def finish(self, fields: dict[str, Any]) -> None:
        """The manifest comes last, once the arrays are on the disk."""
        for name in self.arrays:
            _sync(self.folder / f"{name}.npy")
        manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "requires": [], **fields}
        manifest["arrays"] = self.arrays
        manifest["checksum"] = manifest_checksum(manifest)
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=1, allow_nan=False) + "\n")
        _sync(self.folder / MANIFEST)


@contextmanager
def writing_store(path: Path) -> Iterator[StoreWriter]:
    """Writes in a hidden, private folder beside `path`, and takes the place of a store at `path` only on success."""
    staging = path.with_name(f".{path.name}.partial")
    try:
        make_private(staging)
        with closing(Lock(staging / "held", patience=0)) as lock:
            new, old = staging / "new", staging / "old"
            writer, is_left = StoreWriter(new), False
            try:
                if old.exists() and not path.exists():
                    old.rename(path)  # A run was killed between its two renames.
                shutil.rmtree(old, ignore_errors=True)
                new.mkdir(exist_ok=True)
                new.chmod(0o700 | new.stat().st_mode)
                yield writer
                if not lock.held:
                    raise LockHeldError("it took this one for dead")
                shutil.rmtree(writer.steps, ignore_errors=True)
                writer.is_resumable = False
                check_replaceable(path)  # Files may have been put there in the meantime.
                limit_access(new, writer.sources)
                if path.exists():
                    _keep_access(path, new)
                    path.rename(old)
                new.rename(path)
            except KeyboardInterrupt:
                if not (is_left := writer.is_resumable):
                    raise
                raise KeyboardInterrupt(f"the same command goes on from what is kept in {staging}") from None
            finally:
                if old.exists() and not path.exists():
                    old.rename(path)
                if lock.held and not is_left:
                    with suppress(OSError):
                        new.chmod(0o700)  # It may have taken a read-only mode from the old store.
                    for folder in (new, old, writer.steps):
                        shutil.rmtree(folder, ignore_errors=True)
                    lock.close()
                    with suppress(OSError):
                        staging.rmdir()
    except LockHeldError as error:
        raise UsageError(f"another process is writing {path} ({error})") from None
    except OSError as error:
        raise DataError(f"cannot write the store {path}: {error.strerror or error}") from None


def check_replaceable(path: Path) -> None:
    """Refuses unless all that is at `path` was written by dgcn."""
    if not path.exists() or (path.is_dir() and not os.listdir(path)):
        return
    if not is_store(path):
        raise UsageError(f"{path} exists and is not a store with a sound manifest; choose a new folder for --out")
    manifest = read_json(path / MANIFEST)
    ours = {MANIFEST, *(f"{name}.npy" for name in manifest.get("arrays", ()))}
    for file in sorted(path.iterdir()):
        # The pictures in a store of format 1 bear no mark.
        old_picture = manifest.get("format_version") == 1 and re.fullmatch(r"blocks-\d+(x\d+)?\.png", file.name)
        picture = file.match("blocks-*.png") and file.is_file() and not doubt_about(file, PICTURE)
        if file.is_dir() or not (file.name in ours or picture or old_picture):
            raise UsageError(f"replacing the store {path} would delete {file}; move that first")


def _keep_access(old: Path, new: Path) -> None:
    """An array that the old store lacks is treated as its most private one."""
    files = [file for file in old.glob("*.npy") if file.exists()]
    strictest = min(files, key=lambda file: (file.stat().st_mode & 0o044).bit_count(), default=None)
    for file in new.iterdir():
        if (model := old / file.name if (old / file.name).exists() else strictest) is not None:
            copy_access(model, file)
    copy_access(old, new)


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())
