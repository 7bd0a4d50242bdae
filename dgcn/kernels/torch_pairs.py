"""Work on pairs of vertices in plain torch, and the keys by which every back end ranks them."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.kernels.base import Block

NO_CANDIDATE = -0x7F800001 << 32
"""A ranking key below all others: a score of −∞, and no id."""

_LOW_WORD = 0xFFFFFFFF


def ranking_keys(scores: Tensor, ids: Tensor) -> Tensor:
    """int64 that order by score, and among equal scores put the lower id first, so that no grid changes a ranking."""
    return _comparable((scores + 0.0).view(torch.int32)).long() * 2**32 + (_LOW_WORD - ids)


def scores_and_ids(keys: Tensor) -> tuple[Tensor, Tensor]:
    """From ranking keys. `NO_CANDIDATE` gives −∞ and −1."""
    scores = _comparable((keys >> 32).int()).view(torch.float32)
    return scores, (_LOW_WORD - (keys & _LOW_WORD)).masked_fill_(keys == NO_CANDIDATE, -1)


def sample(block: Block, left: Tensor, right: Tensor) -> Tensor:
    step = max(1, (1 << 19 if left.is_cpu else 1 << 26) // max(1, left.shape[1]))
    products = left.new_empty(block.num_entries)
    for out, rows, columns in zip(*(x.split(step) for x in (products, block.entry_rows(), block.columns)), strict=True):
        torch.sum(left.index_select(0, rows).mul_(right.index_select(0, columns)), 1, out=out)
    return products


def contains(block: Block, sought: Block) -> Tensor:
    if not block.num_entries:
        return torch.zeros_like(sought.columns, dtype=torch.bool)
    known, wanted = (each.entry_rows() * block.num_columns + each.columns for each in (block, sought))
    return known[torch.searchsorted(known, wanted).clamp_(max=len(known) - 1)] == wanted


def keep_best(best: Tensor, scores: Tensor, ids: Tensor, known: Block, first_column: int) -> None:
    keys, columns = ranking_keys(scores, ids), known.columns - first_column
    inside = (columns >= 0) & (columns < len(ids))
    keys[known.entry_rows()[inside], columns[inside]] = NO_CANDIDATE
    best.copy_(torch.cat([best, keys], 1).topk(best.shape[1]).values)


def _comparable(bits: Tensor) -> Tensor:
    """Flips the bits of negative floats, so that integers compare as the floats do. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
