"""Vertex features from the features of edges, as in OGB's recipe for ogbn-proteins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.raw import Context, Edges, Features
from dgcn.partition.readers.pieces import numbered_blocks
from dgcn.partition.spill import spans

FROM_EDGES = "each vertex's features are the mean of its edges'"
"""Begins the note by which a store tells that its features came from its edges."""


def features_from_edges(
    name: str, blocks: Iterable[np.ndarray], width: int, edges: Edges, count: int, context: Context
) -> Features:
    """Each vertex gets the mean over the edges that bring it messages. `blocks` has a row for each edge, in order."""
    request, workspace = context.request, context.workspace
    context.used.add("features_from_edges")
    context.note(f"{FROM_EDGES} in {name}")
    if context.glance:
        return Features(name, width, lambda: iter(()))
    sources, targets = workspace.spool(np.int32), workspace.spool(np.int32)
    for chunk in edges.chunks():
        sources.append(chunk.sources)
        targets.append(chunk.destinations)
    directed = edges.meaning == "pyg" if request.directed is None else request.directed
    receivers = [sources if request.reverse else targets] if directed else [sources, targets]

    sums, degrees, done = np.zeros((width, count)), np.zeros(count, np.int64), 0
    for block in blocks:
        start, done = done, done + len(block)
        for ends in receivers if done <= len(sources) else ():
            vertices = ends[start:done]
            np.add.at(degrees, vertices, 1)
            for total, column in zip(sums, block.reshape(len(block), -1).T, strict=True):
                np.add.at(total, vertices, column.astype(np.float64))
    if done != len(sources):
        raise DataError(f"{name} has {done:,} rows, but there are {len(sources):,} edges")
    sources.close()
    targets.close()
    sums /= np.maximum(degrees, 1)

    def means() -> Iterator[np.ndarray]:
        return (sums[:, start:stop].T for start, stop in spans(count, workspace.block_rows(width)))

    return Features(name, width, lambda: numbered_blocks(means()))
