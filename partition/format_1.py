"""Arrays of store format 1, which has only a SHA-256 of each whole file.

One pass checks that hash and works out the chunks' checksums. Those of a large file are kept in the cache, under
the hash, so that the other ranks and later jobs read only their own chunks.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_digest

from dgcn._util.files import write_atomically
from dgcn.errors import DgcnError
from dgcn.partition import chunks
from dgcn.partition.cache_folder import locked, private_folder
from dgcn.partition.chunks import HEADER_BYTES, ArrayFile, ChunkHasher, Damage
from dgcn.partition.progress import Progress

_WORTH_KEEPING_BYTES = 1 << 22


class Format1File(ArrayFile):
    def __init__(self, path: Path, entry: dict[str, Any]) -> None:
        super().__init__(path, {**entry, "digest": entry["sha256"], "chunk_bytes": chunks.CHUNK_BYTES})

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.data_bytes

    def _hashes(self, file: IO[bytes], first: int, last: int) -> np.ndarray:
        return self._all_hashes[first:last]

    @cached_property
    def _all_hashes(self) -> np.ndarray:
        if self.data_bytes < _WORTH_KEEPING_BYTES:
            return self._hash_file(None)
        try:
            kept = private_folder("checksums") / hashlib.sha256(f"{self.digest} {self._chunk}".encode()).hexdigest()
            with locked(kept.with_suffix(".held"), Progress()):
                if not kept.exists():
                    kept.touch()  # If the file is damaged, those who wait find that out at once, not in turn.
                    return self._hash_file(kept)
            content = kept.read_bytes()
        except (DgcnError, OSError):  # A store needs no cache.
            return self._hash_file(None)
        if content[:8] == xxh3_64_digest(kept.name.encode() + content[8:]):
            return np.frombuffer(content[8:], "<u8")
        return self._hash_file(kept)

    def _hash_file(self, kept: Path | None) -> np.ndarray:
        whole, hasher = hashlib.sha256(), ChunkHasher()
        with open(self.path, "rb") as file:
            file.seek(HEADER_BYTES)
            while block := file.read(1 << 20):
                whole.update(block)
                hasher.update(memoryview(block))
        if whole.hexdigest() != self.digest:
            raise Damage("its checksum is wrong")
        hashes = hasher.finish()
        if kept is not None:
            with suppress(DgcnError):
                write_atomically(kept, xxh3_64_digest(kept.name.encode() + hashes.tobytes()) + hashes.tobytes())
        return hashes
