"""Training on links from a rank's own rows: the edges, their negatives, and the losses."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from dgcn._util.choices import LINK_LOSSES
from dgcn.comm import gather_json
from dgcn.errors import DataError, UsageError
from dgcn.graph import LocalGraph
from dgcn.kernels.blocks import one_in_each_row
from dgcn.kernels.noise import uniform_below
from dgcn.summa import Decoder, PairGrid, PlacedPairs, top_k


class SliceLinks:
    """Each rank names its own pairs, as `[2, pairs]` original ids, and z has a row for each vertex of its slice.

    Building one and every call are collective. In a bipartite graph, the first `num_sources` vertices are the sources.
    """

    def __init__(
        self, graph: LocalGraph, loss: str = "bce", negatives: int = 1, num_sources: int | None = None
    ) -> None:
        self.graph, self.world, self._loss, self._count = graph, graph.grid.world, loss, negatives
        self.num_sources = graph.facts.num_sources if num_sources is None else num_sources
        size = graph.facts.num_vertices
        if loss not in LINK_LOSSES or negatives < 1:
            choices = ", ".join(LINK_LOSSES)
            raise UsageError(f"links need a loss among {choices} and at least 1 negative, not {loss!r} and {negatives}")
        if not 0 <= self.num_sources < size:
            raise UsageError(f"num_sources is {self.num_sources:,}, but the graph has {size:,} vertices in all")
        self.is_undirected = graph.facts.symmetric and not self.num_sources
        with torch.inference_mode(False):
            self.grid = PairGrid(graph.adj_t.flow.adjacency)

    @cached_property
    def edges(self) -> Tensor:
        """This rank's share of the edges that train. Loops never do."""
        edges = self.grid.edges()
        return torch.cat([part[:, self._trains(*part)] for part in edges.split(_draws_at_once(edges), 1)], 1)

    def _trains(self, sources: Tensor, targets: Tensor) -> Tensor | slice:
        if self.num_sources:
            return (sources < self.num_sources) & (targets >= self.num_sources)
        if self.is_undirected and self._loss == "bce":
            # Both directions have one score. The parity chooses between them, which keeps the blocks even.
            return (sources < targets) ^ ((sources ^ targets) & 1).bool()
        return slice(None)

    @cached_property
    def num_edges(self) -> int:
        """Of all ranks."""
        count = sum(gather_json(self.world, self.edges.shape[1]))
        if not count:
            raise DataError("the graph has no edges between different vertices to train on")
        return count

    def batches(self, count: int) -> list[Tensor]:
        """`edges` dealt anew, each by its ends' ids alone, so batches are only nearly equal in size."""
        key, parts = self.graph.dropout_keys.draw(), self.edges.split(_draws_at_once(self.edges), 1)
        numbers = torch.cat([uniform_below(key, _pair_ids(part), count, 1)[0].int() for part in parts])
        dealt = self.grid.kernel.transpose(one_in_each_row(numbers, count))
        return [self.edges.index_select(1, batch) for batch in dealt.columns.split(dealt.offsets.diff().tolist())]

    def negatives(self, edges: Tensor) -> Tensor:
        """int32 [2, edges, negatives]: a function of the next key and of each edge's ends.

        For binary cross-entropy both ends are drawn. The other losses rank targets, so they keep the edge's source.
        """
        key, size, first = self.graph.dropout_keys.draw(), self.graph.facts.num_vertices, self.num_sources
        drawn = edges.new_empty(2, edges.shape[1], self._count, dtype=torch.int32)
        numbers = torch.arange(self._count, device=edges.device)
        step = max(1, _draws_at_once(edges) // self._count)
        with self.grid.timer.phase("drawing negatives"):
            for out, part in zip(drawn.split(step, 1), edges.split(step, 1), strict=True):
                counters = _pair_ids(part)[:, None] * (self._count | 1) + numbers
                sources, targets = uniform_below(key, counters, first or size, size - (first or 1))
                out[0] = sources if self._loss == "bce" else part[0, :, None]
                out[1] = targets.add_(first if first else targets >= out[0])  # never the source itself
        return drawn

    def loss_share(
        self, z: Tensor, decoder: Decoder, edges: Tensor | None = None, negatives: Tensor | None = None
    ) -> Tensor:
        """This rank's part of the loss. Parts add up, as do their gradients. A negative that is an edge is left out."""
        positives = self._placed_edges if edges is None else self.grid.place(edges)
        negatives = self.negatives(self.edges if edges is None else edges) if negatives is None else negatives
        others, ends = self.grid.place(negatives.flatten(1)), self.grid.ends(z, training=True)
        good, bad = (decoder.of_entries(self.grid, placed.block, *ends) for placed in (positives, others))
        are_edges = self.grid.are_edges(others)
        with self.grid.timer.phase("loss"):
            counts = torch.stack([positives.block.offsets[-1], len(bad) - are_edges.count_nonzero()])
            self.world.all_reduce(counts, kind="control").wait()
            num_good, num_bad = counts.clamp(min=1)
            bad = bad.masked_fill(are_edges, -torch.inf)  # which gives no term, and no gradient, in each loss
            if self._loss == "bce":  # Its terms stay where they are computed.
                return functional.softplus(-good).sum() / num_good + functional.softplus(bad).sum() / num_bad
            good, bad = positives.returned(good)[:, None], others.returned(bad).view(negatives.shape[1:])
            if self._loss == "bpr":
                return functional.softplus(bad - good).sum() / num_bad
            return -torch.cat([good, bad], 1).log_softmax(1)[:, 0].sum() / num_good

    def score(self, ends: tuple[Tensor, Tensor], decoder: Decoder, pairs: Tensor) -> Tensor:
        """A logit for each of this rank's pairs. `ends` is `grid.ends(z)`, which several calls can share."""
        placed = self.grid.place(pairs)
        return placed.returned(decoder.of_entries(self.grid, placed.block, *ends))

    def top_k(self, z: Tensor, decoder: Decoder, k: int, wanted: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """As `dgcn.summa.top_k`, for the vertices of the slice that are `wanted`. None is its own target."""
        origins = self.graph.origins
        excluded = torch.cat([self.from_sources(known).int(), origins[wanted].int().expand(2, -1)], 1)
        return top_k(self.grid, decoder, z, k, wanted, origins >= self.num_sources, excluded)

    def from_sources(self, edges: Tensor) -> Tensor:
        """The edges as each of their sources sees them: in an undirected graph, both ends are one."""
        if self.num_sources:
            return edges.sort(0).values
        return torch.cat([edges, edges.flip(0)], 1) if self.is_undirected else edges

    @property
    def sources(self) -> Tensor:
        """The mask of the slice's vertices that can have suggestions."""
        return self.graph.origins < (self.num_sources or self.graph.facts.num_vertices)

    @cached_property
    def _placed_edges(self) -> PlacedPairs:
        _ = self.num_edges  # which refuses a graph without any
        return self.grid.place(self.edges)


def _draws_at_once(edges: Tensor) -> int:
    """On a CPU, the generator's many passes then stay in the cache."""
    return 1 << 16 if edges.is_cpu else 1 << 24


def _pair_ids(pairs: Tensor) -> Tensor:
    return pairs[0].long() << 32 | pairs[1]
