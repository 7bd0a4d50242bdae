"""Attention on the grid, in autograd. No value for an edge is kept or sent.

A vertex's edges lie on all ranks of its grid row. Each takes a softmax over its own, and the owner merges them.
Backward computes the weights again, from the peak and the total of the merged softmax.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Attention, EdgeDropout, Score, Softmax, row_major
from dgcn.kernels.attention import by_head, head_sums
from dgcn.kernels.base import first_order
from dgcn.kernels.torch_epilogue import row_chunks
from dgcn.summa.entries import BlockEntries
from dgcn.summa.exchanges import Exchanges
from dgcn.summa.flow import MessageFlow
from dgcn.summa.neighbourhoods import Neighbourhoods
from dgcn.summa.routes import Route

_SCORED_ELEMENTS = 1 << 22


def attend(
    flow: MessageFlow,
    score: Score,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dropout: EdgeDropout | None,
    *,
    new_loops: bool,
    training: bool,
) -> Tensor:
    """For each output and head, the mean of its sources' values under the softmax of their scores; 0 without any.

    The queries are over the flow's outputs. The keys may be the values themselves, which then travel once. Additive
    scores' queries and keys are float32, and are never quantised. Backward needs the result: do not change it.
    """
    flow.check_rows(queries, of_outputs=True)
    flow.check_rows(values)
    bits, is_additive = flow.adjacency.wire.bits(training), score.kind == "additive"
    tilted = is_additive and queries.requires_grad and torch.is_grad_enabled()
    job = _Job(flow.neighbourhoods(new_loops=new_loops), score, dropout, bits, None if is_additive else bits, tilted)
    return _Attend.apply(job, queries, None if keys is values else keys, values, score.vector).to(values.dtype)


def attention_weights(
    entries: BlockEntries, score: Score, queries: Tensor, keys: Tensor, dropout: EdgeDropout | None
) -> Tensor:
    """float32 [entries, heads]: the softmax itself, for one repeat of each edge. Collective, and differentiable."""
    sources, destinations = entries.sources, entries.destinations
    assert sources.index is not None and destinations.index is not None
    queries, keys = replace(destinations, index=None).gather(queries), replace(sources, index=None).gather(keys)
    step = max(1, _SCORED_ELEMENTS // keys.shape[1])
    pieces = zip(destinations.index.split(step), sources.index.split(step), strict=True)
    scores = torch.cat([score.of(queries[rows].float(), keys[columns].float()) for rows, columns in pieces])
    powers = (scores - destinations.gather(destinations.reduce(scores.detach(), "max"))).exp()
    weights = powers / destinations.gather(destinations.reduce(powers, "sum", entries.multiplicities))
    if dropout is None:
        return weights
    mask, each = dropout.mask(entries.origins[1], entries.origins[0]), torch.arange(len(weights), device=weights.device)
    return weights * mask.keeps(each, each, score.heads) * mask.survivor_scale


@dataclass(frozen=True)
class _Job:
    neighbourhoods: Neighbourhoods
    score: Score
    dropout: EdgeDropout | None
    bits: int
    score_bits: int | None
    """For the queries and keys, and their gradients."""
    tilted: bool


class _Attend(torch.autograd.Function):
    """Keeps the rows that it has gathered. Sending them again would cost bytes, and quantise them differently."""

    @staticmethod
    def forward(
        ctx: Any, job: _Job, queries: Tensor, keys: Tensor | None, values: Tensor, vector: Tensor | None
    ) -> Tensor:
        moves, kernel = job.neighbourhoods.exchanges, job.neighbourhoods.kernel
        ctx.job, ctx.dtype = job, values.dtype
        queries = moves.gather(moves.destinations, row_major(queries), job.score_bits)
        keys = None if keys is None else moves.gather(moves.sources, row_major(keys), job.score_bits)
        values = moves.gather(moves.sources, row_major(values), job.bits)
        attention, neighbours = _attention(job, queries, keys, values), job.neighbourhoods.by_destination()
        with job.neighbourhoods.timer.phase("attention"):
            part = kernel.on_neighbours.attend(neighbours, attention, job.tilted)
        out, peaks, totals = _merge(moves, part, job, ctx.dtype)
        ctx.save_for_backward(queries, keys, values, vector, out, peaks, totals, part.statistics, part.tilted)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        job, (queries, keys, values, vector, out, peaks, totals, own_statistics, tilted) = ctx.job, ctx.saved_tensors
        neighbourhoods, heads, gradient = job.neighbourhoods, job.score.heads, row_major(gradient)
        moves, kernel, timer = neighbourhoods.exchanges, neighbourhoods.kernel, neighbourhoods.timer
        shares = totals.reciprocal().masked_fill_(totals == 0, 0)
        statistics = torch.cat([peaks, shares, _head_dots(gradient, out, heads)], 1)
        statistics = moves.gather(moves.destinations, statistics)
        gradient = moves.gather(moves.destinations, gradient.to(ctx.dtype), job.bits).float()
        attention, by_source = _attention(job, queries, keys, values), neighbourhoods.by_source()

        operands, of_queries, of_vector = (attention, gradient, statistics), None, None
        with timer.phase("attention"):
            of_keys, of_values = kernel.on_neighbours.gradients(by_source, *operands, by_source=True)
        del by_source
        if tilted is not None:
            own_peaks, own_totals, tilts = own_statistics.tensor_split(3, 1)
            peaks, shares, deltas = statistics.tensor_split(3, 1)
            block_shares = own_totals * (own_peaks - peaks).exp() * shares
            of_queries = block_shares * (_head_dots(gradient, tilted, heads) - deltas * tilts)
        elif job.score.kind != "additive":
            by_destination = neighbourhoods.by_destination()
            with timer.phase("attention"):
                of_queries = kernel.on_neighbours.gradients(by_destination, *operands, by_source=False)[0]
        if vector is not None and of_queries is not None:
            # leaky(z) is z times its own derivative, which these two gradients have summed.
            of_vector = _column_dots(attention.queries, of_queries) + _column_dots(attention.keys, of_keys)
            of_queries, of_keys = of_queries.mul_(vector), of_keys.mul_(vector)

        def returned(route: Route, rows: Tensor, like: Tensor, bits: int | None) -> Tensor:
            return moves.reduce(route, rows.to(like.dtype), bits)

        return (
            None,
            None if of_queries is None else returned(moves.destinations, of_queries, queries, job.score_bits),
            None if keys is None else returned(moves.sources, of_keys, keys, job.score_bits),
            returned(moves.sources, of_values.add_(of_keys) if keys is None else of_values, values, job.bits),
            of_vector,
        )


def _attention(job: _Job, queries: Tensor, keys: Tensor | None, values: Tensor) -> Attention:
    values, mask = values.float(), job.neighbourhoods.mask(job.dropout)
    return Attention(job.score, queries.float(), values if keys is None else keys.float(), values, mask)


def _merge(moves: Exchanges, part: Softmax, job: _Job, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The means, peaks and totals over all blocks, which join in a fixed order. Only the means are ever quantised."""
    heads, height = job.score.heads, moves.destinations.height
    statistics = part.statistics[:, : 2 * heads]
    arrivals = list(zip(moves.collect(statistics), moves.collect(part.means.to(dtype), job.bits), strict=True))
    out, statistics = part.means, statistics[:height].clone()
    if arrivals:
        out = job.neighbourhoods.kernel.take_rows(out[:height], None, None)
    for (rows, theirs), (_, means) in arrivals:
        (our_peaks, our_totals), (their_peaks, their_totals) = statistics[rows].chunk(2, 1), theirs.chunk(2, 1)
        peaks = torch.maximum(our_peaks, their_peaks)
        our_totals, their_totals = our_totals * (our_peaks - peaks).exp(), their_totals * (their_peaks - peaks).exp()
        totals = our_totals + their_totals
        # A total is 0 without entries, and otherwise about 1 or more.
        ours, others = ((each / totals.clamp(min=0.5))[:, :, None] for each in (our_totals, their_totals))
        merged = by_head(out.index_select(0, rows), heads).mul_(ours).addcmul_(by_head(means, heads), others)
        out.index_copy_(0, rows, merged.flatten(1))
        statistics.index_copy_(0, rows, torch.cat([peaks, totals], 1))
    return out, statistics[:, :heads], statistics[:, heads:]


def _head_dots(a: Tensor, b: Tensor, heads: int) -> Tensor:
    dots = a.new_empty(len(a), heads)
    for rows in row_chunks(a):
        dots[rows] = head_sums(a[rows] * b[rows], heads)
    return dots


def _column_dots(a: Tensor, b: Tensor) -> Tensor:
    return sum(((a[rows] * b[rows]).sum(0) for rows in row_chunks(a)), a.new_zeros(a.shape[1]))
