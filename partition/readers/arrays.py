"""Arrays in .npy and .npz files, read a block at a time and never through pickle."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.files import reading
from dgcn.partition.spill import Workspace, read_into, spans


class Array:
    """An array that is in memory, or mapped."""

    def __init__(self, name: str, values: np.ndarray) -> None:
        self.name, self.shape, self.dtype, self._values = name, values.shape, values.dtype, values

    def read(self) -> np.ndarray:
        return self._values

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        """Arrays that the receiver may overwrite."""
        for start, stop in spans(self.shape[0], rows):
            yield np.array(self._values[start:stop], order="C")

    def line_blocks(self, axis: int, index: int, step: int) -> Iterator[np.ndarray]:
        """One row (axis 0) or column (axis 1) of a matrix, in pieces."""
        line = self._values[index] if axis == 0 else self._values[:, index]
        for start, stop in spans(len(line), step):
            yield line[start:stop]

    def require_numbers(self) -> Array:
        if self.dtype.kind not in "biuf" or not self.shape:
            raise DataError(f"{self.name} must be an array of real numbers, not {self.dtype} of shape {self.shape}")
        return self


class _StoredArray(Array):
    """Read with plain reads, since a map's pages would count against the memory cap."""

    def __init__(self, name: str, opener: Callable[[], AbstractContextManager[IO[bytes]]], size: int, space: Workspace):
        self.name, self._opener, self._workspace = name, opener, space
        formats = np.lib.format
        with reading(name), opener() as file:
            read_header = (
                formats.read_array_header_1_0 if formats.read_magic(file)[0] == 1 else formats.read_array_header_2_0
            )
            self.shape, by_columns, self.dtype = read_header(file)
            self._start = file.tell()
        self._by_columns = by_columns and len(self.shape) > 1
        if self.dtype.hasobject:
            raise DataError(f"{name} holds pickled Python objects, which could run code; save it as numbers or text")
        if (needed := self._start + math.prod(self.shape) * self.dtype.itemsize) > size or min(
            self.shape, default=0
        ) < 0:
            raise DataError(f"{name} is truncated: the shape {self.shape} needs {needed:,} bytes, and it has {size:,}")

    def read(self) -> np.ndarray:
        count = math.prod(self.shape)
        flat = next(self._flat(0, count, max(count, 1)), np.empty(0, self.dtype))
        return flat.reshape(self.shape, order="F" if self._by_columns else "C")

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        count, width = self.shape[0], math.prod(self.shape[1:])
        if not self._by_columns:
            for flat in self._flat(0, count * width, max(rows * width, 1)):
                yield flat.reshape(-1, *self.shape[1:])
            return
        copy = self._workspace.spool(self.dtype)  # A compressed stream cannot seek from column to column.
        for flat in self._flat(0, count * width, max(rows * width, 1)):
            copy.append(flat)
        for start, stop in spans(count, rows):
            yield np.stack([copy[column * count + start : column * count + stop] for column in range(width)], axis=1)
        copy.close()

    def line_blocks(self, axis: int, index: int, step: int) -> Iterator[np.ndarray]:
        lines, length = self.shape[axis], self.shape[1 - axis]
        if axis == self._by_columns:
            return self._flat(index * length, (index + 1) * length, step)
        return (flat[index::lines] for flat in self._flat(0, lines * length, lines * step))

    def _flat(self, first: int, last: int, step: int) -> Iterator[np.ndarray]:
        with reading(self.name), self._opener() as file:
            file.seek(self._start + first * self.dtype.itemsize)
            for start, stop in spans(last - first, step):
                values = np.empty(stop - start, self.dtype)
                read_into(file, values)
                yield values


def open_npy(path: Path, workspace: Workspace) -> Array:
    with reading(path):
        return _StoredArray(str(path), lambda: open(path, "rb"), path.stat().st_size, workspace)


class NamedArrays(dict[str, Array]):
    def __init__(self) -> None:
        self.others: list[str] = []
        """The names of what else the file holds."""


class Archive:
    """The arrays of an .npz file, by name."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.name, self._workspace = str(path), workspace
        with reading(path), zipfile.ZipFile(path) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            self.others = [name for name in archive.namelist() if not name.endswith((".npy", "/"))]
        self._sizes = {info.filename.removesuffix(".npy"): info.file_size for info in members}

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __getitem__(self, key: str) -> Array:
        if key not in self._sizes:
            raise DataError(f"{self.name} has no array {key!r}, only {', '.join(self._sizes) or 'other files'}")

        @contextmanager
        def opener() -> Iterator[Any]:
            with zipfile.ZipFile(self.name) as archive, archive.open(f"{key}.npy") as member:
                yield member

        return _StoredArray(f"{self.name} ({key})", opener, self._sizes[key], self._workspace)
