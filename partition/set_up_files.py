"""The cache's section for set-up: results that may be lost at any time, each named by a digest of what it came from.

A file is the result's bytes and then their checksum. Whatever goes wrong with one, the result is computed again.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_128

from dgcn._util.units import parse_size
from dgcn.errors import DataError, UsageError
from dgcn.partition.cache_folder import cache_folder, private_folder
from dgcn.partition.spill import read_into

SECTION = "set-up"
FILE_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{8}\.partial)?")

_CHECKSUM_BYTES = 16
_PIECE_BYTES = 1 << 19
"""Still in the processor's cache when it is hashed."""


def size_limit() -> int:
    text = os.environ.get("DGCN_CACHE_LIMIT") or "4G"
    if (limit := parse_size(text)) is None:
        raise UsageError(f"DGCN_CACHE_LIMIT is a size, such as 512M, 16G or 0, not {text!r}")
    return limit


@contextmanager
def sound_file(key: str) -> Iterator[tuple[IO[bytes], int] | None]:
    """The result, open at its start, and its size; or None. It has been checked, and counts as used."""
    file = found = None
    with suppress(OSError, EOFError, DataError):
        if (cache_folder() / SECTION / key).exists():
            file = open(private_folder(SECTION) / key, "rb", buffering=0)  # noqa: SIM115
            if (size := os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES) >= 0 and _is_sound(file, size, key):
                file.seek(0)
                os.utime(file.fileno())
                found = file, size
    try:
        yield found
    finally:
        if file is not None:
            file.close()


def keep(key: str, content: np.ndarray, limit: int, writers: int) -> None:
    """Makes room by removing what was used longest ago. Each of `writers` processes is adding about as much."""
    with suppress(OSError, DataError):
        folder, needed = private_folder(SECTION), (content.nbytes + _CHECKSUM_BYTES) * writers
        # With more than half, a run's results would push each other out.
        if needed > min(limit // 2, shutil.disk_usage(folder).free // 8):
            return
        _shrink(folder, limit - needed)
        partial, checksum = folder / f"{key}.{os.urandom(4).hex()}.partial", xxh3_128(key.encode())
        try:
            with open(partial, "xb") as file:  # No fsync: after a crash, the checksum tells.
                checksum.update(content.data)
                file.writelines((content.data, checksum.digest()))
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)


def _is_sound(file: IO[bytes], size: int, key: str) -> bool:
    checksum, buffer = xxh3_128(key.encode()), np.empty(_PIECE_BYTES, np.uint8)
    for start in range(0, size, _PIECE_BYTES):
        read_into(file, piece := buffer[: size - start])
        checksum.update(piece.data)
    return file.read() == checksum.digest()


def _shrink(folder: Path, most_bytes: int) -> None:
    files = []
    for name in filter(FILE_NAME.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):  # Other processes are removing files too.
            status = (folder / name).stat()
            files.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(files, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            (folder / name).unlink(missing_ok=True)
