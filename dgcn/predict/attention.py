"""The attention on every edge, on its way to a file."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import torch

from dgcn.comm import gather_json, together
from dgcn.errors import DataError
from dgcn.nn.models import Network
from dgcn.predict.stream import Delivery, Names, Rows, Stream

_EDGE_NUMBERS = 32
"""The room that an edge's two ids are given in a piece."""


def attention_pieces(network: Network, ids: pa.Array, to: Delivery) -> Stream:
    """By target, then by source. Collective."""
    graph = network.graph
    world, vertices = graph.grid.world, graph.facts.num_vertices
    with torch.no_grad(), graph.grid.timer.phase("inference"):
        layers = network.model.attention_weights(network.inputs(), graph)
    sources, targets = layers[0][0].cpu().numpy()  # All layers list the same edges in the same order.
    weights = {f"layer_{depth}": each.cpu().numpy() for depth, (_, each) in enumerate(layers)}
    with together(world):
        if not all(np.isfinite(each).all() for each in weights.values()):
            raise DataError("the model's attention is not finite: the graph's features are too large for it")
    names, total = Names(world, ids, graph.origins.cpu().numpy(), vertices), sum(gather_json(world, len(sources)))
    width = (_EDGE_NUMBERS + sum(each.shape[1] for each in weights.values())) * -(-total // max(1, vertices))

    def with_names(rows: Rows) -> Rows:
        rows = rows.take(np.lexsort((rows.ids.to_numpy(), rows.arrays["origins"])))
        return Rows(names.of(rows.arrays["origins"]), rows.arrays, names.of(rows.ids.to_numpy()))

    own = Rows(pa.array(sources), {"origins": targets, **weights})
    return total, map(with_names, to.pieces(own, width))
