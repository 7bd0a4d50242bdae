"""Every element, in full or half precision."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.reducers.compressor import CompressionContext, Compressor, Result
from dgcn.reducers.wire import Gather, Rounds, Sum


def sum_in(dtype: torch.dtype, values: Tensor, size: int) -> Rounds[Tensor]:
    """All-reduce float32 values as `dtype`."""
    if dtype != torch.float16:
        return (yield Sum(values.to(dtype))).float()
    # Dividing by a power of two costs no precision, and a sum of values in range then stays in range.
    headroom = 1 << (size - 1).bit_length()
    total = yield Sum((values / headroom).half())
    return total.float().mul_(headroom)


@dataclass
class AllGather(Compressor):
    exact = True

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        total, *others = yield Gather(x)
        return Result(sum(others, total))


@dataclass
class HalfPrecision(Compressor):
    dtype: torch.dtype = torch.float16

    spreads_non_finite = True

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        return Result((yield from sum_in(self.dtype, x, context.size)))
