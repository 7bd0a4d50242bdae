"""The memory budget, and the temporary arrays that hold what does not fit in it."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from dgcn.partition.progress import Progress


def read_into(file: Any, array: np.ndarray) -> None:
    """Fills a contiguous array from the file's position."""
    view = array.reshape(-1).view(np.uint8).data
    while len(view):
        count = file.readinto(view[: 1 << 24])  # Compressed streams copy what they are asked for.
        if not count:
            raise EOFError("the file ends early")
        view = view[count:]


def spans(total: int, step: int) -> Iterator[tuple[int, int]]:
    for start in range(0, total, step):
        yield start, min(start + step, total)


def row_spans(offsets: np.ndarray, entries: int) -> Iterator[tuple[int, int]]:
    """Ranges of CSR rows with at most `entries` entries and rows each; a longer row stands alone."""
    start, rows = 0, len(offsets) - 1
    while start < rows:
        stop = int(np.searchsorted(offsets, int(offsets[start]) + entries, side="right")) - 1
        stop = min(max(stop, start + 1), start + entries)
        yield start, stop
        start = stop


class Spool:
    """A one-dimensional array in a file: appended to, then sliced."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike) -> None:
        self._file, self._dtype, self._length = file, np.dtype(dtype), 0

    def __len__(self) -> int:
        return self._length

    def append(self, values: np.ndarray) -> None:
        self._file.seek(self._length * self._dtype.itemsize)
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self._length += len(values)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._length)
        values = np.empty(stop - start, self._dtype)
        self._file.seek(start * self._dtype.itemsize)
        read_into(self._file, values)
        return values

    def close(self) -> None:
        self._file.close()


class Workspace(ExitStack):
    """Sizes chunks to a memory cap. Its files have no name, so not even a killed process leaves them behind."""

    def __init__(self, folder: Path | None, memory: int) -> None:
        """With no folder, everything stays in memory."""
        super().__init__()
        self.folder, self.memory = folder, memory
        # Merging weighted entries holds about 80 bytes for each. Past 2^24, longer runs only cost page faults.
        self.run_entries = min(max(memory // 96, 64), 1 << 24)
        self.chunk_entries = min(self.run_entries, 1 << 18)
        self.block_bytes = min(max(memory // 32, 1024), 1 << 24)
        self.bucket_bytes = min(memory // 4, 1 << 28)

    def block_rows(self, width: int) -> int:
        return max(1, self.block_bytes // (4 * max(width, 1)))

    def file(self) -> IO[bytes]:
        return self.enter_context(io.BytesIO() if self.folder is None else tempfile.TemporaryFile(dir=self.folder))

    def spool(self, dtype: DTypeLike) -> Spool:
        return Spool(self.file(), dtype)

    def in_order(
        self, blocks: Iterable[tuple[np.ndarray, np.ndarray]], count: int, width: int, progress: Progress
    ) -> Iterator[np.ndarray]:
        """Takes float32 rows with their positions in any order, and yields all `count` rows in a reused buffer."""
        step = max(1, self.bucket_bytes // (4 * width))
        bucket = np.empty((min(step, count), width), np.float32)
        if count <= step:
            for positions, rows in blocks:
                bucket[positions] = rows
            yield bucket
            return
        spilled_positions, spilled_rows = self.spool(np.int32), self.spool(np.float32)
        starts, cuts = np.arange(0, count + step, step), []
        for positions, rows in blocks:
            order = np.argsort(positions)
            cuts.append(len(spilled_positions) + np.searchsorted(positions[order], starts))
            spilled_positions.append(positions[order])
            spilled_rows.append(rows[order].reshape(-1))
        with progress.bar("writing features", count, " rows") as advance:
            for index, (start, stop) in enumerate(spans(count, step)):
                for first, last in (cut[index : index + 2] for cut in cuts if cut[index] < cut[index + 1]):
                    rows = spilled_rows[first * width : last * width].reshape(-1, width)
                    bucket[spilled_positions[first:last] - start] = rows
                yield bucket[: stop - start]
                advance(stop - start)
        spilled_positions.close()
        spilled_rows.close()
