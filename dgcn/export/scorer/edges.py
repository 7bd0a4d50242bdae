"""From edges as they are listed to those that the model was trained on: their direction and their repeats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_REDUCTIONS = {"sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "merge": "amax"}


def settled(edges: Tensor, weights: Tensor | None, size: int, rules: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    """`rules` has `reverse`, `directed` and `duplicates`, as dgcn's flags do."""
    if edges.dim() != 2 or len(edges) != 2 or (edges.numel() and not 0 <= edges.min() <= edges.max() < size):
        raise ValueError(f"edge_index must be [2, edges], of vertices from 0 to {size - 1}")
    if weights is not None and not (weights.shape == edges.shape[1:] and (weights.isfinite() & (weights >= 0)).all()):
        raise ValueError("there must be one weight for each edge, finite and not negative")
    edges = (edges.flip(0) if rules["reverse"] else edges).long()
    if not rules["directed"] and not _is_listed_both_ways(edges, weights, size):
        between = edges[0] != edges[1]
        weights = None if weights is None else torch.cat([weights, weights[between]])
        edges = torch.cat([edges, edges[:, between].flip(0)], 1)
    rule = rules["duplicates"]
    if weights is None and rule == "sum":
        return edges, None  # PyG counts each repeat.
    keys, places = (edges[0] * size + edges[1]).unique(return_inverse=True)
    edges = torch.stack([keys // size, keys % size])
    if weights is None:
        return edges, None
    merged = weights.new_zeros(len(keys), dtype=torch.float64)
    merged.scatter_reduce_(0, places, weights.double(), _REDUCTIONS[rule], include_self=False)
    if rule == "merge" and (merged[places] != weights).any():
        raise ValueError("an edge is listed with different weights, and the run had no --duplicates rule for that")
    return edges, merged.float()


def _is_listed_both_ways(edges: Tensor, weights: Tensor | None, size: int) -> bool:
    weights = edges.new_ones(edges.shape[1]) if weights is None else weights
    weights, by_weight = weights.sort()
    sources, targets = edges[:, by_weight]
    forth, back = (keys.sort(stable=True) for keys in (sources * size + targets, targets * size + sources))
    return forth.values.equal(back.values) and weights[forth.indices].equal(weights[back.indices])
