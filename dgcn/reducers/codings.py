"""Signed whole numbers to bytes and back, without a loop over elements."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dgcn._util.bits import pack_fields, unpack_fields
from dgcn.reducers.wire import Rounds, Sum

MOST_BITS = 23
"""Levels are held in float32, which is exact up to 2^24."""


class Coding(ABC):
    """A payload for one rank's levels, which lie on a grid of `bits` bits."""

    variable = False
    """The payload's length depends on the levels."""
    most_bits = MOST_BITS

    @abstractmethod
    def encode(self, levels: Tensor, bits: int) -> Tensor:
        """A uint8 vector."""

    @abstractmethod
    def decode(self, payload: Tensor, count: int, bits: int) -> Tensor:
        """The levels, as float32."""


class Signed(Coding):
    """One field of bits + 1 for each level."""

    def encode(self, levels: Tensor, bits: int) -> Tensor:
        return pack_fields(levels + (2**bits - 1), bits + 1)

    def decode(self, payload: Tensor, count: int, bits: int) -> Tensor:
        return unpack_fields(payload, bits + 1, count).float().sub_(2**bits - 1)


class Split(Coding):
    """All signs, then all magnitudes."""

    def encode(self, levels: Tensor, bits: int) -> Tensor:
        return torch.cat([pack_fields(levels < 0, 1), self._pack(levels.abs(), bits)])

    def decode(self, payload: Tensor, count: int, bits: int) -> Tensor:
        signs, magnitudes = payload.tensor_split([-(-count // 8)])
        return unpack_signs(signs, count).mul_(self._unpack(magnitudes, count, bits).float())

    def _pack(self, magnitudes: Tensor, bits: int) -> Tensor:
        return pack_fields(magnitudes, bits)

    def _unpack(self, payload: Tensor, count: int, bits: int) -> Tensor:
        return unpack_fields(payload, bits, count)


class Exponents(Coding):
    """For the levels 0, ±1, ±2, …, ±2^bits: their place in that order."""

    def encode(self, levels: Tensor, bits: int) -> Tensor:
        return pack_fields(torch.frexp(levels).exponent * levels.sign() + (bits + 1), (2 * bits + 2).bit_length())

    def decode(self, payload: Tensor, count: int, bits: int) -> Tensor:
        powers = (1 << torch.arange(bits + 1, device=payload.device)).float()
        table = torch.cat([-powers.flip(0), powers.new_zeros(1), powers])
        return table.index_select(0, unpack_fields(payload, (2 * bits + 2).bit_length(), count))


def unpack_signs(packed: Tensor, count: int) -> Tensor:
    """−1 for each set bit, and 1 for the others."""
    octets = torch.arange(256, dtype=torch.uint8, device=packed.device).unsqueeze(1)
    table = unpack_fields(octets, 1, 8).float().mul_(-2).add_(1)
    return table.index_select(0, packed.int()).view(-1)[:count]


def sum_levels(levels: Tensor, largest: int, size: int, always_lanes: bool = False) -> Rounds[Tensor]:
    """All-reduce whole numbers in [−largest, largest], in int8 if their sum fits it and otherwise in lanes."""
    if size * largest <= 127 and not always_lanes:
        return (yield Sum(levels.to(torch.int8))).float()
    width = (2 * size * largest).bit_length()
    shifts = torch.arange(0, 63 // width * width, width, device=levels.device).unsqueeze(1)
    count = levels.numel()
    fields = levels.new_zeros(-(-count // len(shifts)) * len(shifts), dtype=torch.int64)
    fields[:count] = levels.add(largest)
    words = fields.view(len(shifts), -1).bitwise_left_shift_(shifts).sum(0)
    del fields
    words = yield Sum(words)
    sums = (words >> shifts).bitwise_and_((1 << width) - 1).view(-1)[:count]
    return sums.sub_(size * largest).float()
