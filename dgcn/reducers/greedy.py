"""Magnitudes in 32-bit words: a 2-bit mode, then the first of 15×2, 7×4, 4×7 and 3×8 bits that fits."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.reducers.codings import Split
from dgcn.reducers.compressor import require
from dgcn.reducers.wire import as_bytes, from_bytes

_COUNTS = (15, 7, 4, 3)
_WIDTHS = (2, 4, 7, 8)
_MODE_BITS = 2


class Greedy(Split):
    variable = True
    most_bits = _WIDTHS[-1]

    def _pack(self, magnitudes: Tensor, bits: int) -> Tensor:
        return as_bytes(pack_words(magnitudes.int()))

    def _unpack(self, payload: Tensor, count: int, bits: int) -> Tensor:
        return unpack_words(from_bytes(payload, torch.int32), count)


def pack_words(values: Tensor) -> Tensor:
    """int32 words from int32 values."""
    require(not bool(((values < 0) | (values > 255)).any()), "greedy packing takes levels from 0 to 255 only")
    count = len(values)
    padded = torch.nn.functional.pad(values, (0, _COUNTS[0]))
    modes = torch.full_like(values, len(_COUNTS) - 1)
    for mode in reversed(range(len(_COUNTS) - 1)):
        too_wide = torch.nn.functional.pad(padded >> _WIDTHS[mode] != 0, (1, 0)).cumsum(0, dtype=torch.int32)
        modes.masked_fill_(too_wide[_COUNTS[mode] :][:count] == too_wide[:count], mode)
    starts = _walk(values.new_tensor(_COUNTS).index_select(0, modes))
    modes = modes.index_select(0, starts)
    owners, shifts, _ = _fields(modes, count)
    return modes.index_add(0, owners, values << shifts)


def unpack_words(words: Tensor, count: int) -> Tensor:
    owners, shifts, widths = _fields(words & (2**_MODE_BITS - 1), count)
    return (words.index_select(0, owners) >> shifts).bitwise_and_((1 << widths) - 1)


def _fields(modes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each value's word, its shift there, and its width."""
    counts = modes.new_tensor(_COUNTS).index_select(0, modes)
    owners = torch.repeat_interleave(counts)[:count]
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    places = torch.arange(count, dtype=torch.int32, device=modes.device).sub_(starts.index_select(0, owners))
    widths = modes.new_tensor(_WIDTHS).index_select(0, modes).index_select(0, owners)
    return owners, places.mul_(widths).add_(_MODE_BITS), widths


def _walk(strides: Tensor) -> Tensor:
    """The positions 0, strides[0], … below the end, found by doubling the length of a jump in each pass."""
    end = len(strides)
    jumps = torch.arange(end + 1, dtype=torch.int32, device=strides.device)
    jumps[:end].add_(strides).clamp_(max=end)
    visited = jumps.new_zeros(1)
    while visited[-1] < end:
        visited = torch.cat([visited, jumps.index_select(0, visited)])
        jumps = jumps.index_select(0, jumps)
    return visited[visited < end]
