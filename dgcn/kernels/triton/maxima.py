"""The maximum over a row's entries, and the sums over tied entries that its gradient needs."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import Neighbours
from dgcn.kernels.triton.launcher import Launcher
from dgcn.kernels.triton.neighbours import entries_of, launch, load_rows, packed, rows_of, store_rows

_STRIP = 64
"""The columns that one program takes, as if they were a head."""


@triton.jit(do_not_specialize=["count"])
def _maximum(
    block: tl.tuple,
    count: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    _, live, rows, start, length = rows_of(block, count, ROWS)
    largest = tl.full((ROWS, ENTRIES, LANES), float("-inf"), tl.float32)
    unordered = tl.zeros((ROWS, ENTRIES, LANES), tl.float32)  # since a maximum drops NaN
    for first in range(0, tl.max(length), ENTRIES):
        more, columns, _counts = entries_of(block, start, length, first, ENTRIES)
        values = load_rows(x, columns, more, STRIDE, LANES)
        largest = tl.where(more[:, :, None] & (values > largest), values, largest)
        unordered = tl.where(values == values, unordered, values)
    store_rows(out, rows, live, tl.max(largest, 1) + tl.sum(unordered, 1), HEAD, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _sum_ties(
    block: tl.tuple,
    count: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    positions, live, rows, start, length = rows_of(block, count, ROWS)
    mine = load_rows(own, positions[:, None], live[:, None], STRIDE, LANES)
    sums = tl.zeros((ROWS, ENTRIES, LANES), tl.float32)
    for first in range(0, tl.max(length), ENTRIES):
        more, columns, counts = entries_of(block, start, length, first, ENTRIES)
        term = counts[:, :, None]
        if terms is not None:
            term = term * load_rows(terms, columns, more, STRIDE, LANES)
        sums += tl.where(load_rows(other, columns, more, STRIDE, LANES) == mine, term, 0.0)
    store_rows(out, rows, live, tl.sum(sums, 1), HEAD, WIDTH)


def maximum(launcher: Launcher, neighbours: Neighbours, x: Tensor) -> Tensor:
    strips, out = _strips(x), launcher.new(neighbours.block.num_rows, x.shape[1])
    launch(launcher, _maximum, neighbours, *strips, packed(x, neighbours.columns, *strips), out, WIDTH=x.shape[1])
    return out


def sum_ties(launcher: Launcher, neighbours: Neighbours, own: Tensor, other: Tensor, terms: Tensor | None) -> Tensor:
    strips, out = _strips(own), launcher.new(*own.shape)
    of_columns = (None if x is None else packed(x, neighbours.columns, *strips) for x in (other, terms))
    operands = packed(own, neighbours.rows, *strips), *of_columns
    launch(launcher, _sum_ties, neighbours, *strips, *operands, out, WIDTH=own.shape[1])
    return out


def _strips(x: Tensor) -> tuple[int, int]:
    """How many, and how wide."""
    return max(1, triton.cdiv(x.shape[1], _STRIP)), max(1, min(x.shape[1], _STRIP))
