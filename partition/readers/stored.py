"""An existing store as the source of another, with a new order, new transforms or a trained run's schema."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dgcn.errors import UsageError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import VertexIds, as_text
from dgcn.partition.orders import positions_of
from dgcn.partition.raw import Context, Edges, FeatureBlocks, Features, Labels, RawGraph
from dgcn.partition.ready import settled_flags
from dgcn.partition.spill import row_spans, spans
from dgcn.partition.store import Store


def read_store(store: Store, context: Context) -> RawGraph:
    facts, name, request = store.facts, str(store.path), context.request
    count, described = facts.num_vertices, store.schema["features"]
    if context.schema is not None:
        _check_direction(store, context.schema)
        context.request = replace(request, reverse=False, duplicates=None)
    vertices = store.read_vertices(0, count)
    origins, positions = vertices.origins, positions_of(vertices.origins)
    weighted = facts.weights == "counts" or (facts.weights == "given" and not request.ignore_weights)

    def chunks() -> Iterator[Entries]:
        for start, stop in row_spans(store.read_offsets(0, count), max(context.workspace.run_entries // 4, 1)):
            rows = store.read_edges(start, stop)
            owners = np.repeat(origins[start:stop], np.diff(rows.offsets))
            loops = origins[start + rows.loop_rows]
            yield Entries.of(origins[rows.columns], owners, rows.weights if weighted else None)
            yield Entries.of(loops, loops, rows.loop_weights if weighted else None)

    def blocks() -> FeatureBlocks:
        for start, stop in spans(count, context.workspace.block_rows(facts.num_features)):
            yield origins[start:stop], store.read_features(start, stop)

    ids = store.read_ids(0, count)[positions]
    labelled = facts.task != "unlabelled"
    for note in store.notes:
        context.note(note)
    return RawGraph(
        VertexIds(as_text(ids) if ids.dtype == object else ids),
        Edges(name, chunks, facts.num_edges, weighted, "stored", False, facts.weights == "counts"),
        Features(name, blocks=blocks, **described),
        Labels(name, vertices.labels[positions], store.schema["class_names"], facts.task) if labelled else None,
        vertices.splits[positions] if labelled else None,
        earlier=store.schema,
        settled=settled_flags(store),
    )


def _check_direction(store: Store, trained: dict[str, Any]) -> None:
    flags = "--directed --reverse" if trained["reverse"] else "--directed"
    if trained["directed"] and (not store.schema["directed"] or store.schema["reverse"] != trained["reverse"]):
        raise UsageError(f"the run was trained with {flags}, and {store.path} was written otherwise; give its files")
