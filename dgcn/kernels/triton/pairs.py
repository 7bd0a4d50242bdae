"""The dot products of a block's entries."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import Block
from dgcn.kernels.triton.launcher import Launcher


@triton.jit(do_not_specialize=["count"])
def _sample(
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live = entries < count
    own = left + tl.load(rows + entries, live, 0)[:, None] * WIDTH
    other = right + tl.load(columns + entries, live, 0).to(tl.int64)[:, None] * WIDTH
    sums = tl.zeros((ENTRIES, LANES), tl.float32)
    for first in range(0, WIDTH, LANES):
        lanes = first + tl.arange(0, LANES)[None, :]
        inside = live[:, None] & (lanes < WIDTH)
        sums += tl.load(own + lanes, inside, 0.0) * tl.load(other + lanes, inside, 0.0)
    tl.store(out + entries, tl.sum(sums, 1), live)


def sample(launcher: Launcher, block: Block, left: Tensor, right: Tensor) -> Tensor:
    out, (entries, lanes) = launcher.new(block.num_entries), launcher.row_block(left.shape[1])
    operands = block.entry_rows(), block.columns.contiguous(), len(out), left.contiguous(), right.contiguous(), out
    launcher(_sample, (triton.cdiv(len(out), entries),), *operands, WIDTH=left.shape[1], ENTRIES=entries, LANES=lanes)
    return out
