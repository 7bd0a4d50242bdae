"""Suggested edges, and the scores of given pairs, on their way to a file."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dgcn.comm import gather_json
from dgcn.graph.stored import own_pairs
from dgcn.nn.links import SliceLinks
from dgcn.partition.source import HELD_OUT_SPLITS
from dgcn.partition.store import Store
from dgcn.predict.stream import Delivery, Names, Rows, Stream
from dgcn.summa import Decoder

_PAIRS_AT_ONCE = 1 << 20
_NUMBERS_PER_PAIR = 36
"""The room that a suggestion is given in a piece, with its two ids."""


def suggestion_pieces(
    links: SliceLinks, z: Tensor, decoder: Decoder, store: Store, ids: pa.Array, k: int, to: Delivery
) -> Stream:
    """By source, best first. Held-out edges are known too, so they are not suggested. Collective."""
    world, origins, size, wanted = links.world, links.graph.origins, store.facts.num_vertices, links.sources
    held_out, k = own_pairs(store, world), min(k, size)
    known = torch.cat([held_out[f"{split}_edges"] for split in HELD_OUT_SPLITS], 1)
    scores, targets = (part.cpu().numpy() for part in links.top_k(z, decoder, k, wanted, known))
    names = Names(world, ids, origins.cpu().numpy(), size)

    def one_by_one(rows: Rows) -> Rows:
        places, ranks = (rows.arrays["targets"] >= 0).nonzero()
        columns = {"rank": ranks + 1, "score": rows.arrays["scores"][places, ranks]}
        return Rows(names.of(rows.arrays["targets"][places, ranks]), columns, rows.ids.take(places))

    arrays = {"origins": origins[wanted].cpu().numpy(), "targets": targets, "scores": scores}
    stream = to.pieces(Rows(ids.filter(wanted.cpu().numpy()), arrays), k * _NUMBERS_PER_PAIR)
    return sum(gather_json(world, int((targets >= 0).sum()))), map(one_by_one, stream)


def pair_pieces(links: SliceLinks, z: Tensor, decoder: Decoder, ids: pa.Array, pairs: np.ndarray) -> Stream:
    """In the order of rank 0's `pairs`. The other ranks have none. Collective."""
    world, graph = links.world, links.graph
    names = Names(world, ids, graph.origins.cpu().numpy(), graph.facts.num_vertices)
    total = gather_json(world, pairs.shape[1])[0]
    ends = links.grid.ends(z)

    def scored(part: np.ndarray) -> Rows:
        with torch.no_grad():
            scores = links.score(ends, decoder, torch.from_numpy(part).to(z.device)).cpu().numpy()
        return Rows(names.of(part[1]), {"score": scores}, names.of(part[0]))

    return total, (scored(pairs[:, start : start + _PAIRS_AT_ONCE]) for start in range(0, total, _PAIRS_AT_ONCE))
