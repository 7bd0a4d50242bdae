"""The activation quantiser, with the bytes of torch_quantiser.py. Every step rounds as it does there."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.triton.elements import noise, store
from dgcn.kernels.triton.launcher import Launcher


@triton.jit
def _round_outwards(value: tl.tensor, UP: tl.constexpr) -> tl.tensor:
    word = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return (tl.where((word >= 0) == UP, word + 0xFFFF, word) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _store_bytes(place: tl.tensor, word: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr) -> None:
    """A packed row may have an odd length, so nothing in it is aligned."""
    for byte in tl.static_range(BYTES):
        tl.store(place + byte, (word >> 8 * byte).to(tl.uint8), inside)


@triton.jit
def _load_pair(place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(place, inside, 0).to(tl.int32) | tl.load(place + 1, inside, 0).to(tl.int32) << 8


@triton.jit(do_not_specialize=["count"])
def _quantise(
    x: tl.tensor,
    packed: tl.tensor,
    key: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PACKED_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes, live = tl.arange(0, LANES)[None, :], rows < count
    x += rows * STRIDE
    packed += rows * PACKED_STRIDE
    least, most = tl.full((ROWS, LANES), float("inf"), tl.float32), tl.full((ROWS, LANES), float("-inf"), tl.float32)
    for first in range(0, WIDTH, LANES):
        inside = live & (first + lanes < WIDTH)
        value = tl.load(x + first + lanes, inside, 0.0).to(tl.float32)
        value = tl.where(value == value, value, float("inf"))  # either makes the row unusable
        least, most = tl.where(inside & (value < least), value, least), tl.where(inside & (value > most), value, most)
    low = _round_outwards(tl.min(least, 1, keep_dims=True), False)
    high = _round_outwards(tl.max(most, 1, keep_dims=True), True)
    span = high - low
    usable = tl.abs(span) < float("inf")
    _store_bytes(packed, tl.where(usable, low.to(tl.int32, bitcast=True) >> 16, 0x7FC0), live, 2)
    _store_bytes(packed + 2, tl.where(usable, high.to(tl.int32, bitcast=True) >> 16, 0x7FC0), live, 2)

    # A lane makes one word: a byte of several fields, or the two bytes of one.
    FIELDS: tl.constexpr = (8 + BITS - 1) // BITS
    BYTES: tl.constexpr = (BITS + 7) // 8
    for first in range(0, (WIDTH + FIELDS - 1) // FIELDS, LANES):
        word = tl.full((ROWS, LANES), 0, tl.int32)
        for field in tl.static_range(FIELDS):
            feature = (first + lanes) * FIELDS + field
            wanted = live & usable & (span > 0) & (feature < WIDTH)
            value = tl.load(x + feature, wanted, 0.0).to(tl.float32)
            level = tl.where(wanted, tl.div_rn(value - low, span) * ((1 << BITS) - 1), 0.0)
            lower = level.to(tl.int32)
            is_up = noise(key, rows, feature).to(tl.float32) * (1 / (1 << 24)) >= 1 - (level - lower.to(tl.float32))
            word |= (lower + is_up.to(tl.int32)) << field * BITS
        _store_bytes(packed + 4 + (first + lanes) * BYTES, word, live & ((first + lanes) * FIELDS < WIDTH), BYTES)


@triton.jit(do_not_specialize=["count"])
def _dequantise(
    out: tl.tensor,
    packed: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PACKED_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    live = rows < count
    inside = live & (lanes < WIDTH)
    packed += rows * PACKED_STRIDE
    low = (_load_pair(packed, live) << 16).to(tl.float32, bitcast=True)
    high = (_load_pair(packed + 2, live) << 16).to(tl.float32, bitcast=True)
    place = packed + 4 + lanes * BITS // 8
    if BITS == 16:
        code = _load_pair(place, inside)
    else:
        code = tl.load(place, inside, 0).to(tl.int32) >> lanes * BITS % 8 & (1 << BITS) - 1
    store(out + rows * STRIDE + lanes, code.to(tl.float32) * ((high - low) * (1 / ((1 << BITS) - 1))) + low, inside)


def quantise(launcher: Launcher, x: Tensor, packed: Tensor, bits: int, key: Tensor) -> None:
    (count, width), (rows, lanes) = x.shape, launcher.row_block(triton.cdiv(x.shape[1], max(1, 8 // bits)))
    arguments = x, packed, key.to(launcher.device), count, bits, width, x.stride(0), packed.stride(0), rows, lanes
    launcher(_quantise, (triton.cdiv(count, rows),), *arguments, enable_fp_fusion=False)


def dequantise(launcher: Launcher, packed: Tensor, out: Tensor, bits: int) -> None:
    (count, width), (rows, lanes) = out.shape, launcher.row_block(out.shape[1])
    arguments = out, packed, count, bits, width, out.stride(0), packed.stride(0), rows, lanes
    launcher(_dequantise, (triton.cdiv(count, rows), triton.cdiv(width, lanes)), *arguments, enable_fp_fusion=False)
