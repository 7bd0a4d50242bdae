"""Each source's best candidates: a dense product, tile by tile, with a running selection."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dgcn.comm import exchange
from dgcn.kernels import Block, row_major
from dgcn.kernels.blocks import inverse_of, with_entries
from dgcn.kernels.torch_pairs import NO_CANDIDATE, scores_and_ids
from dgcn.summa.decoders import Decoder
from dgcn.summa.pairs import PairGrid

_CPU_TILE, _GPU_TILE = (4096, 256), (4096, 4096)
"""Sources and candidates. On a CPU, the scores are still in the cache when they are compared."""


@torch.no_grad()
def top_k(
    grid: PairGrid, decoder: Decoder, z: Tensor, k: int, wanted: Tensor, eligible: Tensor, excluded: Tensor
) -> tuple[Tensor, Tensor]:
    """The scores and ids of the best k targets of each `wanted` vertex of the slice, best first. Collective.

    A target is `eligible`, and neither an edge of the graph nor any rank's `excluded` pairs lead to it. Where there
    are fewer than k, a row ends with −∞ and −1.
    """
    adjacency, kernel = grid.adjacency, grid.kernel
    asking, candidates = adjacency.columns.share(wanted), adjacency.rows.share(eligible).nonzero().view(-1)
    anchors = asking.nonzero().view(-1)
    known = _known_by_source(grid, excluded, anchors, candidates)
    targets, sources = map(row_major, grid.ends(z))
    targets, ids = kernel.take_rows(targets, candidates, None), grid.row_ids[candidates]

    best, (height, width) = anchors.new_full((len(anchors), k), NO_CANDIDATE), _CPU_TILE if z.is_cpu else _GPU_TILE
    with grid.timer.phase("ranking"):
        for rows in torch.arange(len(anchors), device=z.device).split(height) if len(anchors) else ():
            panel, own = kernel.take_rows(sources, anchors[rows], None), best[int(rows[0]) :][:height]
            known_here = kernel.select(known, rows, None, known.num_columns)
            for first in range(0, len(candidates), width):
                scores = decoder.of_all(kernel, panel, targets[first : first + width])
                kernel.keep_best(own, scores, ids[first : first + width], known_here, first)

        # Each rank of the grid's column has ranked other candidates for the same sources.
        group, counts = adjacency.columns.group, [int(own.sum()) for own in asking.split(adjacency.columns.slice_sizes)]
        arrived = exchange(group, best.split(counts), kind="activations")[0].view(group.size, counts[group.rank], k)
        return scores_and_ids(arrived.transpose(0, 1).flatten(1).topk(k).values)


def _known_by_source(grid: PairGrid, excluded: Tensor, anchors: Tensor, candidates: Tensor) -> Block:
    """A row for each anchor, and a column for each candidate."""
    block, more = replace(grid.adjacency.pattern, values=None), grid.place(excluded).block
    block = with_entries(block, more.entry_rows(), more.columns, more.columns)
    block = grid.kernel.select(block, candidates, inverse_of(anchors, block.num_columns), len(anchors))
    return grid.kernel.transpose(block)
