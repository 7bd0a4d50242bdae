"""A block as the GPU multiplies it: in the order of its communities, with its dense regions as tiles.

Set-up is plain torch on the block's device.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from dgcn.kernels.base import Block
from dgcn.kernels.blocks import cache_order, offsets_of, select
from dgcn.kernels.triton.tuning import Tuning

BITMAP_BYTES = 16
"""In a tile's row. Bit b of byte k stands for column 16·b + k, so each bit of a row is one step of a tensor core."""
_CHUNK_ENTRIES = 1 << 24
"""Sorted at a time, which bounds the temporaries to about 1 GiB."""


@dataclass(frozen=True)
class Runs:
    """Ranges of a sequence, each summed by one program."""

    starts: Tensor
    """int64."""
    lengths: Tensor
    """int32."""

    def __len__(self) -> int:
        return len(self.starts)


@dataclass(frozen=True)
class Tiles:
    """A stripe is a range of rows as tall as a tile."""

    cells: Tensor
    """uint8 [tiles, rows, BITMAP_BYTES] for ones, or float32 [tiles, rows, columns]. By stripe."""
    columns: Tensor
    """int32 [tiles]: the first column of each."""
    width: int
    runs: Runs
    run_offsets: Tensor
    """Each stripe's range of `runs`."""


@dataclass(frozen=True)
class Layout:
    """Each entry is in one place: its row's run, a piece of its row, or a tile."""

    row_order: Tensor | None
    """The block's row at each position; None if they are as given."""
    column_order: Tensor | None
    columns: Tensor
    values: Tensor | None
    rows: Runs
    pieces: Runs
    """Of the long rows, whose own runs are empty."""
    piece_offsets: Tensor
    """Each row's range of `pieces`."""
    tiles: Tiles | None


def in_place(block: Block, tuning: Tuning) -> Layout:
    return _layout(block, None, None, None, tuning)


def ordered(block: Block, row_keys: Tensor | None, column_keys: Tensor | None, tuning: Tuning) -> Layout:
    """Rows of one community read the same operand rows at the same time, and its hubs meet in dense tiles."""
    if not block.num_entries:
        return in_place(block, tuning)
    lengths = block.offsets.diff()
    row_order = cache_order(row_keys, lengths)
    column_order = cache_order(column_keys, block.columns.bincount(minlength=block.num_columns))
    column_map = column_order.argsort().int()

    stripe_offsets = offsets_of(lengths[row_order])[: -1 : tuning.tile_rows]
    _, stripes = (stripe_offsets // _CHUNK_ENTRIES).unique_consecutive(return_counts=True)
    bounds = pairwise((offsets_of(stripes) * tuning.tile_rows).tolist())
    chunks = (select(block, row_order[start:stop], column_map, block.num_columns) for start, stop in bounds)
    parts = zip(*(_take_tiles(chunk, tuning) for chunk in chunks), strict=True)
    lengths, columns, values, cells, tile_columns, tile_counts = (_joined(part) for part in parts)
    if len(columns) > (1 - tuning.tiled_share) * block.num_entries or not len(cells):
        del columns, values, cells
        return _layout(select(block, row_order, column_map, block.num_columns), row_order, column_order, None, tuning)
    runs, run_offsets = _cut(offsets_of(tile_counts)[:-1], tile_counts, tuning.longest_stripe)
    tiles = Tiles(cells, tile_columns, tuning.tile_columns, runs, run_offsets)
    rest = Block(offsets_of(lengths), columns, None if block.values is None else values, block.num_columns)
    return _layout(rest, row_order, column_order, tiles, tuning)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _take_tiles(block: Block, tuning: Tuning) -> tuple[Tensor, ...]:
    """The lengths, columns and values of the rows that are left; the tiles, their columns and each stripe's count."""
    height, width = tuning.tile_rows, tuning.tile_columns
    area, across = height * width, -(-block.num_columns // width)
    rows, columns = block.entry_rows(), block.columns
    cells = (rows // height * across + columns // width) * area + rows % height * width + columns % width
    cells, entries = cells.sort(stable=True)
    tile_ids, tile_of, counts = (cells // area).unique_consecutive(return_inverse=True, return_counts=True)
    is_dense = counts >= area * (tuning.tile_density if block.values is None else tuning.weighted_tile_density)
    taken = is_dense[tile_of]
    taken[1:] &= cells[1:] != cells[:-1]  # a cell holds one entry, so repeats stay in their row
    tile_ids, entries = tile_ids[is_dense], entries[taken]
    cells = (is_dense.cumsum(0) - 1)[tile_of[taken]] * area + cells[taken] % area

    left = torch.ones_like(taken).index_fill_(0, entries, False)
    if block.values is None:
        values, tiles = rows.new_empty(0), rows.new_zeros((len(tile_ids), height, BITMAP_BYTES), dtype=torch.uint8)
        bits = (1 << cells % width // BITMAP_BYTES).to(torch.uint8)
        tiles.view(-1).index_add_(0, cells // width * BITMAP_BYTES + cells % BITMAP_BYTES, bits)
    else:
        values, tiles = block.values[left], block.values.new_zeros((len(tile_ids), height, width))
        tiles.view(-1)[cells] = block.values[entries]
    lengths = rows[left].bincount(minlength=block.num_rows)
    tile_counts = (tile_ids // across).bincount(minlength=-(-block.num_rows // height))
    return lengths, columns[left], values, tiles, (tile_ids % across * width).int(), tile_counts


def _layout(
    block: Block, row_order: Tensor | None, column_order: Tensor | None, tiles: Tiles | None, tuning: Tuning
) -> Layout:
    starts, lengths = block.offsets[:-1].contiguous(), block.offsets.diff()
    # A hub's pieces are added one after the other too, so they grow with it.
    longest = max(tuning.longest_row, math.isqrt(int(lengths.max())) if block.num_rows else 0)
    is_long = lengths > longest
    pieces, piece_offsets = _cut(starts, lengths * is_long, longest)
    rows = Runs(starts, lengths.masked_fill(is_long, 0).int())
    values = None if block.values is None else block.values.contiguous()
    return Layout(row_order, column_order, block.columns.contiguous(), values, rows, pieces, piece_offsets, tiles)


def _cut(starts: Tensor, lengths: Tensor, longest: int) -> tuple[Runs, Tensor]:
    """The ranges in runs of at most `longest`, and the offsets of each range's runs."""
    counts = (lengths + longest - 1) // longest
    offsets, owners = offsets_of(counts), torch.repeat_interleave(counts)
    skipped = (torch.arange(len(owners), device=owners.device) - offsets[owners]) * longest
    return Runs(starts[owners] + skipped, (lengths[owners] - skipped).clamp(max=longest).int()), offsets
