"""One array of a store: a .npy file, followed by a checksum for each chunk of its values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_hexdigest

from dgcn.partition.spill import read_into

HEADER_BYTES = 128
"""Every array's .npy header is padded to this size."""
CHUNK_BYTES = 1 << 16
"""Hashing runs at nearly full speed on this much, and a read of one row wastes only microseconds."""
_CHUNKS_AT_ONCE = 8
"""Few enough that they are still in the processor's cache when they are hashed."""


class Damage(Exception):
    """The cause, which the store words as an error."""


def array_header(dtype: str, shape: list[int]) -> bytes:
    """A version 1.0 .npy header of a fixed size, so that it can be written after the data."""
    text = repr({"descr": dtype, "fortran_order": False, "shape": tuple(shape)}).ljust(HEADER_BYTES - 11) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


class ChunkHasher:
    """Hashes a stream by chunks. Each hash is seeded with its chunk's number, so chunks cannot trade places."""

    def __init__(self) -> None:
        self._hashes, self._open, self._filled = bytearray(), xxh3_64(seed=0), 0

    def update(self, data: memoryview) -> None:
        while len(data):
            piece, data = data[: CHUNK_BYTES - self._filled], data[CHUNK_BYTES - self._filled :]
            self._open.update(piece)
            self._filled += len(piece)
            if self._filled == CHUNK_BYTES:
                self._close_chunk()

    def finish(self) -> np.ndarray:
        if self._filled:
            self._close_chunk()
        return np.frombuffer(self._hashes, "<u8")

    def _close_chunk(self) -> None:
        self._hashes += self._open.intdigest().to_bytes(8, "little")
        self._open, self._filled = xxh3_64(seed=len(self._hashes) // 8), 0


class ArrayWriter:
    def __init__(self, file: IO[bytes], dtype: str, row_shape: tuple[int, ...]) -> None:
        self._file, self._dtype, self._shape, self._hasher = file, dtype, [0, *row_shape], ChunkHasher()
        file.seek(HEADER_BYTES)

    def append(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        self._hasher.update(data)
        self._file.write(data)
        self._shape[0] += len(rows)

    def finish(self) -> dict[str, Any]:
        """Returns the array's entry in the manifest."""
        hashes = self._hasher.finish()
        digest = xxh3_128_hexdigest(hashes.tobytes())
        self._file.write((hashes ^ _mask(digest)).astype("<u8").tobytes())
        self._file.seek(0)
        self._file.write(array_header(self._dtype, self._shape))
        return {"dtype": self._dtype, "shape": self._shape, "chunk_bytes": CHUNK_BYTES, "digest": digest}


class ArrayFile:
    """Returns no byte that it has not checked. A read costs the chunks that it touches, and their checksums."""

    def __init__(self, path: Path, entry: dict[str, Any]) -> None:
        self.path = path
        self.digest: str = entry["digest"]
        """Equal for equal values."""
        self.rows: int = entry["shape"][0]
        self._dtype, self._shape, self._chunk = entry["dtype"], entry["shape"], entry["chunk_bytes"]
        self._row_bytes = math.prod(self._shape[1:]) * np.dtype(self._dtype).itemsize
        self.data_bytes = self.rows * self._row_bytes

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.data_bytes + 8 * -(-self.data_bytes // self._chunk)

    def read(self, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"{self.path} has no rows {start} to {stop}")
        values = np.empty((stop - start, *self._shape[1:]), self._dtype)
        if values.size:
            with open(self.path, "rb", buffering=0) as file:
                self._fill(file, start * self._row_bytes, values.reshape(-1).view(np.uint8))
        return values

    def verify(self) -> Iterator[int]:
        """Reads the whole file, and yields the size of each piece that is sound."""
        with open(self.path, "rb", buffering=0) as file:
            if file.read(HEADER_BYTES) != array_header(self._dtype, self._shape):
                raise Damage("its header is wrong")
            buffer = np.empty(64 * self._chunk, np.uint8)
            for begin in range(0, self.data_bytes, len(buffer)):
                self._fill(file, begin, piece := buffer[: self.data_bytes - begin])
                yield len(piece)

    def _hashes(self, file: IO[bytes], first: int, last: int) -> np.ndarray:
        """What these chunks should hash to."""
        stored = np.empty(last - first, "<u8")
        file.seek(HEADER_BYTES + self.data_bytes + 8 * first)
        read_into(file, stored)
        return stored ^ _mask(self.digest)

    def _fill(self, file: IO[bytes], begin: int, wanted: np.ndarray) -> None:
        size, end = self._chunk, begin + len(wanted)
        first = begin // size
        hashes = self._hashes(file, first, -(-end // size)).tolist()
        file.seek(HEADER_BYTES + first * size)
        for low in range(first * size, end, _CHUNKS_AT_ONCE * size):
            high = min(low + _CHUNKS_AT_ONCE * size, -(-end // size) * size, self.data_bytes)
            in_place = begin <= low and high <= end
            piece = wanted[low - begin : high - begin] if in_place else np.empty(high - low, np.uint8)
            read_into(file, piece)
            data = piece.data
            for number, at in enumerate(range(0, len(data), size), low // size):
                if xxh3_64_intdigest(data[at : at + size], number) != hashes[number - first]:
                    raise Damage(f"its checksum is wrong for the chunk at byte {HEADER_BYTES + low + at:,}")
            if not in_place:
                wanted[max(low - begin, 0) : high - begin] = piece[max(begin - low, 0) : end - low]


def _mask(digest: str) -> np.uint64:
    """Ties the checksums to the manifest, so that a sound file or chunk of some other array does not pass."""
    return np.uint64(int(digest[:16], 16))
