"""Walking the entries of a few rows at once, in blocks of [rows, entries, lanes]."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from dgcn.kernels.attention import by_head
from dgcn.kernels.base import Neighbours
from dgcn.kernels.triton.launcher import Launcher

_ALIGNMENT = 4


@triton.jit
def rows_of(block: tl.tuple, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's positions in the block, which of them exist, their rows in the matrices, and their entries."""
    offsets, _, _, order = block
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = positions < count
    start = tl.load(offsets + positions, live, 0)
    length = (tl.load(offsets + positions + 1, live, 0) - start).to(tl.int32)
    return positions, live, tl.load(order + positions, live, 0), start, length


@triton.jit
def entries_of(
    block: tl.tuple, start: tl.tensor, length: tl.tensor, first: tl.tensor, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """[rows, ENTRIES]: which of each row's entries from `first` exist, their columns, and their counts."""
    _, columns, values, _ = block
    steps = first + tl.arange(0, ENTRIES)[None, :]
    more = steps < length[:, None]
    counts = more.to(tl.float32) if values is None else tl.load(values + start[:, None] + steps, more, 0.0)
    return more, tl.load(columns + start[:, None] + steps, more, 0).to(tl.int64), counts


@triton.jit
def load_rows(
    packed: tl.tensor, index: tl.tensor, live: tl.tensor, STRIDE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """[rows, entries, LANES] of this program's head, for an index of [rows, entries]."""
    lanes = tl.arange(0, LANES)[None, None, :]
    place = packed + (index[:, :, None] * tl.num_programs(1) + tl.program_id(1)) * STRIDE + lanes
    return tl.load(place, live[:, :, None] & (lanes < STRIDE), 0.0)


@triton.jit
def store_rows(
    out: tl.tensor, rows: tl.tensor, live: tl.tensor, value: tl.tensor, HEAD: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """This program's head of a contiguous matrix. The last head may be narrower."""
    lanes = tl.arange(0, value.shape[1])[None, :]
    columns = tl.program_id(1) * HEAD + lanes
    tl.store(out + rows[:, None] * WIDTH + columns, value, live[:, None] & (lanes < HEAD) & (columns < WIDTH))


def packed(x: Tensor, order: Tensor, heads: int, head: int) -> Tensor:
    """The rows in the block's order, with zeros after each head so that loads take 16 bytes."""
    x = x.detach().index_select(0, order)
    x = by_head(x if x.shape[1] == heads * head else pad(x, (0, heads * head - x.shape[1])), heads)
    return pad(x, (0, -head % _ALIGNMENT)) if head % _ALIGNMENT else x


def launch(
    launcher: Launcher, function: Any, neighbours: Neighbours, heads: int, head: int, *arguments: Any, **constants: Any
) -> None:
    """A program for each head and each few rows."""
    block, tuning, stride = neighbours.block, launcher.tuning, head + -head % _ALIGNMENT
    lanes = triton.next_power_of_2(stride)
    entries = max(1, min(tuning.neighbour_entries, tuning.neighbour_elements // lanes))
    rows = max(1, min(tuning.neighbour_elements // (lanes * entries), triton.next_power_of_2(block.num_rows)))
    launcher(
        function,
        (triton.cdiv(block.num_rows, rows), heads),
        (block.offsets, block.columns, block.values, neighbours.rows),
        block.num_rows,
        *arguments,
        **constants,
        HEAD=head,
        STRIDE=stride,
        ROWS=rows,
        ENTRIES=entries,
        LANES=lanes,
        num_stages=1,
        maxnreg=168,
    )
