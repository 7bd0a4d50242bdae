"""The vertices that a run's weights have learned from, which may then not score them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from xxhash import xxh3_128_hexdigest

from dgcn.errors import DataError
from dgcn.partition.hashing import distinct, mix
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.store import Store


def _no_marks() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Seen:
    """Sets of 64-bit marks. A vertex has one from its id, and one from its features, which outlasts renumbering."""

    trained: np.ndarray = field(default_factory=_no_marks)
    validated: np.ndarray = field(default_factory=_no_marks)
    """These chose the best weights."""

    @classmethod
    def among(cls, store: Store, start: int, stop: int, roles: np.ndarray) -> Seen:
        marks = _marks(store, start, stop)
        return cls(*(distinct(marks[(roles == role)[:, None] & (marks != 0)]) for role in (TRAIN, VALIDATION)))

    @classmethod
    def in_split(cls, store: Store, split: int) -> Seen:
        count = store.facts.num_vertices
        return cls.among(store, 0, count, store.read_vertices(0, count).splits[:, split])

    @classmethod
    def union(cls, *parts: Seen) -> Seen:
        trained, validated = zip(*((part.trained, part.validated) for part in parts), strict=True)
        return cls(distinct(np.concatenate(trained)), distinct(np.concatenate(validated)))

    def spoils(self, store: Store, start: int, stop: int, splits: np.ndarray) -> np.ndarray:
        """Marks the entries of these rows' `splits` that would score the weights on what they have seen."""
        if not len(self.trained):
            return np.zeros(splits.shape, bool)
        marks = _marks(store, start, stop)
        trained, validated = (np.isin(marks, seen).any(1, keepdims=True) for seen in (self.trained, self.validated))
        return ((splits == VALIDATION) & trained) | ((splits == TEST) & (trained | validated))

    @property
    def checksum(self) -> str:
        """The model's file holds it too, which ties a copy of the weights to their list."""
        return xxh3_128_hexdigest(b"%d:%b%b" % (len(self.trained), self.trained.tobytes(), self.validated.tobytes()))

    def encode(self) -> bytes:
        checksum = np.frombuffer(bytes.fromhex(self.checksum), np.uint8)
        return safetensors.numpy.save({"trained": self.trained, "validated": self.validated, "checksum": checksum})

    @classmethod
    def decode(cls, content: bytes) -> Seen:
        arrays = safetensors.numpy.load(content)
        seen = cls(arrays["trained"], arrays["validated"])
        if arrays["checksum"].tobytes().hex() != seen.checksum:
            raise ValueError("its checksum does not match")
        return seen

    @classmethod
    def read(cls, path: Path) -> Seen:
        try:
            return cls.decode(path.read_bytes())
        except OSError as error:
            raise DataError(f"cannot read {path}, which lists the vertices that trained: {error.strerror}") from None
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DataError(f"{path} is damaged: {error}") from None


def _marks(store: Store, start: int, stop: int) -> np.ndarray:
    """[vertices, 2]; 0 is no mark."""
    return np.stack([mix(store.read_keys(start, stop)), store.read_signatures(start, stop)], axis=1)
