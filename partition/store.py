"""Reading a store: a folder of .npy arrays in one vertex order, and a manifest."""

from __future__ import annotations

import bisect
import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.cache_folder import is_cached
from dgcn.partition.chunks import ArrayFile, Damage
from dgcn.partition.format_1 import Format1File
from dgcn.partition.id_keys import sided_keys
from dgcn.partition.orders import even_bounds
from dgcn.partition.progress import Progress
from dgcn.partition.source import EdgeRows, GraphFacts, VertexRows

FORMAT = "dgcn-store"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"

_READERS = {1: Format1File, 2: ArrayFile}
"""By format version."""
_UNDERSTOOD: frozenset[str] = frozenset({"links", "sides"})
"""What a manifest may list under `requires`: additions that a reader must not ignore."""
_DAMAGED = "damaged"
"""The file that marks a cached store in which a read has found damage."""
_LOOPS_AT_ONCE = 1 << 13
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


def is_store(path: Path) -> bool:
    """Whether the folder claims to be a store, of any version."""
    try:
        return json.loads((path / MANIFEST).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, TypeError, KeyError):
        return False


def manifest_checksum(manifest: dict[str, Any]) -> str:
    content = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a store. This checks the manifest and the sizes of the files; the values are checked as they are read.

    Args:
        path: the folder that `dgcn partition --out` wrote.

    Returns:
        A store to pass to `dgcn.distribute`. Its `facts` are the graph's sizes and task, and its `schema` is the
        feature columns, transforms and `class_names`. `read_ids(start, stop)` gives the original ids of a range of
        vertices in the store's order.

    Raises:
        DataError: the folder is not a store, is damaged, or has a later format.
    """
    return Store(Path(path).expanduser())


class Store:
    """A graph on disk. Each read checks what it copies into a fresh array, and nothing stays mapped or open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = _read_manifest(path)
        self.facts = GraphFacts(
            **{name: manifest[name] for name in GraphFacts.__dataclass_fields__ if name in manifest}
        )
        self.order: str = manifest["order"]
        self.notes: list[str] = manifest["notes"]
        """What was inferred, merged or dropped when the store was written."""
        self.warnings: list[str] = manifest.get("warnings", [])
        """What is rarely meant, such as a feature that is the label."""
        self.schema: dict[str, Any] = manifest["schema"]
        """What a model trained here expects of another graph, and its `class_names`."""
        reader = _READERS[manifest["format_version"]]
        self._arrays = {name: reader(self._file(name), entry) for name, entry in manifest["arrays"].items()}
        if os.path.exists(path / _DAMAGED) and is_cached(path):
            raise DataError(f"{path} is damaged; name the files that it was made from, and it is written again")
        self._identities = {name: self._identify(name) for name in (*_REQUIRED, *self._arrays)}

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    @property
    def digests(self) -> dict[str, str]:
        """By array. Two stores of one format hold the same values in the same order if these are equal."""
        return {name: array.digest for name, array in self._arrays.items()}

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
        skipped, loop_rows = self._loops_around(start, stop)
        first, last = map(int, np.searchsorted(loop_rows, [start, stop]))
        return EdgeRows(
            offsets - offsets[0],
            columns,
            self._read("weights", *span) if "weights" in self._arrays else None,
            loop_rows[first:last] - start,
            self._read("loop_weights", skipped + first, skipped + last),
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

    def read_keys(self, start: int, stop: int) -> np.ndarray:
        """uint64: what stands for each vertex's id."""
        return sided_keys(self.read_ids(start, stop), self._read("origins", start, stop), self.facts.num_sources)

    def count_pairs(self, name: str) -> int:
        return self._arrays[name].rows

    def read_pairs(self, name: str, part: int = 0, parts: int = 1) -> np.ndarray:
        """int32 [2, pairs]: an even share of one of `HELD_OUT`, by the positions of the natural order."""
        pairs = self._read(name, *even_bounds(self.count_pairs(name), parts)[part : part + 2])
        if pairs.size and pairs.view(np.uint32).max() >= self.facts.num_vertices:
            raise self._damaged(name, "it names a vertex outside the graph")
        return np.ascontiguousarray(pairs.T)

    def read_signatures(self, start: int, stop: int) -> np.ndarray:
        """uint64: a hash of each vertex's features, or 0 where they do not tell it from the other vertices."""
        if "signatures" not in self._arrays:
            return np.zeros(stop - start, np.uint64)
        return self._read("signatures", start, stop)

    def verify(self, progress: Progress | None = None) -> None:
        """Reads every byte, and raises DataError at the first that is wrong."""
        total = sum(array.data_bytes for array in self._arrays.values())
        with (progress or Progress()).bar("verifying", total, "B") as advance:
            for name, array in self._arrays.items():
                with self._reading(name):
                    for count in array.verify():
                        advance(count)

    def _loops_around(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """A stretch of `loop_rows` that has all from `start` to `stop`, and how many come before it."""
        count = self._arrays["loop_rows"].rows
        marks = range(_LOOPS_AT_ONCE, count, _LOOPS_AT_ONCE)
        before = bisect.bisect_left(marks, start, key=lambda index: self._read("loop_rows", index, index + 1)[0])
        first = before * _LOOPS_AT_ONCE
        stretches = [self._read("loop_rows", first, min(first + _LOOPS_AT_ONCE, count))]
        for mark in marks[before:]:
            if stretches[-1][-1] >= stop:
                break
            stretches.append(self._read("loop_rows", mark, min(mark + _LOOPS_AT_ONCE, count)))
        return first, np.concatenate(stretches)

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.npy"

    def _damaged(self, name: str, cause: str) -> DataError:
        advice = "write the store again"
        with suppress(OSError):
            if is_cached(self.path):
                (self.path / _DAMAGED).touch()
                advice = "the next run on its source files writes it again"
        return DataError(f"{self._file(name)} is damaged: {cause}; {advice}")

    def _identify(self, name: str) -> tuple[int, int]:
        try:
            status, expected = self._file(name).stat(), self._arrays[name].file_bytes
        except (FileNotFoundError, KeyError):
            raise DataError(f"{self._file(name)} is missing; write the store again") from None
        except OSError as error:
            raise DataError(f"cannot read {self._file(name)}: {error.strerror}") from None
        if status.st_size != expected:
            raise self._damaged(name, f"it has {status.st_size:,} bytes, not {expected:,}")
        return status.st_size, status.st_mtime_ns

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        with self._reading(name):
            return self._arrays[name].read(start, stop)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Damage, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EIO:
                raise DataError(f"cannot read {self._file(name)}: {error.strerror}") from None
            with suppress(OSError):
                status = self._file(name).stat()
                if (status.st_size, status.st_mtime_ns) != self._identities[name]:
                    raise DataError(f"{self.path} was rewritten while it was being read; start again") from None
            raise self._damaged(name, str(error)) from None


def _read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except OSError as error:
        raise DataError(f"{path} is not a store: cannot read {file} ({error.strerror})") from None
    except (ValueError, RecursionError):
        raise DataError(f"{file} is damaged: it is not JSON; write the store again") from None
    if not isinstance(manifest, dict) or (manifest.get("format") != FORMAT and "fingerprint" not in manifest):
        raise DataError(f"{path} is not a store: {MANIFEST} belongs to something else")
    # Every version has this checksum, which tells a newer store from a damaged version number.
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise DataError(f"{file} is damaged: its checksum is wrong; write the store again")
    if (version := manifest["format_version"]) not in _READERS:
        raise DataError(f"{path} has store format version {version}, and this dgcn reads up to {FORMAT_VERSION}")
    if unknown := sorted(set(manifest.get("requires", ())) - _UNDERSTOOD):
        raise DataError(f"{path} requires {', '.join(unknown)}, which this dgcn does not know; upgrade dgcn")
    return manifest
