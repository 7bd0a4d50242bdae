"""Compressors that send some coordinates only."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.reducers.compressor import CompressionContext, Compressor, Result, Sparing, bounded, require
from dgcn.reducers.quantisers import MultiScale, SharedScale
from dgcn.reducers.selection import (
    DEFAULT_RATIO,
    how_many,
    random_indices,
    scattered,
    sum_sparse,
    top_indices,
    top_indices_per_block,
)
from dgcn.reducers.wire import Rounds, as_bytes, from_bytes, pass_along


@dataclass
class TopK(Sparing):
    k: int | None = bounded(None, least=1)
    ratio: float = DEFAULT_RATIO
    flat: bool = False
    min_k: int = bounded(1, least=1)

    error_feedback = True
    spreads_non_finite = True

    def check(self, size: int) -> None:
        super().check(size)
        require(0 < self.ratio <= 1, f"ratio must be in (0, 1], not {self.ratio}")

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        x = x.view(-1)
        indices = top_indices(x, how_many(len(x), self.k, self.min_k, self.ratio))
        return Result((yield from sum_sparse(x, indices)), indices=indices)


@dataclass
class _RandomSubset(Sparing):
    """Shared random coordinates, which a quantiser then sums."""

    k: int | None = bounded(None, least=1)
    min_k: int = bounded(1, least=1)
    rescale: bool = False

    flat = True

    @abstractmethod
    def quantiser(self) -> Compressor: ...

    def check(self, size: int) -> None:
        super().check(size)
        self.quantiser().check(size)

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        k = how_many(len(x), self.k, self.min_k)
        indices = random_indices(len(x), k, context)
        values = (yield from self.quantiser().exchange(x[indices], context)).total
        return Result(scattered(values * -(-len(x) // k) if self.rescale else values, indices, len(x)))


@dataclass
class RandomSharedScale(_RandomSubset):
    bits: int = SharedScale.bits

    def quantiser(self) -> Compressor:
        return SharedScale(self.bits)


@dataclass
class RandomTwoScale(_RandomSubset):
    bits: tuple[int, ...] = MultiScale.bits

    def quantiser(self) -> Compressor:
        return MultiScale(self.bits, scales=2)


@dataclass
class SparseRing(Sparing):
    """Each segment collects the ranks' entries on one lap of the ring, and is handed round on a second."""

    k: int | None = bounded(4, least=1)
    """Of each block; None sends everything."""
    block: int = bounded(512, least=1)
    min_k: int = bounded(1, least=1)
    """Of the whole tensor."""

    error_feedback = True
    spreads_non_finite = True

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        x, rank, size = x.view(-1), context.rank, context.size
        floor = -(-self.min_k * self.block // len(x)) if self.min_k > 1 else 1  # a whole block's share of min_k
        k = min(max(self.k or self.block, floor), self.block)
        indices = top_indices_per_block(x, how_many(len(x), k), self.block)
        total = scattered(x[indices], indices, len(x))
        segments = total.tensor_split(size)
        dense = 2 * k >= self.block
        for hop in range(size - 1):
            arrived = yield from pass_along(_encode_segment(segments[(rank - hop) % size], dense))
            _add_segment(segments[(rank - hop - 1) % size], arrived)
        payload = _encode_segment(segments[(rank + 1) % size], dense)
        for hop in range(size):
            if hop:
                payload = yield from pass_along(payload)
            # Its owner decodes a segment too, so that even the signs of zeros agree.
            _add_segment(segments[(rank + 1 - hop) % size].zero_(), payload)
        return Result(total, indices=indices)


def _encode_segment(segment: Tensor, dense: bool) -> Tensor:
    """Its values, or its non-zeros and their positions if that is shorter. The length tells which."""
    if not dense:
        positions = segment.nonzero().view(-1)
        if 2 * len(positions) < len(segment):
            return torch.cat([as_bytes(positions.int()), as_bytes(segment[positions])])
    return as_bytes(segment).clone()


def _add_segment(segment: Tensor, payload: Tensor) -> None:
    if len(payload) == segment.nbytes:
        segment += from_bytes(payload, torch.float32)
    else:
        positions, values = payload.tensor_split(2)
        segment.index_add_(0, from_bytes(positions, torch.int32), from_bytes(values, torch.float32))
