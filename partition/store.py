"""Reading a store: a folder of .npy arrays in one vertex order, and a manifest."""

from __future__ import annotations

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.orders import even_bounds
from dgcn.partition.progress import Progress
from dgcn.partition.source import EdgeRows, GraphFacts, VertexRows
from dgcn.partition.spill import read_into

FORMAT = "dgcn-store"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
HEADER_BYTES = 128
"""Every array's .npy header is padded to this size."""

_REQUIRED = (
    "offsets",
    "columns",
    "loop_rows",
    "loop_weights",
    "features",
    "labels",
    "splits",
    "origins",
    "communities",
)
_OPTIONAL = ("weights", "signatures", "ids", "id_offsets", "id_bytes")


def is_store(path: Path) -> bool:
    """Whether the folder claims to be a store, of any version."""
    try:
        return json.loads((path / MANIFEST).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, TypeError, KeyError):
        return False


def foreign_files(path: Path) -> list[Path]:
    """What someone else put in a store's folder."""
    ours = {MANIFEST, *(f"{name}.npy" for name in (*_REQUIRED, *_OPTIONAL))}
    return [file for file in path.iterdir() if file.name not in ours and not file.match("blocks-*.png")]


def manifest_checksum(manifest: dict[str, Any]) -> str:
    content = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def open_store(path: str | os.PathLike[str]) -> Store:
    """Checks the manifest and the sizes of the files, and reads nothing else."""
    return Store(Path(path).expanduser())


class Store:
    """A graph on disk. Each read copies into a fresh array, so nothing stays mapped or open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = _read_manifest(path)
        self.facts = GraphFacts(**{name: manifest[name] for name in GraphFacts.__dataclass_fields__})
        self.order: str = manifest["order"]
        self.notes: list[str] = manifest["notes"]
        """What was inferred, merged or dropped when the store was written."""
        self.schema: dict[str, Any] = manifest["schema"]
        """What a model trained here expects of another graph, and its `class_names`."""
        self._arrays: dict[str, dict[str, Any]] = manifest["arrays"]
        self._identities = {name: self._identify(name) for name in (*_REQUIRED, *self._arrays)}

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def slice_bounds(self, slices: int) -> list[int]:
        cuts = self.manifest["cuts"]
        if cuts and slices > 0 and (len(cuts) - 1) % slices == 0:
            return cuts[:: (len(cuts) - 1) // slices]
        return even_bounds(self.facts.num_vertices, slices)

    def read_offsets(self, start: int, stop: int) -> np.ndarray:
        """int64 [stop − start + 1]: how many entries precede each of these rows, and the row after them."""
        offsets = self._read("offsets", start, stop + 1)
        if offsets[0] < 0 or offsets[-1] > self.facts.num_edges or np.any(offsets[1:] < offsets[:-1]):
            raise self._damaged("offsets", "its values do not ascend")
        return offsets

    def read_edges(self, start: int, stop: int) -> EdgeRows:
        offsets = self.read_offsets(start, stop)
        span = int(offsets[0]), int(offsets[-1])
        columns = self._read("columns", *span)
        if len(columns) and columns.view(np.uint32).max() >= self.facts.num_vertices:
            raise self._damaged("columns", "it names a vertex outside the graph")
        loop_rows = self._read("loop_rows", 0, self._arrays["loop_rows"]["shape"][0])
        first, last = map(int, np.searchsorted(loop_rows, [start, stop]))
        return EdgeRows(
            offsets - offsets[0],
            columns,
            self._read("weights", *span) if "weights" in self._arrays else None,
            loop_rows[first:last] - start,
            self._read("loop_weights", first, last),
        )

    def read_features(self, start: int, stop: int) -> np.ndarray:
        return self._read("features", start, stop)

    def read_vertices(self, start: int, stop: int) -> VertexRows:
        rows = VertexRows(*(self._read(name, start, stop) for name in ("labels", "splits", "origins", "communities")))
        if rows.labels.ndim == 1 and rows.labels.max(initial=-1) >= self.facts.num_classes:
            raise self._damaged("labels", "it names a class that the graph lacks")
        return rows

    def read_ids(self, start: int, stop: int) -> np.ndarray:
        """The user's own ids: int64, or an object array of str."""
        if "ids" in self._arrays:
            return self._read("ids", start, stop)
        offsets = self._read("id_offsets", start, stop + 1)
        text = self._read("id_bytes", int(offsets[0]), int(offsets[-1])).tobytes()
        ends = (offsets - offsets[0]).tolist()
        return np.array([text[ends[row] : ends[row + 1]].decode() for row in range(stop - start)], dtype=object)

    def read_signatures(self, start: int, stop: int) -> np.ndarray:
        """uint64: a hash of each vertex's features, or 0 where they do not tell it from the other vertices."""
        if "signatures" not in self._arrays:
            return np.zeros(stop - start, np.uint64)
        return self._read("signatures", start, stop)

    def verify(self, progress: Progress | None = None) -> None:
        """Reads every byte, and raises DataError at the first file whose checksum is wrong."""
        total = sum(map(_data_bytes, self._arrays.values()))
        with (progress or Progress()).bar("verifying", total, "B") as advance:
            for name, entry in self._arrays.items():
                digest = hashlib.sha256()
                with open(self._file(name), "rb") as file:
                    header = file.read(HEADER_BYTES)
                    while block := file.read(1 << 22):
                        digest.update(block)
                        advance(len(block))
                if header != array_header(entry["dtype"], entry["shape"]) or digest.hexdigest() != entry["sha256"]:
                    raise self._damaged(name, "its checksum is wrong")

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.npy"

    def _damaged(self, name: str, cause: str) -> DataError:
        return DataError(f"{self._file(name)} is damaged: {cause}; write the store again")

    def _identify(self, name: str) -> tuple[int, int]:
        try:
            status, expected = self._file(name).stat(), HEADER_BYTES + _data_bytes(self._arrays[name])
        except (OSError, KeyError):
            raise DataError(f"{self._file(name)} is missing; write the store again") from None
        if status.st_size != expected:
            raise self._damaged(name, f"it has {status.st_size:,} bytes, not {expected:,}")
        return status.st_size, status.st_mtime_ns

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        rows, *row_shape = self._arrays[name]["shape"]
        if not 0 <= start <= stop <= rows:
            raise IndexError(f"{self._file(name)} has no rows {start} to {stop}")
        values = np.empty((stop - start, *row_shape), self._arrays[name]["dtype"])
        try:
            with open(self._file(name), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != self._identities[name]:
                    raise DataError(f"{self.path} was rewritten while it was being read; start again")
                file.seek(HEADER_BYTES + start * math.prod(row_shape) * values.itemsize)
                read_into(file, values)
        except (OSError, EOFError) as error:
            raise DataError(f"cannot read {self._file(name)}: {error}") from None
        return values


def array_header(dtype: str, shape: list[int]) -> bytes:
    """A version 1.0 .npy header of a fixed size, so that it can be written after the data."""
    text = repr({"descr": dtype, "fortran_order": False, "shape": tuple(shape)}).ljust(HEADER_BYTES - 11) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


def _data_bytes(entry: dict[str, Any]) -> int:
    return math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize


def _read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except OSError as error:
        raise DataError(f"{path} is not a store: cannot read {file} ({error.strerror})") from None
    except ValueError:
        raise DataError(f"{file} is damaged: it is not JSON; write the store again") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DataError(f"{path} is not a store: {MANIFEST} belongs to something else")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise DataError(f"{path} has store format version {version}, and this dgcn reads version {FORMAT_VERSION}")
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise DataError(f"{file} is damaged: its checksum is wrong; write the store again")
    return manifest
