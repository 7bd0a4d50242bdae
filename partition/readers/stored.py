"""An existing store as the source of another, with a new order, new transforms or a trained run's schema."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dgcn.errors import UsageError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import stored_ids
from dgcn.partition.orders import positions_of
from dgcn.partition.raw import Context, Edges, FeatureBlocks, Features, Labels, RawGraph
from dgcn.partition.readers.edge_features import FROM_EDGES
from dgcn.partition.ready import settled_flags
from dgcn.partition.source import HELD_OUT
from dgcn.partition.spill import row_spans, spans
from dgcn.partition.store import Store


def read_store(store: Store, context: Context) -> RawGraph:
    facts, name, request = store.facts, str(store.path), context.request
    count, described = facts.num_vertices, store.schema["features"]
    if context.schema is not None:
        _check_direction(store, context.schema)
        context.request = replace(request, reverse=False, duplicates=None)
    if facts.task == "link":
        task = context.schema["task"] if context.schema else request.task
        if task not in (None, "link") or request.labels or request.splits or request.split_fractions:
            raise UsageError(
                f"{name} has held edges out for --task link; for another task or split, start from the original files"
            )
        context.request = replace(context.request, task="link")
    keeps_features = not (request.features or request.random_features)
    if request.task == "link" and keeps_features and any(note.startswith(FROM_EDGES) for note in store.notes):
        raise UsageError(f"the features in {name} came from all its edges, so they would give the held-out ones away")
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
    labelled = facts.has_labels
    for note in store.notes:
        context.note(note)
    return RawGraph(
        stored_ids(ids, facts.num_sources),
        Edges(name, chunks, facts.num_edges, weighted, "stored", False, facts.weights == "counts"),
        Features(name, blocks=blocks, **described),
        Labels(name, vertices.labels[positions], store.schema["class_names"], facts.task) if labelled else None,
        vertices.splits[positions] if labelled else None,
        earlier=store.schema,
        settled=settled_flags(store),
        held_out={name: Entries.of(*store.read_pairs(name)).keys for name in HELD_OUT}
        if facts.task == "link"
        else None,
        titles=store.schema.get("sides"),
    )


def _check_direction(store: Store, trained: dict[str, Any]) -> None:
    flags = "--directed --reverse" if trained["reverse"] else "--directed"
    if trained["directed"] and (not store.schema["directed"] or store.schema["reverse"] != trained["reverse"]):
        raise UsageError(f"the run was trained with {flags}, and {store.path} was written otherwise; give its files")
