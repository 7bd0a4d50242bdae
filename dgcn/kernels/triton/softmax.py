"""Attention: a softmax that follows its peak so far, and a backward pass that computes the weights again."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.attention import NO_PEAK, SCORES, Attention, Softmax
from dgcn.kernels.base import Neighbours
from dgcn.kernels.triton.elements import scramble
from dgcn.kernels.triton.launcher import Launcher
from dgcn.kernels.triton.neighbours import entries_of, launch, load_rows, packed, rows_of, store_rows

ADDITIVE, RECTIFIED, DOT = map(tl.constexpr, range(len(SCORES)))
_NO_PEAK = tl.constexpr(NO_PEAK)


class _Scoring(NamedTuple):
    """All in the block's order. "Own" is the end of an edge that is the block's row, and "other" its column."""

    KIND: tl.constexpr
    own: Tensor
    other: Tensor
    vector: Tensor | None
    factor: float
    """The rectifier's slope, or the dot product's scale."""
    own_words: Tensor | None
    other_words: Tensor | None
    kept: int
    survivor_scale: float


@triton.jit
def _operands(
    KIND: tl.constexpr, matrix: tl.tensor, index: tl.tensor, live: tl.tensor, STRIDE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    if KIND == ADDITIVE:
        return tl.load(matrix + index * tl.num_programs(1) + tl.program_id(1), live, 0.0)
    else:
        return load_rows(matrix, index, live, STRIDE, LANES)


@triton.jit
def _scores(scoring: tl.tuple, own: tl.tensor, other: tl.tensor, HEAD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[rows, entries], and their derivatives in the own operand, without a rectified score's vector."""
    if scoring.KIND == DOT:
        return tl.sum(own * other, 2) * scoring.factor, other * scoring.factor
    else:
        slopes = tl.where(own + other > 0, 1.0, scoring.factor)
        scores = (own + other) * slopes
        if scoring.KIND == ADDITIVE:
            return scores, slopes
        else:
            lanes = tl.arange(0, other.shape[2])[None, None, :]
            return tl.sum(
                scores * tl.load(scoring.vector + tl.program_id(1) * HEAD + lanes, lanes < HEAD, 0.0), 2
            ), slopes


@triton.jit
def _dropped(
    scoring: tl.tuple, weights: tl.tensor, positions: tl.tensor, live: tl.tensor, columns: tl.tensor, more: tl.tensor
) -> tl.tensor:
    if scoring.own_words is not None:
        words = tl.load(scoring.own_words + positions, live, 0)[:, None] + tl.load(
            scoring.other_words + columns, more, 0
        )
        noise = scramble(words.to(tl.uint32, bitcast=True), tl.program_id(1), 0)
        weights *= tl.where(noise < scoring.kept, scoring.survivor_scale, 0.0)
    return weights


@triton.jit(do_not_specialize=["count"])
def _attend(
    block: tl.tuple,
    count: tl.tensor,
    scoring: tl.tuple,
    values: tl.tensor,
    means: tl.tensor,
    statistics: tl.tensor,
    tilted: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    positions, live, rows, start, length = rows_of(block, count, ROWS)
    own = _operands(scoring.KIND, scoring.own, positions[:, None], live[:, None], STRIDE, LANES)
    peak, total, tilt = (
        tl.full((ROWS,), _NO_PEAK, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    sums, tilted_sums = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for first in range(0, tl.max(length), ENTRIES):
        more, columns, counts = entries_of(block, start, length, first, ENTRIES)
        other = _operands(scoring.KIND, scoring.other, columns, more, STRIDE, LANES)
        scores, slopes = _scores(scoring, own, other, HEAD)
        scores = tl.where(more, scores, _NO_PEAK)
        higher = tl.maximum(peak, tl.max(scores, 1))
        factor, powers = tl.exp(peak - higher), tl.exp(scores - higher[:, None]) * counts
        weights = _dropped(scoring, powers, positions, live, columns, more)
        terms = weights[:, :, None] * load_rows(values, columns, more, STRIDE, LANES)
        peak, total, sums = higher, total * factor + tl.sum(powers, 1), sums * factor[:, None] + tl.sum(terms, 1)
        if tilted is not None:
            tilt = tilt * factor + tl.sum(powers * slopes, 1)
            tilted_sums = tilted_sums * factor[:, None] + tl.sum(terms * slopes[:, :, None], 1)
    divisor = tl.where(total == 0, 1.0, total)
    store_rows(means, rows, live, sums / divisor[:, None], HEAD, HEADS * HEAD)
    if tilted is not None:
        store_rows(tilted, rows, live, tilted_sums / divisor[:, None], HEAD, HEADS * HEAD)
    place = statistics + rows * (3 * HEADS) + tl.program_id(1)
    tl.store(place, peak, live)
    tl.store(place + HEADS, total, live)
    tl.store(place + 2 * HEADS, tilt / divisor, live)


@triton.jit(do_not_specialize=["count"])
def _attend_backward(
    block: tl.tuple,
    count: tl.tensor,
    scoring: tl.tuple,
    own_rows: tl.tensor,
    other_rows: tl.tensor,
    statistics: tl.tensor,
    of_operands: tl.tensor,
    of_values: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A destination's row is its gradient, and a source's its values. With `of_values`, the own end is the source."""
    positions, live, rows, start, length = rows_of(block, count, ROWS)
    own = _operands(scoring.KIND, scoring.own, positions[:, None], live[:, None], STRIDE, LANES)
    own_row = load_rows(own_rows, positions[:, None], live[:, None], STRIDE, LANES)
    scalar_sums = tl.zeros((ROWS,), tl.float32)
    operand_sums, value_sums = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for first in range(0, tl.max(length), ENTRIES):
        more, columns, counts = entries_of(block, start, length, first, ENTRIES)
        other = _operands(scoring.KIND, scoring.other, columns, more, STRIDE, LANES)
        scores, derivatives = _scores(scoring, own, other, HEAD)
        destinations = tl.where(more, positions[:, None], 0) if of_values is None else columns
        place = statistics + destinations * (3 * HEADS) + tl.program_id(1)
        excess = tl.where(more, scores, 0.0) - tl.load(place, more, 0.0)
        weights = tl.exp(tl.where(excess > 0, 0.0, excess)) * tl.load(place + HEADS, more, 0.0) * counts
        kept = _dropped(scoring, weights, positions, live, columns, more)
        other_row = load_rows(other_rows, columns, more, STRIDE, LANES)
        of_scores = kept * tl.sum(own_row * other_row, 2) - weights * tl.load(place + 2 * HEADS, more, 0.0)
        if scoring.KIND == ADDITIVE:
            scalar_sums += tl.sum(of_scores * derivatives, 1)
        else:
            operand_sums += tl.sum(of_scores[:, :, None] * derivatives, 1)
        if of_values is not None:
            value_sums += tl.sum(kept[:, :, None] * other_row, 1)
    if scoring.KIND == ADDITIVE:
        tl.store(of_operands + rows * HEADS + tl.program_id(1), scalar_sums, live)
    else:
        store_rows(of_operands, rows, live, operand_sums, HEAD, HEADS * HEAD)
    if of_values is not None:
        store_rows(of_values, rows, live, value_sums, HEAD, HEADS * HEAD)


def attend(launcher: Launcher, neighbours: Neighbours, attention: Attention, tilted: bool) -> Softmax:
    heads, height, width = attention.score.heads, neighbours.block.num_rows, attention.values.shape[1]
    out = launcher.new(height, width), launcher.new(height, 3 * heads), launcher.new(height, width) if tilted else None
    values = packed(attention.values, neighbours.columns, heads, width // heads)
    scoring = _scoring(neighbours, attention, values, by_source=False)
    launch(launcher, _attend, neighbours, heads, width // heads, scoring, values, *out, HEADS=heads)
    return Softmax(*out)


def gradients(
    launcher: Launcher,
    neighbours: Neighbours,
    attention: Attention,
    gradient: Tensor,
    statistics: Tensor,
    *,
    by_source: bool,
) -> tuple[Tensor, Tensor]:
    """Of the queries, or by source of the keys and the values."""
    heads, height, width = attention.score.heads, neighbours.block.num_rows, attention.values.shape[1]
    destinations, sources = (
        (neighbours.columns, neighbours.rows) if by_source else (neighbours.rows, neighbours.columns)
    )
    gradient = packed(gradient, destinations, heads, width // heads)
    values = packed(attention.values, sources, heads, width // heads)
    of_operands, of_values = launcher.new(height, attention.keys.shape[1]), launcher.new(height * by_source, width)
    launch(
        launcher,
        _attend_backward,
        neighbours,
        heads,
        width // heads,
        _scoring(neighbours, attention, values, by_source=by_source),
        *((values, gradient) if by_source else (gradient, values)),
        statistics.index_select(0, destinations),
        of_operands,
        of_values if by_source else None,
        HEADS=heads,
    )
    return of_operands, of_values


def _scoring(neighbours: Neighbours, attention: Attention, packed_values: Tensor, *, by_source: bool) -> _Scoring:
    score, mask, head = attention.score, attention.dropout, attention.values.shape[1] // attention.score.heads

    def operands(x: Tensor, order: Tensor, are_keys: bool) -> Tensor:
        if score.kind == "additive":
            return x.detach().index_select(0, order)
        return packed_values if are_keys and x is attention.values else packed(x, order, score.heads, head)

    own, other = (attention.keys, attention.queries) if by_source else (attention.queries, attention.keys)
    mask = mask.transposed() if mask and by_source else mask
    return _Scoring(
        tl.constexpr(SCORES.index(score.kind)),
        operands(own, neighbours.rows, by_source),
        operands(other, neighbours.columns, not by_source),
        None if score.vector is None else score.vector.detach().contiguous(),
        head**-0.5 if score.kind == "dot" else float(score.slope),
        None if mask is None else mask.row_words.index_select(0, neighbours.rows),
        None if mask is None else mask.column_words.index_select(0, neighbours.columns),
        0 if mask is None else mask.kept,
        1.0 if mask is None else mask.survivor_scale,
    )
