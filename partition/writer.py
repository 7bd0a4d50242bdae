"""Writing a store's files so that nothing half-written ever opens as a store."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from dgcn.errors import DataError, UsageError
from dgcn.partition.store import FORMAT, FORMAT_VERSION, HEADER_BYTES, MANIFEST, array_header, manifest_checksum


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arrays: dict[str, dict[str, Any]] = {}

    @contextmanager
    def array(self, name: str, dtype: str, row_shape: tuple[int, ...] = ()) -> Iterator[Any]:
        """Yields a function that appends rows."""
        digest, shape = hashlib.sha256(), [0, *row_shape]
        with open(self.folder / f"{name}.npy", "wb") as file:

            def append(rows: np.ndarray) -> None:
                data = np.ascontiguousarray(rows, dtype).reshape(-1).view(np.uint8).data
                digest.update(data)
                file.write(data)
                shape[0] += len(rows)

            file.seek(HEADER_BYTES)
            yield append
            file.seek(0)
            file.write(array_header(dtype, shape))
        self._arrays[name] = {"dtype": dtype, "shape": shape, "sha256": digest.hexdigest()}

    def write(self, name: str, dtype: str, blocks: Iterable[np.ndarray], row_shape: tuple[int, ...] = ()) -> None:
        with self.array(name, dtype, row_shape) as append:
            for block in blocks:
                append(block)

    def finish(self, fields: dict[str, Any]) -> None:
        """The manifest comes last, once the arrays are on the disk."""
        for name in self._arrays:
            _sync(self.folder / f"{name}.npy")
        manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **fields, "arrays": self._arrays}
        manifest["checksum"] = manifest_checksum(manifest)
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=1, allow_nan=False) + "\n")
        _sync(self.folder / MANIFEST)


@contextmanager
def writing_store(path: Path) -> Iterator[StoreWriter]:
    """Writes in a hidden folder beside `path`, which takes the place of whatever is at `path` only on success."""
    staging = path.with_name(f".{path.name}.partial")
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):
            new, old = staging / "new", staging / "old"
            try:
                if old.exists() and not path.exists():
                    old.rename(path)  # A run was killed between its two renames.
                for leftover in (new, old):
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield StoreWriter(new)
                if path.exists():
                    path.rename(old)
                new.rename(path)
            finally:
                if old.exists() and not path.exists():
                    old.rename(path)
                shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise UsageError(f"another process is writing {path}") from None
    except OSError as error:
        raise DataError(f"cannot write the store {path}: {error.strerror or error}") from None


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())
