"""Attention, maxima and thinning in plain torch, on one span of entries at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.kernels.attention import NO_PEAK, Attention, EdgeMask, Softmax, by_head, head_sums
from dgcn.kernels.base import Block, Neighbours


@dataclass(frozen=True)
class _Span:
    """Some rows of a block, and their entries."""

    rows: Tensor
    """In the matrices, like `own` and `other`, which have the two ends of each entry."""
    own: Tensor
    other: Tensor
    places: Tensor
    """Each entry's row within the span."""
    offsets: Tensor
    counts: Tensor | float

    def reduce(self, terms: Tensor, reduction: str = "sum", initial: float = 0.0) -> Tensor:
        return torch.segment_reduce(terms, reduction, offsets=self.offsets, unsafe=True, initial=initial)

    def weigh(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The sums of the entries' rows, with a weight for each head."""
        return self.reduce((by_head(rows, weights.shape[1]) * weights[:, :, None]).flatten(1))


def _spans(neighbours: Neighbours) -> Iterator[_Span]:
    block = neighbours.block
    for span, entries in neighbours.spans:
        rows, offsets = neighbours.rows[span], block.offsets[span.start : span.stop + 1] - entries.start
        places = torch.searchsorted(
            offsets[1:], torch.arange(entries.stop - entries.start, device=rows.device), right=True
        )
        other = neighbours.columns.index_select(0, block.columns[entries])
        counts = 1.0 if block.values is None else block.values[entries, None]
        yield _Span(rows, rows.index_select(0, places), other, places, offsets, counts)


def thin(block: Block, mask: EdgeMask) -> Block:
    rows, columns = (torch.arange(size, device=block.offsets.device) for size in (block.num_rows, block.num_columns))
    kept = [mask.keeps(span.own, span.other, 1)[:, 0] for span in _spans(Neighbours(block, rows, columns))]
    entries = torch.cat([rows[:0].bool(), *kept]).nonzero().view(-1)
    values = None if block.values is None else block.values[entries]
    return Block(torch.searchsorted(entries, block.offsets), block.columns[entries], values, block.num_columns)


class TorchNeighbours:
    @torch.no_grad()
    def attend(self, neighbours: Neighbours, attention: Attention, tilted: bool) -> Softmax:
        score, height, values = attention.score, neighbours.block.num_rows, attention.values
        means, statistics = values.new_empty(height, values.shape[1]), values.new_empty(height, 3 * score.heads)
        tilted_means = torch.empty_like(means) if tilted else None
        for span in _spans(neighbours):
            queries, keys = attention.queries.index_select(0, span.own), attention.keys.index_select(0, span.other)
            scores, rows = score.of(queries, keys), values.index_select(0, span.other)
            peaks = span.reduce(scores, "max", NO_PEAK)
            powers = (scores - peaks.index_select(0, span.places)).exp_() * span.counts
            totals = tilts = span.reduce(powers)
            weights = powers / totals.index_select(0, span.places)
            kept = weights * _survival(attention, span.own, span.other)
            means.index_copy_(0, span.rows, span.weigh(kept, rows))
            if tilted_means is not None:
                slopes = _slopes(queries + keys, score.slope)
                tilted_means.index_copy_(0, span.rows, span.weigh(kept * slopes, rows))
                tilts = span.reduce(weights * slopes)
            statistics.index_copy_(0, span.rows, torch.cat([peaks, totals, tilts], 1))
        return Softmax(means, statistics, tilted_means)

    @torch.no_grad()
    def gradients(
        self, neighbours: Neighbours, attention: Attention, gradient: Tensor, statistics: Tensor, *, by_source: bool
    ) -> tuple[Tensor, Tensor]:
        score, values = attention.score, attention.values
        of_operands = values.new_empty((attention.keys if by_source else attention.queries).shape)
        of_values = values.new_empty(len(values) * by_source, values.shape[1])
        for span in _spans(neighbours):
            destinations, sources = (span.other, span.own) if by_source else (span.own, span.other)
            queries, keys = attention.queries.index_select(0, destinations), attention.keys.index_select(0, sources)
            peaks, shares, deltas = statistics.index_select(0, destinations).tensor_split(3, 1)
            weights = (score.of(queries, keys) - peaks).clamp_(max=0).exp_() * shares * span.counts
            survival, upstream = _survival(attention, destinations, sources), gradient.index_select(0, destinations)
            of_scores = weights * (
                survival * head_sums(upstream * values.index_select(0, sources), score.heads) - deltas
            )
            if score.kind == "dot":
                derivatives = (queries if by_source else keys) * (keys.shape[1] // score.heads) ** -0.5
            else:
                derivatives = _slopes(queries + keys, score.slope)
            of_operands.index_copy_(0, span.rows, span.weigh(of_scores, derivatives))
            if by_source:
                of_values.index_copy_(0, span.rows, span.weigh(weights * survival, upstream))
        return of_operands, of_values

    @torch.no_grad()
    def maximum(self, neighbours: Neighbours, x: Tensor) -> Tensor:
        out = x.new_empty(neighbours.block.num_rows, x.shape[1])
        for span in _spans(neighbours):
            out.index_copy_(0, span.rows, span.reduce(x.index_select(0, span.other), "max", -torch.inf))
        return out

    @torch.no_grad()
    def sum_ties(self, neighbours: Neighbours, own: Tensor, other: Tensor, terms: Tensor | None) -> Tensor:
        out = own.new_empty(own.shape)
        for span in _spans(neighbours):
            ties = own.index_select(0, span.own) == other.index_select(0, span.other)
            chosen = ties.float() if terms is None else terms.index_select(0, span.other).where(ties, 0)
            out.index_copy_(0, span.rows, span.reduce(chosen * span.counts))
        return out


def _survival(attention: Attention, destinations: Tensor, sources: Tensor) -> Tensor | float:
    mask = attention.dropout
    return 1.0 if mask is None else mask.keeps(destinations, sources, attention.score.heads) * mask.survivor_scale


def _slopes(x: Tensor, slope: float) -> Tensor:
    return torch.ones_like(x).where(x > 0, slope)
