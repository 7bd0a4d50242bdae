"""Exact ROC AUC and average precision over scores that are spread across ranks."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange


def ranking_tallies(scores: Tensor, targets: Tensor, world: Communicator) -> Tensor:
    """[Σ ROC AUC, Σ average precision, columns] over this rank's share of the columns. Collective.

    `targets` holds 1, 0 or NaN. A column with only one class has neither score, and is not counted.
    """
    tallies = scores.new_zeros(3, dtype=torch.float64)
    for column, labels in _own_columns(torch.stack([scores.float(), targets], 2), world).permute(1, 2, 0):
        known = ~labels.isnan()
        ordered, order = column[known].sort(descending=True)
        ties = ordered.unique_consecutive(return_counts=True)[1]
        seen = ties.cumsum(0)
        hits = labels[known][order].double().cumsum(0)[seen - 1]
        misses = seen - hits
        if len(seen) and hits[-1] > 0 and misses[-1] > 0:
            new_hits, new_misses = (counts.diff(prepend=counts.new_zeros(1)) for counts in (hits, misses))
            area = (new_misses * (hits - new_hits / 2)).sum() / (hits[-1] * misses[-1])
            precision = (new_hits * hits / seen).sum() / hits[-1]
            tallies += torch.stack([area, precision, torch.ones_like(area)])
    return tallies.masked_fill(scores.isnan().any(), torch.nan)


def _own_columns(table: Tensor, world: Communicator) -> Tensor:
    """Of all ranks' rows of a table [rows, columns, 2], this rank's share of the columns."""
    parts = table.tensor_split(world.size, dim=1)
    incoming, _ = exchange(world, [part.reshape(-1, 2) for part in parts], kind="control")
    width = parts[world.rank].shape[1]
    return incoming.view(len(incoming) // max(1, width), width, 2)
