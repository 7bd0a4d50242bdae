"""The count sketch: a linear summary of a vector, from which its large entries can be estimated."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

PRIME = 2**31 - 1
"""Small enough that a product of two residues fits int64."""


def polynomial_hash(coefficients: Tensor, keys: Tensor) -> Tensor:
    """[rows, keys] modulo PRIME. With d random coefficients in a row, any d of its values are independent."""
    first, *others = coefficients.T.unsqueeze(2)
    values = first.repeat(1, len(keys))
    for coefficient in others:
        values.mul_(keys).add_(coefficient).remainder_(PRIME)
    return values


def median(rows: list[Tensor]) -> Tensor:
    """Elementwise; of an even number, the mean of the middle two. NaN wins."""
    # Half a bubble sort on whole vectors: for a few rows, many times faster than torch.sort along the short axis.
    rows, count = list(rows), len(rows)
    for end in range(count - 1, (count - 1) // 2 - 1, -1):
        for at in range(end):
            rows[at], rows[at + 1] = torch.minimum(rows[at], rows[at + 1]), torch.maximum(rows[at], rows[at + 1])
    return rows[count // 2] if count % 2 else rows[count // 2 - 1] / 2 + rows[count // 2] / 2


class CountSketch:
    """The hashes for vectors of `count` elements. They are stored for one block; each block shifts and flips them."""

    def __init__(
        self, count: int, rows: int, columns: int, blocks: int, generator: torch.Generator, device: torch.device
    ) -> None:
        self._count, self._columns = count, columns
        self._block = -(-count // blocks)
        keys = torch.arange(self._block, device=device)
        coefficients = torch.randint(PRIME, (rows, 6), generator=generator).to(device)
        self._cells = polynomial_hash(coefficients[:, :2], keys).remainder_(columns).int()
        self._signs = polynomial_hash(coefficients[:, 2:], keys).bitwise_and_(1).to(torch.int8).mul_(2).sub_(1)
        shape = (-(-count // self._block), rows)
        self._shifts = torch.randint(columns, shape, generator=generator).tolist()
        self._flips = torch.randint(2, shape, generator=generator).mul_(2).sub_(1).tolist()

    def table(self, x: Tensor) -> Tensor:
        table = x.new_zeros(len(self._cells), self._columns)
        for span, hashes in self._blocks():
            for row, (cells, signs, shift, flip) in zip(table, hashes, strict=True):
                row.add_(torch.zeros_like(row).index_add_(0, cells, x[span] * signs).roll(shift), alpha=flip)
        return table

    def estimates(self, table: Tensor) -> Tensor:
        parts = []
        for _, hashes in self._blocks():
            by_row = [
                (row.roll(-shift) * flip).index_select(0, cells).mul_(signs)
                for row, (cells, signs, shift, flip) in zip(table, hashes, strict=True)
            ]
            parts.append(median(by_row))
        return torch.cat(parts)

    def _blocks(self) -> Iterator[tuple[slice, Iterator[tuple[Tensor, Tensor, int, int]]]]:
        for start, shifts, flips in zip(range(0, self._count, self._block), self._shifts, self._flips, strict=True):
            length = min(self._block, self._count - start)
            hashes = zip(self._cells[:, :length], self._signs[:, :length], shifts, flips, strict=True)
            yield slice(start, start + length), hashes
