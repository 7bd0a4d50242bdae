"""Matrices cut into q×q blocks, of which rank (i, j) holds block (i, j)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from dgcn.kernels import Block

Cuts = tuple[int, ...]
"""The sizes of the q parts of a dimension. Any may be zero."""


def even_cuts(length: int, parts: int) -> Cuts:
    size, longer = divmod(length, parts)
    return tuple(size + (part < longer) for part in range(parts))


def span(cuts: Cuts, part: int) -> slice:
    start = sum(cuts[:part])
    return slice(start, start + cuts[part])


@dataclass(frozen=True)
class DenseMatrix:
    """One rank's block of a dense matrix.

    Args:
        block: float32 `[rows[i], columns[j]]` on rank (i, j).
        rows, columns: the sizes of the q parts of each dimension. Any may be zero.
        column_major: whether blocks travel column by column, which spares a transpose its copy. The same on all ranks.
    """

    block: Tensor
    rows: Cuts
    columns: Cuts
    column_major: bool = False

    @property
    def stored(self) -> Tensor:
        # The block as it travels.
        return (self.block.t() if self.column_major else self.block).contiguous()


@dataclass(frozen=True)
class SparseMatrix:
    """One rank's block of a sparse matrix.

    Args:
        block: CSR on the grid's device, with ascending, distinct columns in each row.
        rows, columns: as for `DenseMatrix`.
        entries: how many each block of this grid row has.
    """

    block: Block
    rows: Cuts
    columns: Cuts
    entries: tuple[int, ...]
