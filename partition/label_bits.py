"""The labels of a multi-label task at a bit each, which is 1/32 of their size in the store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dgcn.partition.spill import spans

_BLOCK_CELLS = 1 << 18


@dataclass(frozen=True)
class LabelBits:
    """Indexed by rows like a float32 matrix of 0 and 1, in which an unlabelled vertex has NaN."""

    bits: np.ndarray
    known: np.ndarray
    width: int

    ndim = 2
    dtype = np.dtype(np.float32)

    @classmethod
    def unlabelled(cls, count: int, width: int) -> LabelBits:
        return cls(np.zeros((count, -(-width // 8)), np.uint8), np.zeros(count, bool), width)

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], count: int, width: int) -> LabelBits | None:
        """From all the rows in order. None if any value is neither 0 nor 1."""
        labels, start = cls.unlabelled(count, width), 0
        for block in blocks:
            if not is_binary(block):
                return None
            labels.set_rows(np.arange(start, start + len(block)), block)
            start += len(block)
        return labels

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def size(self) -> int:
        return len(self) * self.width

    def __len__(self) -> int:
        return len(self.known)

    def __getitem__(self, rows: np.ndarray | slice | int) -> np.ndarray:
        values = np.unpackbits(self.bits[rows], axis=-1, count=self.width).astype(np.float32)
        values[~self.known[rows]] = np.nan
        return values

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[start:stop] for start, stop in spans(len(self), max(_BLOCK_CELLS // self.width, 1)))

    def set_rows(self, vertices: np.ndarray, rows: np.ndarray) -> None:
        self.bits[vertices], self.known[vertices] = np.packbits(rows == 1, axis=1), True

    def set_ones(self, vertices: np.ndarray, columns: np.ndarray) -> None:
        np.bitwise_or.at(self.bits, (vertices, columns >> 3), (128 >> (columns & 7)).astype(np.uint8))

    def with_columns(self, columns: list[int]) -> LabelBits:
        """These, in this order; −1 is a column of zeros."""
        present = np.array(columns) >= 0
        bits = [np.packbits((block[:, columns] == 1) & present, axis=1) for block in self.blocks()]
        return LabelBits(np.concatenate(bits), self.known, len(columns))


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())
