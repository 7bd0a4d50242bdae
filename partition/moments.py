"""Statistics of columns whose rows arrive a block at a time."""

from __future__ import annotations

import numpy as np


class Moments:
    """Over each column's finite values, merged block by block (Chan's formula)."""

    def __init__(self, width: int) -> None:
        self.count, self.mean = np.zeros((2, width))
        self.squares = np.zeros(width)
        """The sum of the squared distances from the mean."""
        self.least, self.most = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, block: np.ndarray) -> None:
        rows = block.astype(np.float64)
        known = np.isfinite(rows)
        added = known.sum(axis=0)
        added_mean = rows.sum(axis=0, where=known) / np.maximum(added, 1)
        shift, share = added_mean - self.mean, added / np.maximum(self.count + added, 1)
        self.squares += np.square(rows - added_mean).sum(axis=0, where=known) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += added
        self.least = np.minimum(self.least, rows.min(axis=0, where=known, initial=np.inf))
        self.most = np.maximum(self.most, rows.max(axis=0, where=known, initial=-np.inf))

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.count, 1))
