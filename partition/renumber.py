"""Giving the vertices of a matrix new numbers, when it may not fit in memory.

Rows move whole, so only each row's columns need sorting. A first pass puts the rows in order within long stretches,
and a second interleaves the stretches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dgcn.partition.entries import Matrix, offsets_of
from dgcn.partition.spill import Spools, Workspace, row_spans

Values = list[np.ndarray]
"""The columns of some rows and, if there are any, their weights."""

_ENTRIES_AT_ONCE = 1 << 16
"""Few enough to stay in the cache."""


@dataclass(frozen=True)
class Stretches:
    matrix: Matrix
    """With the new columns."""
    positions: np.ndarray
    """The new number of each of its rows. They ascend within a stretch."""
    bounds: list[int]
    """The rows at which the stretches start and stop."""


def in_stretches(
    matrix: Matrix, positions: np.ndarray, workspace: Workspace, spools: Spools, advance: Callable[[int], object]
) -> Stretches:
    """Closes `matrix`."""
    positions = positions.astype(np.int32, copy=False)
    bounds = [0, *(stop for _, stop in row_spans(matrix.offsets, workspace.run_entries))]
    lengths, placed = np.diff(matrix.offsets), np.empty_like(positions)

    def ordered(span: tuple[int, int]) -> Values:
        rows = slice(*span)
        order = np.argsort(positions[rows])
        values = _take_rows(_read(matrix, *span), lengths[rows], order, positions)
        lengths[rows], placed[rows] = lengths[rows][order], positions[rows][order]
        return values

    files = [spools(part.dtype) for part in (matrix.columns, matrix.weights) if part is not None]
    for values in workspace.map(ordered, pairwise(bounds)):
        for file, part in zip(files, values, strict=True):
            file.append(part)
        advance(len(values[0]))
    matrix.close()
    return Stretches(Matrix(offsets_of(lengths), *files), placed, bounds)


def interleaved(stretches: Stretches, offsets: np.ndarray, workspace: Workspace) -> Iterator[Values]:
    """All rows in their new order, in which they have these `offsets`. Closes the stretches."""
    matrix, positions = stretches.matrix, stretches.positions
    limits = np.array([0, *(stop for _, stop in row_spans(offsets, workspace.run_entries // 2))], np.int32)
    cuts = np.array([a + np.searchsorted(positions[a:b], limits) for a, b in pairwise(stretches.bounds)], np.int32)

    def between(number: int) -> Values:
        spans = cuts[:, number : number + 2].tolist()
        values = [np.concatenate(parts) for parts in zip(*(_read(matrix, *span) for span in spans), strict=True)]
        rows = np.concatenate([np.arange(*span) for span in spans])
        return _take_rows(values, matrix.offsets[rows + 1] - matrix.offsets[rows], np.argsort(positions[rows]))

    yield from workspace.map(between, range(len(limits) - 1))
    matrix.close()


def _read(matrix: Matrix, start: int, stop: int) -> Values:
    span = slice(int(matrix.offsets[start]), int(matrix.offsets[stop]))
    return [part[span] for part in (matrix.columns, matrix.weights) if part is not None]


def _take_rows(values: Values, lengths: np.ndarray, order: np.ndarray, positions: np.ndarray | None = None) -> Values:
    """With `positions`, the columns are renumbered on the way."""
    lists = [pa.LargeListArray.from_arrays(offsets_of(lengths), part) for part in values]
    offsets, results = offsets_of(lengths[order]), [np.empty_like(part) for part in values]
    for start, stop in row_spans(offsets, _ENTRIES_AT_ONCE):
        taken = [rows.take(order[start:stop]).values.to_numpy() for rows in lists]
        if positions is not None:
            taken = _with_new_columns(taken, lengths[order[start:stop]], positions)
        for result, part in zip(results, taken, strict=True):
            result[offsets[start] : offsets[stop]] = part
    return results


def _with_new_columns(values: Values, lengths: np.ndarray, positions: np.ndarray) -> Values:
    """One sort serves all rows, and is twice as fast where their keys fit in 32 bits."""
    limit = len(lengths) * len(positions)
    bases = np.arange(0, limit, len(positions)).astype(np.int32 if limit < 2**31 else np.int64).repeat(lengths)
    keys = bases + positions.take(values[0])
    if len(values) == 1:
        return [np.sort(keys) - bases]
    order = np.argsort(keys)
    return [keys[order] - bases, values[1][order]]
