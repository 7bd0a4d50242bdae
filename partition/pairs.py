"""A user's list of pairs, as vertices of a store."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.ids import stored_ids
from dgcn.partition.orders import positions_of
from dgcn.partition.raw import Context
from dgcn.partition.readers.edge_lists import placed_chunks
from dgcn.partition.readers.held_out import open_pairs
from dgcn.partition.readers.sides import aligned
from dgcn.partition.request import GraphRequest
from dgcn.partition.spill import Workspace
from dgcn.partition.store import Store


def read_pairs(text: str, request: GraphRequest, store: Store) -> tuple[np.ndarray, list[str]]:
    """int32 [2, pairs] of positions in the natural order, and remarks on how the file was read.

    `request` has the flags for tables, which apply as they would to `--edges`.
    """
    count = store.facts.num_vertices
    ids = stored_ids(
        store.read_ids(0, count)[positions_of(store.read_vertices(0, count).origins)], store.facts.num_sources
    )
    with tempfile.TemporaryDirectory() as folder, Workspace(Path(folder), request.memory_bytes) as workspace:
        context = Context(replace(request, graph=None, edges=text, bipartite=bool(store.facts.num_sources)), workspace)
        listed = open_pairs(text, context)
        listed = aligned(listed, None if request.source_column else store.schema.get("sides"))
        unknown = "is not in the graph; correct it, or leave such pairs out with --unknown-vertices drop"
        found = [
            np.stack([pairs.sources, pairs.destinations]) for pairs, _ in placed_chunks(listed, ids, unknown, context)
        ]
    if not sum(part.size for part in found):
        raise DataError(f"{text} has no pairs of the graph's vertices")
    return np.concatenate(found, 1), [*context.notes, *context.warnings]
