"""Which coordinates travel."""

from __future__ import annotations

from fractions import Fraction

import torch
from torch import Tensor

from dgcn.reducers.compressor import CompressionContext, require
from dgcn.reducers.wire import Gather, Rounds

DEFAULT_RATIO = 0.01
_SAMPLE = 2**14


def how_many(count: int, k: int | None, min_k: int = 1, ratio: float = DEFAULT_RATIO) -> int:
    """k, or else that share of `count`: at least `min_k`, and at most all."""
    require(count < 2**31 - 1, f"{count} elements are too many for 32-bit indices")
    # The ratio as it was written: in floats, 0.29 × 100 is below 29.
    return min(count, max(min_k, int(Fraction(str(ratio)) * count) if k is None else k))


def top_indices(x: Tensor, k: int) -> Tensor:
    """The ascending positions of the k largest magnitudes along the last axis. Ties go to the lower position."""
    # As integers, magnitudes keep their order and NaN comes above them all.
    magnitudes = x.view(torch.int32) & 0x7FFFFFFF
    positions = _shortlist(magnitudes, k)
    if positions is None:
        positions = torch.arange(x.shape[-1], device=x.device)
    else:
        magnitudes = magnitudes[positions]
    keys = magnitudes.long().bitwise_left_shift_(32).sub_(positions)
    return positions[keys.topk(min(k, x.shape[-1]), sorted=False).indices.sort().values]


def _shortlist(magnitudes: Tensor, k: int) -> Tensor | None:
    """Positions among which the top k certainly are, if a threshold guessed from a sample finds some."""
    count = magnitudes.numel()
    if magnitudes.is_cuda or magnitudes.dim() > 1 or count < 4 * _SAMPLE or 4 * k > count:
        return None
    sample = magnitudes[:: count // _SAMPLE | 1]
    above = 3 * k * len(sample) // (2 * count) + 16
    positions = (magnitudes >= sample.kthvalue(len(sample) - above).values).nonzero().view(-1)
    return positions if len(positions) >= k else None


def top_indices_per_block(x: Tensor, k: int, block: int) -> Tensor:
    whole = len(x) // block * block
    parts = []
    if whole:
        starts = torch.arange(0, whole, block, device=x.device).unsqueeze(1)
        parts.append(top_indices(x[:whole].view(-1, block), k).add_(starts).view(-1))
    if whole < len(x):
        parts.append(top_indices(x[whole:], k).add_(whole))
    return torch.cat(parts)


def random_indices(count: int, k: int, context: CompressionContext) -> Tensor:
    """This step's chunk of a permutation that all ranks share. The last chunk of a cycle may be short."""
    cycle, chunk = divmod(context.step, -(-count // k))
    if context.cache.get("cycle") != (cycle, count):
        order = torch.randperm(count, generator=context.shared_generator(f"cycle {cycle}"), dtype=torch.int32)
        context.cache.update(cycle=(cycle, count), order=order)
    return context.cache["order"][chunk * k :][:k].to(context.device, torch.int64)


def scattered(values: Tensor, indices: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_copy_(0, indices, values)


def sum_sparse(x: Tensor, indices: Tensor, dtype: torch.dtype = torch.float32) -> Rounds[Tensor]:
    """The sum, in rank order, of each rank's x at its own indices. All ranks have equally many."""
    values, positions = yield Gather(x[indices].to(dtype)), Gather(indices.int())
    total = torch.zeros_like(x)
    for theirs, where in zip(values.float(), positions, strict=True):
        total.index_add_(0, where, theirs)
    return total
