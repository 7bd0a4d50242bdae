"""Hashes and random values that depend on neither the order nor the chunks in which data arrives."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass

import numpy as np

from dgcn.partition import native
from dgcn.partition.label_bits import LabelBits
from dgcn.partition.spill import spans

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2^64 divided by the golden ratio."""
_ONE = np.float32(1).view(np.uint32)
_WORD = 1 << 64
_BLOCK_CELLS = 1 << 18


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: uint64 values that look random."""
    mixed = values.astype(np.uint64) + GOLDEN
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def distinct(values: np.ndarray) -> np.ndarray:
    """Ascending, after sorting `values` in place. `np.unique` uses a hash table, which is far slower on many values."""
    values.sort()
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def among(keys: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin`, for many keys against values that are sorted once."""
    if not len(ascending):
        return np.zeros(len(keys), bool)
    return ascending[np.minimum(np.searchsorted(ascending, keys), len(ascending) - 1)] == keys


def keyed_words(keys: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A seeded uint64 for each uint64 key that, unlike NumPy's generators, is the same in every version."""
    origin = int.from_bytes(hashlib.sha256(f"{purpose}:{seed}".encode()).digest()[:8], "little")
    return mix(keys * GOLDEN + np.uint64(origin))


def random_words(start: int, stop: int, seed: int, purpose: str) -> np.ndarray:
    return keyed_words(np.arange(start, stop, dtype=np.uint64), seed, purpose)


def unit_interval(words: np.ndarray) -> np.ndarray:
    """Uniform on [0, 1)."""
    return (words >> np.uint64(11)) / 2.0**53


@dataclass
class EntryHash:
    """Sums a hash of each entry, and of its transpose: the sums are equal when the matrix is symmetric."""

    forward: int = 0
    backward: int = 0

    @classmethod
    def of(cls, keys: np.ndarray, weights: np.ndarray | None) -> EntryHash:
        (total := cls()).add(keys, weights)
        return total

    @property
    def symmetric(self) -> bool:
        return self.forward == self.backward

    def add(self, keys: np.ndarray, weights: np.ndarray | None) -> None:
        bits = None if weights is None else (weights + np.float32(0)).view(np.uint32)  # Adding 0 turns −0 into 0.
        if (library := native.library()) is not None:
            sums = np.zeros(2, np.uint64)
            library.dgcn_hash_entries(
                native.address(keys, np.uint64), native.address(bits, np.uint32), len(keys), sums.ctypes.data
            )
            self._add(*sums)
            return
        for start in range(0, len(keys), 1 << 16):
            part = keys[start : start + (1 << 16)]
            salt = np.uint64(0) if bits is None else (bits[start : start + (1 << 16)] ^ _ONE).astype(np.uint64) * GOLDEN
            self._add(mix(part ^ salt).sum(), mix((part << np.uint64(32) | part >> np.uint64(32)) ^ salt).sum())

    def join(self, other: EntryHash) -> None:
        self._add(other.forward, other.backward)

    def _add(self, forward: np.uint64 | int, backward: np.uint64 | int) -> None:
        self.forward = (self.forward + int(forward)) % _WORD
        self.backward = (self.backward + int(backward)) % _WORD


def row_hashes(values: np.ndarray) -> np.ndarray:
    """A uint64 for each row, from its bits alone."""
    words = np.ascontiguousarray(values).reshape(len(values), -1).view(f"u{values.itemsize}")
    return np.einsum("ij,j->i", words, mix(np.arange(words.shape[1])) | np.uint64(1), dtype=np.uint64)


def hash_by_vertex(vertices: np.ndarray, hashes: np.ndarray) -> int:
    """Joins these vertices' `row_hashes`. The results for disjoint sets add up, modulo 2^64, to their union's."""
    return int(mix(hashes ^ mix(vertices)).sum())


def hash_rows(vertices: np.ndarray, values: np.ndarray) -> int:
    return hash_by_vertex(vertices, row_hashes(values)) if values.size else 0


def fingerprint(
    edges: EntryHash,
    loops: EntryHash,
    features: int,
    num_features: int,
    labels: np.ndarray | LabelBits,
    splits: np.ndarray,
) -> str:
    """Joins the hashes of a graph's parts, all taken in the natural order."""
    vertices = np.arange(len(labels))
    steps = spans(len(labels), max(_BLOCK_CELLS * len(labels) // max(labels.size, 1), 1))
    label_hash = sum(hash_rows(vertices[start:stop], labels[start:stop]) for start, stop in steps) % _WORD
    parts = [edges.forward, loops.forward, features % _WORD, label_hash, hash_rows(vertices, splits)]
    return hashlib.sha256(json.dumps([parts, num_features, labels.shape, splits.shape]).encode()).hexdigest()[:32]


def with_pairs(identity: str, held_out: dict[str, np.ndarray], num_sources: int) -> str:
    """A fingerprint that also covers the held-out pairs, in any order, and where the second side begins."""
    sums = {name: int(mix(keys).sum()) for name, keys in held_out.items()}
    return hashlib.sha256(json.dumps([identity, sums, num_sources], sort_keys=True).encode()).hexdigest()[:32]
