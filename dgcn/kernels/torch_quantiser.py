"""The activation quantiser in torch. kernels/quantise.h gives the same bytes.

A packed row starts with two bfloat16 bounds that enclose its values, and 2^bits evenly spaced levels run from one to
the other. A row with a non-finite value, or whose range overflows float32, has NaN bounds and decodes to NaN.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn._util.bits import pack_fields, round_stochastic, unpack_fields
from dgcn._util.choices import QUANTISED_BITS, packed_row_bytes
from dgcn.errors import UsageError
from dgcn.kernels.noise import NOISE_BITS, counter_noise

_NAN = 0x7FC00000
_UPPER_HALF = -0x10000


def check_bits(bits: int) -> None:
    if bits not in QUANTISED_BITS:
        raise UsageError(f"activations are quantised to 16, 8, 4 or 2 bits, not {bits}")


def check_packed(packed: Tensor, width: int, bits: int) -> None:
    check_bits(bits)
    size = packed_row_bytes(width, bits)
    if packed.dtype != torch.uint8 or packed.dim() != 2 or packed.shape[1] != size:
        raise UsageError(
            f"{width} values of {bits} bits need uint8 rows of {size} bytes, not {packed.dtype} {list(packed.shape)}"
        )


def quantise(x: Tensor, bits: int, key: Tensor, first_row: int) -> Tensor:
    rows, width = x.shape
    if width == 0:
        return x.new_zeros((rows, 4), dtype=torch.uint8)
    x = x.float()
    low, high = _round_outwards(x.amin(1, keepdim=True), up=False), _round_outwards(x.amax(1, keepdim=True), up=True)
    span = high - low
    usable = span.isfinite() & x.isfinite().all(1, keepdim=True)
    levels = torch.where(usable & (span > 0), (x - low) / span * (2**bits - 1), 0.0)
    ids = torch.arange(first_row, first_row + rows, device=x.device)
    codes = round_stochastic(levels, counter_noise(key, ids, 0, width) * 2.0**-NOISE_BITS)
    bounds = torch.where(usable, torch.cat([low, high], 1).view(torch.int32), _NAN) >> 16 & 0xFFFF
    return torch.cat([pack_fields(bounds, 16), pack_fields(codes, bits)], 1)


def dequantise(packed: Tensor, width: int, bits: int) -> Tensor:
    bounds = (unpack_fields(packed, 16, 2) << 16).to(torch.int32).view(torch.float32)
    low, high = bounds[:, :1], bounds[:, 1:]
    step = (high - low) * (1 / (2**bits - 1))
    return unpack_fields(packed[:, 4:], bits, width).float().mul_(step).add_(low)


def _round_outwards(values: Tensor, *, up: bool) -> Tensor:
    """The nearest bfloat16 at or above, or at or below, each value, as float32."""
    words = (values + 0.0).view(torch.int32)  # The sum turns −0 into 0.
    away_from_zero = words >= 0 if up else words < 0
    return (torch.where(away_from_zero, words + 0xFFFF, words) & _UPPER_HALF).view(torch.float32)
