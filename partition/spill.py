"""The budget of memory and threads, and the temporary arrays that hold what does not fit in it."""

from __future__ import annotations

import io
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from dgcn.partition.progress import Progress

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 8
"""Reading the input takes one thread, which more than these would only wait for."""
_LEAST_BYTES_PER_THREAD = 128 << 20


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
    """A one-dimensional array in a file: appended to, then sliced, by any thread."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike, length: int = 0) -> None:
        self._file, self.dtype, self._length, self._lock = file, np.dtype(dtype), length, threading.Lock()

    def __len__(self) -> int:
        return self._length

    def append(self, values: np.ndarray) -> int:
        """Returns where they start."""
        data = np.ascontiguousarray(values, self.dtype).data
        with self._lock:
            self._file.seek(self._length * self.dtype.itemsize)
            self._file.write(data)
            self._file.flush()
            self._length += len(values)
            return self._length - len(values)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._length)
        values = np.empty(stop - start, self.dtype)
        with self._lock:
            self._file.seek(start * self.dtype.itemsize)
            read_into(self._file, values)
        return values

    def close(self) -> None:
        self._file.close()


Spools = Callable[[DTypeLike], Spool]


class Workspace(ExitStack):
    """Sizes chunks to a memory cap. Its files have no name, so not even a killed process leaves them behind."""

    def __init__(self, folder: Path | None, memory: int, cores: int = 1) -> None:
        """With no folder, everything stays in memory."""
        super().__init__()
        self.folder, self.memory = folder, memory
        self.threads = max(1, min(cores, _MOST_THREADS, memory // _LEAST_BYTES_PER_THREAD))
        self.pool = ThreadPoolExecutor(self.threads, "dgcn store")
        # Sorting weighted entries holds under 48 bytes for each, and one run fills while the threads sort others.
        # Past 2^24, longer runs only cost page faults.
        self.run_entries = min(max(memory // (48 * (self.threads + 1)), 64), 1 << 24)
        self.chunk_entries = min(self.run_entries, 1 << 18)
        self.block_bytes = min(max(memory // (32 * self.threads), 1024), 1 << 24)
        self.bucket_bytes = min(memory // 4, 1 << 28)

    def __exit__(self, *error: Any) -> Any:
        self.pool.shutdown(cancel_futures=True)  # first, since the threads use the files
        return super().__exit__(*error)

    def map(self, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """In order, with one item for each thread under way while the caller uses a result."""
        under_way: deque[Future[U]] = deque()
        for item in items:
            under_way.append(self.pool.submit(work, item))
            if len(under_way) > self.threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()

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
        starts, lock = np.arange(0, count + step, step), threading.Lock()

        def spill(block: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            """Returns where each bucket's rows start."""
            order = np.argsort(block[0])
            positions, rows = block[0][order], block[1][order]
            with lock:
                spilled_rows.append(rows.reshape(-1))
                return spilled_positions.append(positions) + np.searchsorted(positions, starts)

        cuts = list(self.map(spill, blocks))

        def fill(start: int, cut: np.ndarray) -> None:
            first, last = cut[start // step :][:2]
            rows = spilled_rows[first * width : last * width].reshape(-1, width)
            bucket[spilled_positions[first:last] - start] = rows

        with progress.bar("writing features", count, " rows") as advance:
            for start, stop in spans(count, step):
                deque(self.map(partial(fill, start), cuts), maxlen=0)
                yield bucket[: stop - start]
                advance(stop - start)
        spilled_positions.close()
        spilled_rows.close()
