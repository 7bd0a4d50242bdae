"""The Sketched-SGD family. Each compresses v, which `CorrectedMomentum` keeps."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn._util.bits import pack_fields
from dgcn.reducers.codings import unpack_signs
from dgcn.reducers.compressor import CompressionContext, Result, bounded, require
from dgcn.reducers.count_sketch import PRIME, CountSketch
from dgcn.reducers.dense import sum_in
from dgcn.reducers.memory import MomentumCorrected
from dgcn.reducers.selection import how_many, random_indices, scattered, sum_sparse, top_indices
from dgcn.reducers.wire import Gather, Rounds

_COLUMNS_PER_K = 4


@dataclass
class _Sparse(MomentumCorrected):
    k: int | None = bounded(None, least=1)
    min_k: int = bounded(1, least=1)
    half: bool = False

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float16 if self.half else torch.float32

    def _count(self, v: Tensor) -> int:
        return how_many(len(v), self.k, self.min_k)

    def _fetch(
        self, v: Tensor, indices: Tensor, context: CompressionContext, keep: int | None = None
    ) -> Rounds[Result]:
        """The exact sum at indices that all ranks agree on, or the `keep` largest of it."""
        values = yield from sum_in(self._dtype, v[indices], context.size)
        if keep is not None:
            best = top_indices(values, keep)
            values, indices = values[best], indices[best]
        return Result(scattered(values, indices, len(v)), indices=indices)


def _largest(values: Tensor, k: int) -> Result:
    indices = top_indices(values, k)
    return Result(scattered(values[indices], indices, len(values)), indices=indices)


@dataclass
class Sketched(_Sparse):
    rows: int = bounded(5, least=1, most=PRIME - 1)
    columns: int | None = bounded(None, least=1, most=PRIME - 1)
    p1: int = bounded(0, least=0, most=PRIME - 1)
    p2: int = bounded(4, least=0, most=PRIME - 1)
    blocks: int = bounded(1, least=1, most=PRIME - 1)

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        k = self._count(x)
        columns, floored = self.columns or _COLUMNS_PER_K * k, k > how_many(len(x), self.k)
        if floored and not self.columns and self.rows * columns + self.p2 * k >= len(x):
            # The floor on k has made the sketch of a small model dearer than its exact sum.
            return _largest((yield from sum_in(self._dtype, x, context.size)), k)
        if context.cache.get("count") != len(x):
            shape = (len(x), self.rows, columns, self.blocks)
            context.cache.update(count=len(x), sketch=CountSketch(*shape, context.shared_generator("hashes"), x.device))
        sketch: CountSketch = context.cache["sketch"]
        # A new rotation in every step. Without it, the same collisions would mislead the same coordinates for ever.
        turn = int(torch.randint(len(x), (), generator=context.shared_generator()))
        table = sketch.table((_largest(x, self.p1 * k).total if self.p1 else x).roll(turn))
        estimates = sketch.estimates((yield from sum_in(self._dtype, table, context.size))).roll(-turn)
        if not self.p2:
            return _largest(estimates, k)
        return (yield from self._fetch(x, top_indices(estimates, self.p2 * k), context, keep=k))


@dataclass
class TrueTopK(_Sparse):
    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        return _largest((yield from sum_in(self._dtype, x, context.size)), self._count(x))


@dataclass
class LocalTopK(_Sparse):
    p2: int = 0

    def check(self, size: int) -> None:
        super().check(size)
        require(0 <= self.p2 <= size, f"p2 must be from 0 to the number of ranks, {size}, not {self.p2}")

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        k = self._count(x)
        own = top_indices(x, k)
        total = yield from sum_sparse(x, own, self._dtype)
        if not self.p2:
            return Result(total, indices=own)
        return (yield from self._fetch(x, top_indices(total, self.p2 * k), context))


@dataclass
class CandidateTopK(_Sparse):
    p2: int = bounded(2, least=1)

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        k = self._count(x)
        candidates = yield from sum_sparse(x, top_indices(x, self.p2 * k), self._dtype)
        return (yield from self._fetch(x, top_indices(candidates, k), context))


@dataclass
class RandomK(_Sparse):
    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        return (yield from self._fetch(x, random_indices(len(x), self._count(x), context), context))


@dataclass
class Signum(MomentumCorrected):
    accumulate_error: bool = False

    averages = False
    needs_whole_gradients = True  # the ranks that hold zeros would outvote the one that knows

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        octets = (-(-len(x) // 8),)
        coins = torch.randint(256, octets, generator=context.local_generator(), dtype=torch.uint8, device=x.device)
        own = pack_fields(x < 0, 1) | (pack_fields(x == 0, 1) & coins)
        # A sign cannot be NaN, so one more byte says whether x is; it is then NaN throughout.
        ballots, spoilt = yield Gather(own), Gather(x[0].isnan().to(torch.uint8))
        coins = torch.randint(256, octets, generator=context.shared_generator(), dtype=torch.uint8).to(x.device)
        votes = unpack_signs(coins, len(x)).mul_(0.5)  # half a vote decides ties and nothing else
        for ballot in ballots:
            votes += unpack_signs(ballot, len(x))
        return Result(votes.sign_().add_(torch.where(spoilt.sum() > 0, torch.nan, 0.0)))
