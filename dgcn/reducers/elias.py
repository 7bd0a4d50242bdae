"""Elias's omega code of each magnitude + 1, and a sign for those that are not zero.

A code word is a chain of groups, each a 1 and as many more bits as the group before it says, closed by a 0. Words laid
end to end could only be read one after another. So the stream holds the same bits in another order: every word's first
flag, the rest of every first group, every second flag, and so on. Both ends then need at most five vector passes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn._util.bits import pack_fields
from dgcn.reducers.codings import Coding, unpack_signs


class Elias(Coding):
    variable = True

    def encode(self, levels: Tensor, bits: int) -> Tensor:
        return pack_fields(omega_bits(levels), 1)

    def decode(self, payload: Tensor, count: int, bits: int) -> Tensor:
        stream = _Reader(unpack_signs(payload, 8 * len(payload)) < 0)
        present = stream.take(count).nonzero().view(-1)
        numbers = torch.ones(len(present), dtype=torch.int32, device=payload.device)
        unfinished = torch.arange(len(present), device=payload.device)
        while len(unfinished):
            widths = numbers[unfinished]
            numbers[unfinished] = stream.take_fields(widths) + (1 << widths)
            unfinished = unfinished[stream.take(len(unfinished))]
        signed = torch.where(stream.take(len(present)), 1 - numbers, numbers - 1)
        return payload.new_zeros(count, dtype=torch.float32).index_copy_(0, present, signed.float())


def omega_bits(levels: Tensor) -> Tensor:
    """The stream as a bool vector."""
    present = levels != 0
    kept = levels[present]
    # From each number down to 1, where it stays: a link is the width of the one before, less its leading bit.
    links = [kept.abs().int() + 1]
    while bool((links[-1] > 1).any()):
        links.append(torch.frexp(links[-1].float()).exponent.sub_(1).clamp_(min=1))
    chains = torch.stack(links, 1)
    left = (chains > 1).sum(1, keepdim=True)
    stream = [present]
    while len(chains):
        groups, used = chains.gather(1, left - 1), _used(chains.gather(1, left))
        places = torch.arange(used.shape[1], dtype=torch.int32, device=levels.device)
        more = left.view(-1) > 1
        stream += [(groups >> places).bitwise_and_(1).bool()[used], more]
        chains, left = chains[more], left[more] - 1
    return torch.cat([*stream, kept < 0])


def _used(widths: Tensor) -> Tensor:
    return torch.arange(int(widths.max()), dtype=torch.int32, device=widths.device) < widths.view(-1, 1)


class _Reader:
    def __init__(self, stream: Tensor) -> None:
        self._rest = stream

    def take(self, count: int) -> Tensor:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def take_fields(self, widths: Tensor) -> Tensor:
        used = _used(widths)
        digits = torch.zeros_like(used).masked_scatter_(used, self.take(int(widths.sum())))
        places = torch.arange(used.shape[1], dtype=torch.int32, device=used.device)
        return (digits.int() << places).sum(1, dtype=torch.int32)
