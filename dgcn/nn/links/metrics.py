"""How well held-out edges are told from negatives, and how high they rank among all candidates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dgcn._util.metric_names import BY_SOURCE, chosen_metric, cutoff_of
from dgcn.comm import gather_json
from dgcn.nn.links.objective import SliceLinks
from dgcn.nn.ranking import Standings
from dgcn.summa import Decoder


@torch.no_grad()
def link_metrics(
    links: SliceLinks,
    z: Tensor,
    decoder: Decoder,
    names: Sequence[str],
    edges: Tensor,
    negatives: Tensor,
    known: Tensor,
) -> dict[str, float]:
    """The same on all ranks, and NaN where undefined. Collective.

    Each rank gives its share of the held-out `edges`, of their `negatives`, and of the edges that are `known` beside
    the graph's own, which are then no candidates.
    """
    metrics = {name: cutoff_of(name) for name in (chosen_metric(name, "link", 0) for name in names)}
    shares = _by_source(links, z, decoder, {n: m for n, m in metrics.items() if m[0] in BY_SOURCE}, edges, known)
    is_finite = bool(z.isfinite().all())
    if pooled := {name: metric for name, metric in metrics.items() if name not in shares}:
        grid, ends = links.grid, links.grid.ends(z)
        good, bad = (decoder.of_entries(grid, grid.place(pairs).block, *ends) for pairs in (edges, negatives))
        is_finite = is_finite and not (good.isnan().any() or bad.isnan().any())
        shares |= _pooled(pooled, good.nan_to_num(), bad.nan_to_num(), links)
    by_rank = gather_json(links.world, [float(shares[name]) if is_finite else math.nan for name in metrics])
    return dict(zip(metrics, map(math.fsum, zip(*by_rank, strict=True)), strict=True))


def _pooled(metrics: dict[str, tuple[str, int]], good: Tensor, bad: Tensor, links: SliceLinks) -> dict[str, Tensor]:
    """Every edge is held against all the negatives."""
    standings = Standings.of(good, bad, links.world)
    if not (standings.positives and standings.negatives):
        return dict.fromkeys(metrics, torch.tensor(math.nan))

    def share(kind: str, k: int) -> Tensor:
        match kind:
            case "roc_auc":
                return standings.roc_auc()
            case "average_precision":
                return standings.average_precision()
            case "hits":
                return standings.hits(k)
            case "mrr":
                return standings.reciprocal_rank()
        of_edges, of_negatives = (functional.softplus(x).sum(dtype=torch.float64) for x in (-good, bad))
        return of_edges / standings.positives + of_negatives / standings.negatives

    return {name: share(*metric) for name, metric in metrics.items()}


def _by_source(
    links: SliceLinks, z: Tensor, decoder: Decoder, metrics: dict[str, tuple[str, int]], edges: Tensor, known: Tensor
) -> dict[str, Tensor]:
    """Means over the sources that have a held-out edge, each of which ranks all its candidates."""
    if not metrics:
        return {}
    relevant = links.grid.at_sources(links.from_sources(edges))
    counts = (relevant >> 32).bincount(minlength=len(z))
    rows, depth = counts.nonzero().view(-1), min(max(k for _, k in metrics.values()), links.graph.facts.num_vertices)
    suggested = links.top_k(z, decoder, depth, counts > 0, known)[1]
    hits, counts = torch.isin(rows[:, None] << 32 | suggested, relevant).double(), counts[rows]
    gains = 1 / torch.arange(2, depth + 2, dtype=torch.float64, device=z.device).log2()
    sources = sum(gather_json(links.world, len(rows)))

    def share(kind: str, k: int) -> Tensor:
        if kind == "recall":
            return (hits[:, :k].sum(1) / counts).sum() / sources
        return (hits[:, :k] @ gains[:k] / gains.cumsum(0)[counts.clamp(max=k) - 1]).sum() / sources

    return {name: share(*metric) for name, metric in metrics.items()}
