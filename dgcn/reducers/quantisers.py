"""Compressors that send every element in a few bits."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from dgcn.reducers.codings import MOST_BITS, Coding, Signed, sum_levels
from dgcn.reducers.compressor import CompressionContext, Compressor, Result, Sparing, bounded, require
from dgcn.reducers.grids import Norm, Spacing, in_units_of, round_to, scale_of, top_level
from dgcn.reducers.wire import Gather, GatherUneven, Max, Min, Rounds, as_bytes, from_bytes

_SIGNED = Signed()


def _check_bits(bits: int, most: int = MOST_BITS) -> None:
    require(1 <= bits <= most, f"bits must be from 1 to {most}, not {bits}")


@dataclass
class LocalScale(Compressor):
    """Each rank has its own scale, so the payloads are gathered and decoded one by one."""

    bits: int = 8
    grid: Spacing = "uniform"
    norm: Norm = "max"
    coding: Coding = _SIGNED

    spreads_non_finite = True

    def check(self, size: int) -> None:
        _check_bits(self.bits, self.coding.most_bits)

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        x, top = x.view(-1), top_level(self.grid, self.bits)
        scale = scale_of(x, self.norm)
        levels = round_to(self.grid, in_units_of(scale, x).mul_(top), context.local_generator())
        payload = torch.cat([as_bytes(scale), self.coding.encode(levels, self.bits)])
        payloads = yield (GatherUneven if self.coding.variable else Gather)(payload)
        total = x.zero_()
        for theirs in payloads:
            unit = from_bytes(theirs[:4], torch.float32) / top
            total += self.coding.decode(theirs[4:], len(x), self.bits).mul_(unit)
        return Result(total)


@dataclass
class SharedScale(Sparing):
    """All ranks use the largest of their scales, so their levels can be summed as they are."""

    bits: int = bounded(8, least=1, most=MOST_BITS)
    grid: Spacing = "uniform"
    norm: Norm = "max"
    truncated: bool = False
    always_lanes: bool = False
    error_feedback: bool = False

    spreads_non_finite = True

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        x, top = x.view(-1), top_level(self.grid, self.bits)
        scale = yield Max(scale_of(x, self.norm), preliminary=True)
        generator = None if self.truncated else context.local_generator()
        levels = round_to(self.grid, in_units_of(scale, x).mul_(top), generator)
        total = yield from sum_levels(levels, top, context.size, self.always_lanes)
        unit = scale / top
        return Result(total.mul_(unit), x.sub_(levels.mul_(unit)) if self.error_feedback else None)


@dataclass
class MultiScale(Compressor):
    """Coordinates that are small on all ranks take a finer grid, on which their levels still fit the first."""

    bits: tuple[int, ...] = (6, 10)
    scales: int | None = None
    """How many grids there must be."""

    spreads_non_finite = True

    def check(self, size: int) -> None:
        for bits in self.bits:
            _check_bits(bits)
        listed = "/".join(map(str, self.bits))
        require(self.scales in (None, len(self.bits)), f"bits takes {self.scales} numbers, as in 6/10, not {listed}")
        require(all(coarse < fine for coarse, fine in pairwise(self.bits)), f"bits must increase, unlike {listed}")

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        first, *finer = tops = [top_level("uniform", bits) for bits in self.bits]
        scale = yield Max(scale_of(x, "max"), preliminary=True)
        values = in_units_of(scale, x.view(-1))
        proposed = torch.zeros_like(values, dtype=torch.uint8)
        for top in finer:
            proposed += values.abs().mul_(top) <= first
        chosen = values.new_tensor(tops).index_select(0, (yield Min(proposed)).int())
        levels = round_to("uniform", values.mul_(chosen), context.local_generator())
        total = yield from sum_levels(levels, first, context.size)
        return Result(total.div_(chosen).mul_(scale))
