"""Stochastic rounding and bit packing, shared by the gradient reducers and the activation quantiser.

Fields are packed from the least significant bit of the first byte upwards, on any device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.errors import UsageError

__all__ = ["pack_fields", "round_stochastic", "unpack_fields"]

_GROUP = 8
"""This many fields of any width end on a byte boundary."""


def round_stochastic(values: Tensor, noise: Tensor) -> Tensor:
    """floor(values + noise) for noise in [0, 1), in the dtype of `values`. Integers and non-finite values stay."""
    lower = values.floor()
    # The plain sum can round up to the next integer, which would move a value that is already on the grid.
    return lower + (noise >= 1 - (values - lower))


def pack_fields(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., ceil(count·bits / 8)] from codes [..., count] in [0, 2^bits)."""
    _check_bits(bits)
    *leading, count = codes.shape
    size = -(-count * bits // 8)
    if codes.numel() == 0:
        return codes.new_zeros((*leading, size), dtype=torch.uint8)
    if codes.is_floating_point():
        codes = codes.to(torch.int32 if bits < 32 else torch.int64)
    if 8 % bits == 0:
        return _pack_within_bytes(codes.to(torch.uint8), bits)
    if bits % 8 == 0:
        return _bytes_of(codes.to(torch.int32))[..., : bits // 8].contiguous().flatten(-2)
    return _pack_across_bytes(codes, bits)[..., :size].contiguous()


def unpack_fields(packed: Tensor, bits: int, count: int) -> Tensor:
    """int64 [..., count]: the first `count` fields of each row of bytes."""
    _check_bits(bits)
    *leading, available = packed.shape
    size = -(-count * bits // 8)
    if available < size:
        raise UsageError(f"{count} fields of {bits} bits need {size} bytes, but {available} were given")
    packed = packed[..., :size]
    if packed.numel() == 0:
        return packed.new_zeros((*leading, count), dtype=torch.int64)
    if bits == 8:
        return packed.long()
    if 8 % bits == 0:
        fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)[..., :count].long()
    if bits % 8 == 0:
        return _word_of(_grouped(packed, bits // 8))
    groups = _grouped(packed, bits)
    fields = [(_word_of(groups[..., first:last]) >> shift) & (2**bits - 1) for first, last, shift in _spans(bits)]
    return torch.stack(fields, -1).flatten(-2)[..., :count].contiguous()


def _check_bits(bits: int) -> None:
    if not 1 <= bits <= 32:
        raise UsageError(f"a field has 1 to 32 bits, not {bits}")


def _pack_within_bytes(codes: Tensor, bits: int) -> Tensor:
    groups = _grouped(codes, 8 // bits)
    packed = groups[..., 0].clone(memory_format=torch.contiguous_format)
    for position in range(1, 8 // bits):
        packed.add_(groups[..., position], alpha=1 << position * bits)
    return packed


def _pack_across_bytes(codes: Tensor, bits: int) -> Tensor:
    groups = _grouped(codes, _GROUP)
    packed = codes.new_zeros((*groups.shape[:-1], bits), dtype=torch.uint8)
    for position, (first, last, shift) in enumerate(_spans(bits)):
        packed[..., first:last] |= _bytes_of(groups[..., position].long() << shift)[..., : last - first]
    return packed.flatten(-2)


def _spans(bits: int) -> list[tuple[int, int, int]]:
    """For each field of a group: its first byte, the byte after its last, and its offset in the first."""
    return [(start // 8, -(-(start + bits) // 8), start % 8) for start in range(0, _GROUP * bits, bits)]


def _grouped(values: Tensor, size: int) -> Tensor:
    """[..., groups, size], padded with zeros."""
    if padding := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, padding))
    return values.unflatten(-1, (-1, size))


def _bytes_of(words: Tensor) -> Tensor:
    flat = words.clone(memory_format=torch.contiguous_format) if 1 in words.shape else words.contiguous()
    return flat.view(-1).view(torch.uint8).view(*words.shape, words.element_size())


def _word_of(octets: Tensor) -> Tensor:
    word = octets[..., 0].long()
    for position in range(1, octets.shape[-1]):
        word.add_(octets[..., position], alpha=1 << 8 * position)
    return word
