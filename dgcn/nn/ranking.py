"""Exact metrics of a ranking, over scores that are spread across ranks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dgcn.comm import Communicator, exchange, gather_json
from dgcn.comm.local import LocalCommunicator

_SAMPLES = 64
"""Of each rank's scores, from which the ranges are cut."""


@dataclass(frozen=True)
class Standings:
    """Where this rank's share of the positives stands among all ranks' scores. Each metric is a share that adds up."""

    scores: Tensor
    """The distinct ones of positives."""
    repeats: Tensor
    """float64, for each: the positives that have it."""
    above: Tensor
    """The negatives with a higher score."""
    tied: Tensor
    ahead: Tensor
    """The positives with at least this score."""
    positives: int
    negatives: int

    @classmethod
    def of(cls, positives: Tensor, negatives: Tensor, world: Communicator) -> Standings:
        """Collective. Each rank takes a range of the scores, so none sorts them all, and equal ones meet.

        They travel as one score and a count, or a model that gives all vertices one score would flood a rank.
        """
        tallies = [
            scores.float().sort().values.unique_consecutive(return_counts=True) for scores in (positives, negatives)
        ]
        if world.size > 1:
            own = torch.cat([scores for scores, _ in tallies]).sort().values
            sample = exchange(world, [own[:: len(own) // _SAMPLES + 1]] * world.size, kind="control")[0].sort().values
            cuts = torch.cat([sample, sample.new_zeros(1)])[torch.arange(1, world.size) * len(sample) // world.size]
            tallies = [_own_range(scores, repeats, cuts, world) for scores, repeats in tallies]
        (scores, repeats), (rivals, rival_repeats) = tallies
        counts = torch.tensor(gather_json(world, [int(repeats.sum()), int(rival_repeats.sum())]))
        positives_from_here, negatives_from_here = counts[world.rank :].sum(0).tolist()
        before, rivals_before = (functional.pad(each.cumsum(0), (1, 0)).double() for each in (repeats, rival_repeats))
        below, not_above = (rivals_before[torch.searchsorted(rivals, scores, right=right)] for right in (False, True))
        ahead = positives_from_here - before[torch.searchsorted(scores, scores)]
        above, tied = negatives_from_here - not_above, not_above - below
        return cls(scores, repeats.double(), above, tied, ahead, *counts.sum(0).tolist())

    def roc_auc(self) -> Tensor:
        return self._mean(1 - (self.above + self.tied / 2) / self.negatives)

    def average_precision(self) -> Tensor:
        return self._mean(self.ahead / (self.ahead + self.above + self.tied))

    def hits(self, k: int) -> Tensor:
        """As OGB counts them: positives that beat the k-th best negative."""
        return self._mean((self.above + self.tied < k).double())

    def reciprocal_rank(self) -> Tensor:
        """As in OGB, a positive stands in the middle of the negatives that it ties with."""
        return self._mean(1 / (1 + self.above + self.tied / 2))

    def _mean(self, terms: Tensor) -> Tensor:
        return terms @ self.repeats / self.positives


def best_threshold(positives: Tensor, negatives: Tensor, world: Communicator) -> float | None:
    """The probability from which to predict the positive class, for the best F1; None without both classes. Collective.

    It lies half way between two scores, so that the rounding of another grid moves no vertex across it.
    """
    own = Standings.of(positives, negatives, world)
    if not (own.positives and own.negatives):
        return None
    f1 = 2 * own.ahead / (own.ahead + own.above + own.tied + own.positives)
    at = len(f1) - 1 - int(f1.flip(0).argmax()) if len(f1) else None  # In a tie, the highest score.
    _, lowest = max(gather_json(world, [0, 0] if at is None else [f1[at].item(), own.scores[at].item()]))
    others = torch.cat([positives, negatives, positives.new_zeros(1)])
    return (lowest + max(gather_json(world, others.masked_fill(others >= lowest, 0).max().item()))) / 2


def _own_range(scores: Tensor, repeats: Tensor, cuts: Tensor, world: Communicator) -> tuple[Tensor, Tensor]:
    """Of all ranks' ascending scores and their counts, those between this rank's two `cuts`, ascending."""
    places = torch.searchsorted(scores, cuts).tolist()
    scores, repeats = (exchange(world, each.tensor_split(places), kind="control")[0] for each in (scores, repeats))
    scores, order = scores.sort()
    return scores, repeats[order]


def ranking_tallies(scores: Tensor, targets: Tensor, world: Communicator) -> Tensor:
    """This rank's share of [Σ ROC AUC, Σ average precision, columns]. Collective.

    `targets` holds 1, 0 or NaN. A column with only one class has neither score, and is not counted.
    """
    table, tallies = torch.stack([scores.float(), targets], 2), scores.new_zeros(3, dtype=torch.float64)
    # Columns are shared out whole if every rank gets some, since it takes one exchange for all.
    if scores.shape[1] >= world.size:
        table, world = _own_columns(table, world), LocalCommunicator()
    for column, labels in table.permute(1, 2, 0):
        column = column.nan_to_num(0, torch.inf, -torch.inf)
        standings = Standings.of(column[labels == 1], column[labels == 0], world)
        if standings.positives and standings.negatives:
            count = tallies.new_tensor(world.rank == 0)
            tallies += torch.stack([standings.roc_auc(), standings.average_precision(), count])
    return tallies.masked_fill(scores.isnan().any(), torch.nan)


def _own_columns(table: Tensor, world: Communicator) -> Tensor:
    """Of all ranks' rows of a table [rows, columns, 2], this rank's share of the columns."""
    parts = table.tensor_split(world.size, dim=1)
    incoming, _ = exchange(world, [part.reshape(-1, 2) for part in parts], kind="control")
    width = parts[world.rank].shape[1]
    return incoming.view(len(incoming) // max(1, width), width, 2)
