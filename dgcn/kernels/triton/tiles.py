"""A block's dense tiles times an operand, on the tensor cores, with exact products.

Zero and one are exact in bfloat16, and a float32 is exactly the sum of three bfloat16 terms. The operand's terms lie
side by side and are summed apart, so the truncation of the small ones is as small as they are.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.triton.elements import dot, upper_half
from dgcn.kernels.triton.launcher import Launcher
from dgcn.kernels.triton.layout import Tiles

_WIDEST = 128
"""Lanes of one pass. More would not fit in a thread's registers."""


@triton.jit
def _term(value: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Term 0, 1 or 2 of the bfloat16 terms that add up to a float32. Infinity and NaN are all in the first."""
    is_finite = tl.abs(value) < float("inf")
    rest = tl.where(is_finite, value, 0.0)
    for done in tl.static_range(2):
        head = (rest.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        rest = tl.where(number > done, rest - head, rest)
    return upper_half(tl.where(is_finite | (number > 0), rest, value * 2))  # the product is a NaN with its top bit set


@triton.jit(do_not_specialize=["count"])
def _split(
    operand: tl.tensor,
    planes: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TERMS: tl.constexpr,
    PASSES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    FEATURES: tl.constexpr = LANES // TERMS
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    term, feature = lanes // FEATURES, tl.program_id(1) * FEATURES + lanes % FEATURES
    value = tl.load(operand + rows * STRIDE + feature, (rows < count) & (term < TERMS) & (feature < WIDTH), 0.0)
    if TERMS > 1:
        value = _term(value, term)
    tl.store(planes + (rows * PASSES + tl.program_id(1)) * LANES + lanes, value)


@triton.jit
def _multiply(
    cells: tl.tensor,
    columns: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    planes: tl.tensor,
    sums: tl.tensor,
    STRIDE: tl.constexpr,
    TERMS: tl.constexpr,
    PASSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One run of a stripe's tiles, for one pass."""
    WEIGHTED: tl.constexpr = cells.dtype.element_ty == tl.float32
    CELLS: tl.constexpr = COLUMNS if WEIGHTED else 16
    FEATURES: tl.constexpr = LANES // TERMS
    run = tl.program_id(0).to(tl.int64)
    start, length = tl.load(starts + run), tl.load(lengths + run)
    rows, lanes, k = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :], tl.arange(0, 16)
    planes += tl.program_id(1) * LANES
    total = tl.full((ROWS, LANES), 0.0, tl.float32)
    for done in range(length):
        tile = cells + (start + done) * (ROWS * CELLS) + (rows * CELLS + k[None, :])
        first = planes + tl.load(columns + start + done).to(tl.int64) * (PASSES * LANES)
        if WEIGHTED:
            part = tl.full((ROWS, LANES), 0.0, tl.float32)  # products have many bits, so truncate only a tile's sum
        else:
            bitmap = tl.load(tile)
        for step in tl.static_range(COLUMNS // 16):
            operand = tl.load(first + ((16 * step + k)[:, None] * (PASSES * LANES) + lanes))
            if WEIGHTED:
                weights = tl.load(tile + 16 * step)
                for number in tl.static_range(2, -1, -1):
                    part = dot(_term(weights, number), operand, part, None)
            else:
                ones = tl.where((bitmap & (1 << step)) != 0, 0x3F80, 0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
                total = dot(ones, operand, total, None)
        if WEIGHTED:
            total += part

    # Zero times infinity is NaN, so such an operand row has spoiled the whole stripe. Sum its true entries alone.
    if tl.max((total != total).to(tl.int32)) > 0:
        total = tl.full((ROWS, LANES), 0.0, tl.float32)
        for turn in range(length * COLUMNS):
            index, column = start + turn // COLUMNS, turn % COLUMNS
            cell = tl.load(cells + index * (ROWS * CELLS) + rows * CELLS + column % CELLS)
            weight = cell if WEIGHTED else (cell.to(tl.int32) >> column // 16 & 1).to(tl.float32)
            source = tl.load(columns + index).to(tl.int64) + column
            row = tl.load(planes + source * (PASSES * LANES) + lanes).to(tl.float32)
            total += tl.where(weight != 0, weight * row, 0.0)

    term, feature = lanes // FEATURES, tl.program_id(1) * FEATURES + lanes % FEATURES
    place = sums + run * (TERMS * ROWS * STRIDE) + ((term * ROWS + rows) * STRIDE + feature)
    tl.store(place, total, (term < TERMS) & (feature < STRIDE))


def multiply_tiles(launcher: Launcher, tiles: Tiles, operand: Tensor) -> Tensor:
    """float32 [runs, terms, a tile's rows, the operand's stride]: partial sums, for the stripes' rows to add."""
    (count, width), stride, height = operand.shape, operand.stride(0), tiles.cells.shape[1]
    terms, weighted = 3 if operand.dtype == torch.float32 else 1, tiles.cells.is_floating_point()
    lanes = min(max(16, triton.next_power_of_2(terms * width)), _WIDEST // 2 if weighted else _WIDEST)
    passes, tall = triton.cdiv(width, lanes // terms), triton.cdiv(count, tiles.width) * tiles.width
    planes = launcher.new(tall, passes, lanes, dtype=torch.bfloat16)
    rows = min(max(1, launcher.tuning.elements // lanes), tiles.width)
    launcher(_split, (tall // rows, passes), operand, planes, count, width, stride, terms, passes, rows, lanes)
    sums = launcher.new(len(tiles.runs), terms, height, stride)
    launcher(
        _multiply,
        (len(tiles.runs), passes),
        *(tiles.cells, tiles.columns, tiles.runs.starts, tiles.runs.lengths, planes, sums),
        *(stride, terms, passes, height, tiles.width, lanes),
        num_warps=height // 16,  # then a bitmap is expanded in registers
        num_stages=2 if weighted else launcher.tuning.tile_stages,
    )
    return sums
