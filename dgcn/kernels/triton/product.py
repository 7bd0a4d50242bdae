"""The sparse product: pack the operand, sum the tiles and the pieces of long rows, then gather and finish each row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.base import NO_EPILOGUE, NO_SCALES, Epilogue, Scales, check_product
from dgcn.kernels.triton.elements import epilogue_arguments, finish, store
from dgcn.kernels.triton.launcher import Launcher, plain
from dgcn.kernels.triton.layout import Layout
from dgcn.kernels.triton.rows import move_rows
from dgcn.kernels.triton.tiles import multiply_tiles

_ALIGNMENT = 16
"""Elements to which packed rows are padded: whole memory sectors, and loads of 16 bytes at any width."""
_REGISTERS = 128
"""Without a limit, ptxas aims at fewer and spills a few to get there."""
_WIDEST_SPAN = 256
"""Columns multiplied at a time, which bounds the packed copy and the partial sums."""


@triton.jit
def _sum_runs(
    entries: tl.tuple,
    runs: tl.tensor,
    live: tl.tensor,
    lanes: tl.tensor,
    packed: tl.tensor,
    STRIDE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """A thread loads 16 bytes of one row at a time, UNROLL times before it waits. `runs` is a column."""
    starts, lengths, columns, values = entries
    start, length = tl.load(starts + runs, live, 0), tl.load(lengths + runs, live, 0)
    total = tl.full((runs.shape[0], lanes.shape[1]), 0.0, tl.float32)
    for first in range(0, tl.max(length), UNROLL):
        part = tl.full(total.shape, 0.0, tl.float32)
        for step in tl.static_range(UNROLL):
            more = first + step < length
            column = tl.load(columns + start + first + step, more, 0).to(tl.int64)
            term = tl.load(packed + column * STRIDE + lanes, more & (lanes < STRIDE), 0.0).to(tl.float32)
            part += term if values is None else term * tl.load(values + start + first + step, more, 0.0)
        total += part
    return total


@triton.jit(do_not_specialize=["count"])
def _sum_pieces(
    entries: tl.tuple,
    packed: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    pieces = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    total = _sum_runs(entries, pieces, pieces < count, lanes, packed, STRIDE, UNROLL)
    tl.store(sums + pieces * STRIDE + lanes, total, (pieces < count) & (lanes < STRIDE))


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    entries: tl.tuple,
    packed: tl.tensor,
    count: tl.tensor,
    partial_sums: tl.tuple,
    order: tl.tensor,
    scales: tl.tuple,
    x: tl.tensor,
    out: tl.tensor,
    epilogue: tl.tuple,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    top = tl.program_id(0).to(tl.int64) * ROWS
    positions = (top + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    live = positions < count
    total = _sum_runs(entries, positions, live, lanes, packed, STRIDE, UNROLL)

    piece_offsets, piece_sums, run_offsets, tile_sums = partial_sums
    if piece_sums is not None:
        first = tl.load(piece_offsets + positions, live, 0)
        pieces = (tl.load(piece_offsets + positions + 1, live, 0) - first).to(tl.int32)
        for piece in range(tl.max(pieces)):
            total += tl.load(piece_sums + (first + piece) * STRIDE + lanes, (piece < pieces) & (lanes < STRIDE), 0.0)
    if tile_sums is not None:
        stripe = run_offsets + top // TILE_ROWS
        for slab in range(tl.load(stripe) * TERMS, tl.load(stripe + 1) * TERMS):
            slab_rows = positions % TILE_ROWS + slab * TILE_ROWS
            total += tl.load(tile_sums + slab_rows * STRIDE + lanes, lanes < STRIDE, 0.0)

    rows = positions if order is None else tl.load(order + positions, live, 0)
    place, inside = out + rows * OUT_STRIDE + lanes, live & (lanes < WIDTH)
    left, diagonal, diagonal_rows = scales
    if left is not None:
        total *= tl.load(left + rows, live, 0.0)
    if ADD:
        total += tl.load(place, inside, 0.0).to(tl.float32)
    if diagonal is not None:
        own = rows if diagonal_rows is None else tl.load(diagonal_rows + rows, live, -1)
        own_row = tl.load(x + own * X_STRIDE + lanes, inside & (own >= 0), 0.0).to(tl.float32)
        total += own_row * tl.load(diagonal + rows, live & (own >= 0), 0.0)
    store(place, finish(total, rows, live, lanes, epilogue, WIDTH), inside)


class TritonProduct:
    def __init__(self, launcher: Launcher, layout: Layout, num_columns: int) -> None:
        self._launcher, self.layout = launcher, layout
        self._shape = len(layout.rows), num_columns

    @torch.no_grad()
    def multiply(
        self, x: Tensor, out: Tensor, scales: Scales = NO_SCALES, epilogue: Epilogue = NO_EPILOGUE, add: bool = False
    ) -> None:
        check_product(self._shape, x, out)
        if scales.diagonal is not None and scales.diagonal_rows is None and len(out) > len(x):
            raise UsageError(f"a diagonal of {len(out)} rows cannot take an operand of {len(x)}")
        x, total = plain(x), plain(out)
        for start in range(0, x.shape[1], _WIDEST_SPAN):
            span = slice(start, start + _WIDEST_SPAN)
            self._multiply(x[:, span], total[:, span], scales, epilogue.part(columns=span), add)
        if total is not out:
            out.copy_(total)

    def _multiply(self, x: Tensor, out: Tensor, scales: Scales, epilogue: Epilogue, add: bool) -> None:
        launcher, tuning, layout, tiles = self._launcher, self._launcher.tuning, self.layout, self.layout.tiles
        count, width = out.shape
        stride = triton.cdiv(width, _ALIGNMENT) * _ALIGNMENT
        # The padding stays uninitialised: lanes never mix, and only those inside the width are stored.
        packed = launcher.new(len(x), stride, dtype=x.dtype)[:, :width]
        move_rows(launcher, x, packed, layout.column_order, scales.right)
        tile_sums = None if tiles is None else multiply_tiles(launcher, tiles, packed)
        terms, tile_rows = (1, tuning.tile_rows) if tile_sums is None else tile_sums.shape[1:3]

        # With 16 bytes for each thread, indices are loaded where they are needed, and not through shared memory.
        lanes = min(triton.next_power_of_2(stride), tuning.gather_bytes // x.element_size())
        row_threads = lanes * x.element_size() // 16
        rows = min(max(1, 32 * tuning.gather_warps // row_threads), tile_rows)
        block, passes = (stride, rows, lanes, tuning.gather_unroll), triton.cdiv(stride, lanes)
        options = {"num_warps": max(1, rows * row_threads // 32), "num_stages": 1, "maxnreg": _REGISTERS}

        piece_sums = None
        if pieces := len(layout.pieces):
            piece_sums = launcher.new(pieces, stride)
            entries = layout.pieces.starts, layout.pieces.lengths, layout.columns, layout.values
            grid = triton.cdiv(pieces, rows), passes
            launcher(_sum_pieces, grid, entries, packed, pieces, piece_sums, *block, **options)
        launcher(
            _sum_rows,
            (triton.cdiv(count, rows), passes),
            (layout.rows.starts, layout.rows.lengths, layout.columns, layout.values),
            packed,
            count,
            (layout.piece_offsets, piece_sums, None if tiles is None else tiles.run_offsets, tile_sums),
            layout.row_order,
            (
                launcher.vector(scales.left, torch.float32, count, "the left scale"),
                launcher.vector(scales.diagonal, torch.float32, count, "the diagonal"),
                launcher.vector(scales.diagonal_rows, torch.int64, count, "the diagonal's rows"),
            ),
            x,
            out,
            epilogue_arguments(launcher, epilogue, count, width),
            *(add, width, x.stride(0), out.stride(0), tile_rows, terms, *block),
            **options,
        )
