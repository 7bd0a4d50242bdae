"""A block's dense tiles times an operand, on the tensor cores, with exact products.

Zero and one are exact in bfloat16, and a float32 is exactly the sum of three bfloat16 terms. The operand's terms lie
side by side in the lanes of a pass and are summed apart, so the truncation of the small ones is as small as they are.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.triton.elements import dot, terms_of
from dgcn.kernels.triton.launcher import Launcher
from dgcn.kernels.triton.layout import Tiles

_WIDEST = 128
"""Lanes of one pass. With more, a multiprocessor's registers would hold only one program."""


@triton.jit
def _lanes(TERMS: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lanes of this program's pass, as a row, with the term and the feature of each."""
    FEATURES: tl.constexpr = LANES // TERMS
    lanes = tl.arange(0, LANES)[None, :]
    return lanes, lanes // FEATURES, tl.program_id(1) * FEATURES + lanes % FEATURES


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
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes, term, feature = _lanes(TERMS, LANES)
    value = tl.load(operand + rows * STRIDE + feature, (rows < count) & (term < TERMS) & (feature < WIDTH), 0.0)
    if TERMS > 1:
        large, middle, small = terms_of(value)
        value = tl.where(term == 0, large, tl.where(term == 1, middle, small))
    tl.store(planes + (rows * PASSES + tl.program_id(1)) * LANES + lanes, value)


@triton.jit
def _multiply(
    tiles: tl.tuple,
    planes: tl.tensor,
    sums: tl.tensor,
    spoiled: tl.tensor,
    STRIDE: tl.constexpr,
    TERMS: tl.constexpr,
    PASSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One run of a stripe's tiles, for one pass."""
    cells, columns, starts, lengths = tiles
    WEIGHTED: tl.constexpr = cells.dtype.element_ty == tl.float32
    CELLS: tl.constexpr = COLUMNS if WEIGHTED else 16
    run, rows, k = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, 16)
    start = tl.load(starts + run)
    lanes, term, feature = _lanes(TERMS, LANES)
    planes += tl.program_id(1) * LANES
    total = tl.full((ROWS, LANES), 0.0, tl.float32)
    for done in range(tl.load(lengths + run)):
        tile = cells + (start + done) * (ROWS * CELLS) + (rows * CELLS + k[None, :])
        first = planes + tl.load(columns + start + done).to(tl.int64) * (PASSES * LANES)
        if WEIGHTED:
            part = tl.full((ROWS, LANES), 0.0, tl.float32)  # products have many bits, so truncate only a tile's sum
        else:
            bitmap = tl.load(tile).to(tl.uint16)
        for step in tl.static_range(COLUMNS // 16):
            operand = tl.load(first + ((16 * step + k)[:, None] * (PASSES * LANES) + lanes))
            if WEIGHTED:
                large, middle, small = terms_of(tl.load(tile + 16 * step))
                part = dot(large, operand, dot(middle, operand, dot(small, operand, part)))
            else:  # a lone bit 14 is the bfloat16 for two, which takes half the instructions of making a one
                total = dot((bitmap << (14 - step) & 0x4000).to(tl.bfloat16, bitcast=True), operand, total)
        if WEIGHTED:
            total += part
    place = sums + run * (TERMS * ROWS * STRIDE) + ((term * ROWS + rows) * STRIDE + feature)
    tl.store(place, total if WEIGHTED else total * 0.5, (term < TERMS) & (feature < STRIDE))
    tl.store(spoiled + run * PASSES + tl.program_id(1), 1 - tl.min((tl.abs(total) < float("inf")).to(tl.int32)))


@triton.jit(do_not_specialize=["count"])
def _mend(
    tiles: tl.tuple,
    operand: tl.tensor,
    sums: tl.tensor,
    spoiled: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TERMS: tl.constexpr,
    PASSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Zero times infinity is NaN, so one such operand row spoils a whole run. This sums its true entries alone."""
    cells, columns, starts, lengths = tiles
    WEIGHTED: tl.constexpr = cells.dtype.element_ty == tl.float32
    CELLS: tl.constexpr = COLUMNS if WEIGHTED else 16
    run, rows = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    if tl.load(spoiled + run * PASSES + tl.program_id(1)) != 0:
        start = tl.load(starts + run)
        _, term, feature = _lanes(TERMS, LANES)
        total = tl.full((ROWS, LANES), 0.0, tl.float32)
        for turn in range(tl.load(lengths + run) * COLUMNS):
            tile, column = start + turn // COLUMNS, turn % COLUMNS
            cell = tl.load(cells + tile * (ROWS * CELLS) + rows * CELLS + column % CELLS)
            weight = cell if WEIGHTED else (cell.to(tl.int32) >> column // 16 & 1).to(tl.float32)
            source = tl.load(columns + tile).to(tl.int64) + column
            row = tl.load(operand + source * STRIDE + feature, (source < count) & (term == 0) & (feature < WIDTH), 0.0)
            total += tl.where((weight != 0) & (term == 0), weight * row.to(tl.float32), 0.0)
        place = sums + run * (TERMS * ROWS * STRIDE) + ((term * ROWS + rows) * STRIDE + feature)
        tl.store(place, total, (term < TERMS) & (feature < STRIDE))


def multiply_tiles(launcher: Launcher, tiles: Tiles, operand: Tensor) -> Tensor:
    """float32 [runs, terms, a tile's rows, the operand's stride]: partial sums, for the stripes' rows to add."""
    (count, width), stride, height = operand.shape, operand.stride(0), tiles.cells.shape[1]
    terms, weighted = 3 if operand.dtype == torch.float32 else 1, tiles.cells.is_floating_point()
    lanes = min(max(16, triton.next_power_of_2(terms * width)), _WIDEST // 2 if weighted else _WIDEST)
    passes, rows = triton.cdiv(width, lanes // terms), launcher.row_block(lanes)[0]
    tall = count + -count % max(rows, tiles.width)
    planes = launcher.new(tall, passes, lanes, dtype=torch.bfloat16)
    launcher(_split, (tall // rows, passes), operand, planes, count, width, stride, terms, passes, rows, lanes)

    grid, arrays = (len(tiles.runs), passes), (tiles.cells, tiles.columns, tiles.runs.starts, tiles.runs.lengths)
    sums, spoiled = launcher.new(len(tiles.runs), terms, height, stride), launcher.new(*grid, dtype=torch.int32)
    shape = stride, terms, passes, height, tiles.width, lanes
    # With a warp for every 16 rows, a bitmap is expanded in registers.
    warps, stages = height // 16, 2 if weighted else launcher.tuning.tile_stages
    launcher(_multiply, grid, arrays, planes, sums, spoiled, *shape, num_warps=warps, num_stages=stages)
    launcher(_mend, grid, arrays, operand, sums, spoiled, count, width, *shape, num_warps=warps, num_stages=1)
    return sums
