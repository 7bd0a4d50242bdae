"""The numbers that are summed alongside the gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dgcn.reducers.compressor import require

# A count travels as digits in floats, so that it shares the gradients' collective and still sums exactly: in float32,
# four digits of 12 bits hold 2^48 on up to 4096 ranks.
_SHIFTS = (0, 12, 24, 36)
_DIGIT = 2**12 - 1


@dataclass
class Header:
    """Counts and sums that are added up over the ranks in the gradients' own collective.

    It holds one rank's numbers in `Aggregator.begin`, and the totals in `Aggregate.header`. All ranks fill in the same
    fields and metrics. Reading a total count makes the host wait for the device; a loss alone does not.

    Args:
        samples: a rank with 0 contributes zeros whatever its gradients hold, and a total of 0 skips the update.
        labelled: a second count, below 2⁴⁸ like all of them.
        loss: this rank's share of the loss.
        metrics: each metric's sum and count, by name.
    """

    samples: int | None = None
    labelled: int | None = None
    loss: Tensor | float | None = None
    metrics: Mapping[str, tuple[Tensor | float, int]] = field(default_factory=dict)


def encode_header(header: Header, like: Tensor) -> Tensor | None:
    """A vector of `like`'s device and precision, or None for an empty header."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    metrics = [header.metrics[name] for name in sorted(header.metrics)]
    sums = ([] if header.loss is None else [header.loss]) + [total for total, _ in metrics]
    counts = [count for count in (header.samples, header.labelled) if count is not None]
    counts = [int(count) for count in counts + [count for _, count in metrics]]
    require(all(0 <= count < 2**48 for count in counts), f"a header's counts must be in [0, 2^48), not {counts}")
    parts = [torch.as_tensor(total, dtype=dtype, device=like.device).detach().reshape(1) for total in sums]
    if counts:
        digits = [count >> shift & _DIGIT for count in counts for shift in _SHIFTS]
        parts.append(torch.tensor(digits, dtype=dtype, device=like.device))
    if not parts:
        return None
    encoded = torch.cat(parts)
    return encoded.zero_() if header.samples == 0 else encoded


def encode_flags(flags: list[bool], like: Tensor) -> Tensor:
    """Ones and zeros that can travel with a header."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if all(flags):  # the usual case needs no copy to the device
        return torch.ones(len(flags), dtype=dtype, device=like.device)
    return torch.tensor(flags, dtype=dtype, device=like.device)


def decode_header(summed: Tensor, fields: Header) -> Header:
    """The totals of the fields that `fields` fills in. Only counts make the host wait for the device."""
    number = len(fields.metrics) + (fields.loss is not None)
    sums = iter(summed[:number].clone())
    rows = summed[number:].view(-1, len(_SHIFTS)).tolist() if len(summed) > number else []
    counts = (sum(int(digit) << shift for digit, shift in zip(row, _SHIFTS, strict=True)) for row in rows)
    return Header(
        samples=None if fields.samples is None else next(counts),
        labelled=None if fields.labelled is None else next(counts),
        loss=None if fields.loss is None else next(sums),
        metrics={name: (next(sums), next(counts)) for name in sorted(fields.metrics)},
    )
