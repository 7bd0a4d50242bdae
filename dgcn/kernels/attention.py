"""The operands and results of attention, and the masks on edges, as every back end takes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from dgcn.kernels.noise import NOISE_BITS, dropout_terms, edge_noise, vertex_words

SCORES = ("additive", "rectified", "dot")
"""In the order of their numbers in the native and Triton code."""
NO_PEAK = torch.finfo(torch.float32).min
"""The peak of a row without entries. Being finite, it can be subtracted from itself."""


@dataclass(frozen=True)
class EdgeMask:
    """Drops an entry with probability `rate`, decided by the sum of its row's and its column's word, and the head."""

    rate: float
    row_words: Tensor
    """int32, like `column_words`."""
    column_words: Tensor

    @property
    def kept(self) -> int:
        """The noise below which an entry stays."""
        return 2**NOISE_BITS - dropout_terms(self.rate)[0]

    @property
    def survivor_scale(self) -> float:
        return dropout_terms(self.rate)[1]

    def transposed(self) -> EdgeMask:
        return EdgeMask(self.rate, self.column_words, self.row_words)

    def keeps(self, rows: Tensor, columns: Tensor, heads: int) -> Tensor:
        """bool [entries, heads]."""
        words = self.row_words.index_select(0, rows) + self.column_words.index_select(0, columns)
        return edge_noise(words, heads) < self.kept


@dataclass(frozen=True)
class EdgeDropout:
    """Drops an edge with probability `rate`, decided by the key and the original ids of its two ends alone."""

    rate: float
    key: Tensor
    spares_loops: bool = False

    def mask(self, destinations: Tensor, sources: Tensor) -> EdgeMask:
        """For rows and columns with these original ids."""
        first, second = vertex_words(self.key, sources)
        # Opposite words cancel on a loop, and no noise is always kept.
        return EdgeMask(self.rate, vertex_words(self.key, destinations)[0], -first if self.spares_loops else second)


@dataclass(frozen=True)
class Score:
    """How each head scores an edge, from its destination's query q and its source's key k.

    | `kind` | Score | Width of q and k in a head |
    |---|---|---|
    | additive | leaky(q + k), as in GAT | 1 |
    | rectified | vector·leaky(q + k), as in GATv2 | The values' |
    | dot | q·k / √width, as in the Transformer | The values' |
    """

    kind: Literal["additive", "rectified", "dot"]
    heads: int
    slope: float = 0.0
    vector: Tensor | None = None
    """As wide as all heads together."""

    def of(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[edges, heads], from a query and a key for each edge."""
        if self.kind == "dot":
            return head_sums(queries * keys, self.heads) * (keys.shape[1] // self.heads) ** -0.5
        rectified = leaky_relu(queries + keys, self.slope)
        return rectified if self.vector is None else head_sums(rectified * self.vector, self.heads)


@dataclass(frozen=True)
class Attention:
    """A block's rows have the queries, and its columns the keys and values. A row's heads lie side by side."""

    score: Score
    queries: Tensor
    keys: Tensor
    values: Tensor
    dropout: EdgeMask | None = None
    """Of the weights, after the softmax. Its words are in the order of the queries and keys."""


@dataclass(frozen=True)
class Softmax:
    """Attention over the entries of one block, with what it takes to merge it with other blocks'."""

    means: Tensor
    """Σ weight·value; zeros without entries."""
    statistics: Tensor
    """[rows, 3·heads]: a peak, from the largest score up to their log-sum-exp; the total of exp(score − peak); and
    Σ weight·slope before dropout."""
    tilted: Tensor | None
    """Σ weight·slope·value, if asked for, with the rectifier's slope at each score. With the last statistic, which is
    otherwise undefined, it gives an additive score's gradient in the query without another pass over the entries."""


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(1, (heads, x.shape[1] // heads))


def head_sums(x: Tensor, heads: int) -> Tensor:
    return by_head(x, heads).sum(2)
