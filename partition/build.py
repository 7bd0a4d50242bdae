"""Writing a store, step by step, within a memory cap."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from dgcn import __version__
from dgcn._util.units import readable_bytes
from dgcn.errors import DataError
from dgcn.partition.arrays import placed_loops
from dgcn.partition.communities import find_communities
from dgcn.partition.entries import Entries, Matrix, Runs, offsets_of
from dgcn.partition.generated import DEFAULT_RANDOM_FEATURES, random_features, random_labels
from dgcn.partition.hashing import EntryHash, fingerprint, hash_by_vertex, row_hashes, with_pairs
from dgcn.partition.idle_flags import refuse_idle_flags
from dgcn.partition.ids import VertexIds
from dgcn.partition.journal import Journal
from dgcn.partition.labels import Targets, settle_labels
from dgcn.partition.links import LinkSplit
from dgcn.partition.merge import ListedEdges, MergedEdges, list_edges, merge_edges
from dgcn.partition.oddities import warn_of_isolation, warn_of_targets, watched_for_leaks
from dgcn.partition.orders import metis_order, plain_order, positions_of
from dgcn.partition.progress import Progress
from dgcn.partition.raw import MAX_WIDTH, Context, Features, HeldOut, RawGraph
from dgcn.partition.readers import read_graph
from dgcn.partition.renumber import Stretches, in_stretches, interleaved
from dgcn.partition.request import USUAL_FRACTIONS, GraphRequest
from dgcn.partition.source import SIDES, TRAIN, GraphFacts
from dgcn.partition.spill import Workspace, spans
from dgcn.partition.splits import drawn_split, given_splits
from dgcn.partition.stamps import Stamps
from dgcn.partition.store import Store, open_store
from dgcn.partition.tables.flags import shared_edge_columns
from dgcn.partition.transforms import describe, transformed
from dgcn.partition.writer import StoreWriter, writing_store

_DISK_PER_VERTEX = 72
_JOURNALLED = (Entries, EntryHash, ListedEdges, Matrix, MergedEdges, Runs, Stretches)


def write_store(
    request: GraphRequest,
    path: Path,
    *,
    parts: int | None = None,
    schema: dict[str, Any] | None = None,
    stamps: Stamps | None = None,
    progress: Progress | None = None,
) -> Store:
    """Replaces a store at `path`. `parts` is for the METIS order; `stamps` is filled with what was read."""
    stamps, progress = stamps or Stamps(), progress or Progress()
    order = {"request": asdict(request.absolute()) | {"memory": None}, "parts": parts, "schema": schema}
    with writing_store(path) as writer, ExitStack() as stack:
        workspace = Workspace(writer.folder, request.memory_bytes, pyarrow.cpu_count())
        context = Context(request, workspace, progress, schema, stamps)
        journal = stack.enter_context(Journal(writer, context, order | {"version": __version__}, _JOURNALLED))
        stack.enter_context(workspace)
        try:
            fields = _write_arrays(context, writer, journal, parts)
        except MemoryError:
            raise DataError(
                f"ran out of memory while writing {path}; lower --memory, or use a larger machine"
            ) from None
        if (changed := stamps.first_change()) is not None:
            raise DataError(f"{changed} changed while it was being read; start again once nothing writes to it")
        writer.sources = stamps.files
        writer.finish({**fields, "notes": context.notes, "warnings": context.warnings})
    return open_store(path)


def _write_arrays(context: Context, writer: StoreWriter, journal: Journal, parts: int | None) -> dict[str, Any]:
    asked, graph = context.request, read_graph(context)
    request, ids = context.request, graph.ids
    if not callable(graph.features):
        _check_room(graph, _choose_features(graph.features, ids, context), writer.folder, context)
    links = LinkSplit(graph, context) if request.task == "link" else None
    if links is None:
        targets, splits, drawn = _choose_targets(graph, context)
    else:
        targets = replace(settle_labels(None, ids, context), task="link")
        splits, drawn = np.zeros((len(ids), 1), np.uint8), links.drawn
    warn_of_targets(targets, splits, drawn, context)
    trains = splits[:, 0] == TRAIN
    trains = trains if trains.any() else ~trains
    features = _choose_features(graph.features(trains) if callable(graph.features) else graph.features, ids, context)
    _check_room(graph, features, writer.folder, context)
    refuse_idle_flags(asked, graph, context)
    normalize = graph.normalize if request.normalize_features is None else request.normalize_features
    features = transformed(watched_for_leaks(features, ids, targets, context), ids, trains, normalize, context)

    is_spilled = len(ids) * features.width * 4 > context.workspace.bucket_bytes
    journal.is_kept = is_spilled or graph.edges.count > context.workspace.run_entries or writer.is_resumable
    edges, held_out = journal.step("merging the edges", lambda: _merged(graph, links, context, journal))
    symmetric, order = edges.edge_hash.symmetric, request.order or "balanced"
    warn_of_isolation(edges.degrees, context)
    communities, origins, cuts = journal.step("ordering the vertices", lambda: _ordered(order, edges, parts, context))
    positions = positions_of(origins)

    feature_hash = journal.step(
        "writing the features", lambda: _write_features(features, origins, positions, writer, context)
    )
    journal.step("writing the edges", lambda: _write_edges(edges, origins, positions, writer, context, journal))
    _write_ids(ids, origins, writer, context.workspace)
    for name, values in (("labels", targets.values), ("splits", splits), ("communities", communities)):
        steps = spans(len(ids), context.workspace.block_rows(values.size // len(ids)))
        writer.write(name, values.dtype.str, (values[origins[start:stop]] for start, stop in steps), values.shape[1:])
    writer.write("origins", "<i8", [origins])

    for name, keys in held_out.items():
        writer.write(name, "<i4", [keys.view("<i4").reshape(-1, 2)], (2,))
    identity = fingerprint(edges.edge_hash, edges.loop_hash, feature_hash, features.width, targets.values, splits)
    requires = ["links"] * bool(links) + ["sides"] * bool(ids.num_sources)
    if requires:
        identity = with_pairs(identity, held_out, ids.num_sources)
    sizes = len(ids), int(edges.matrix.offsets[-1]), features.width, len(targets.names), splits.shape[1]
    facts = GraphFacts(*sizes, targets.task, symmetric, edges.weights, identity, ids.num_sources)
    schema = context.schema or _schema(graph, features, edges, targets, context)
    made = {"order": order, "cuts": cuts, "drawn": drawn, "weights_read": graph.edges.weighted}
    return {**asdict(facts), **made, "requires": requires, "schema": schema}


def _schema(
    graph: RawGraph, features: Features, edges: MergedEdges, targets: Targets, context: Context
) -> dict[str, Any]:
    request, earlier = context.request, graph.earlier or {}
    return {
        "features": describe(features),
        "directed": edges.directed,
        "reverse": request.reverse != earlier.get("reverse", False),
        "duplicates": "sum" if edges.weights == "counts" else earlier.get("duplicates", request.duplicates),
        "weighted": edges.weights == "given",
        "edge_columns": earlier.get("edge_columns", shared_edge_columns(context)),
        "task": targets.task,
        "class_names": targets.names,
        **({"sides": list(graph.titles or SIDES)} if graph.ids.num_sources else {}),
    }


def _choose_features(features: Features | None, ids: VertexIds, context: Context) -> Features:
    request = context.request
    trained = context.schema and context.schema["features"]
    if features is not None and features.width and not request.random_features:
        if features.width > MAX_WIDTH:
            raise DataError(f"{features.name} has {features.width:,} features; the limit is {MAX_WIDTH:,}")
        return features
    context.used.add("data_seed")
    if trained and trained["random_seed"] is not None:
        width = request.random_features or trained["width"]
        return random_features(ids, width, trained["random_seed"], trained.get("random_by_id", False), context)
    width = request.random_features or DEFAULT_RANDOM_FEATURES
    return random_features(ids, width, request.data_seed, not request.legacy, context)


def _choose_targets(graph: RawGraph, context: Context) -> tuple[Targets, np.ndarray, dict[str, Any]]:
    """Also returns the flags that say what was drawn."""
    request, ids, labels, splits = context.request, graph.ids, graph.labels, graph.splits
    earlier = graph.settled or {}
    drawn = {
        "data_seed": earlier.get("data_seed", request.data_seed),
        "random_labels": None if request.labels else earlier.get("random_labels"),
        "split_fractions": None if request.splits else earlier.get("split_fractions"),
    }
    if classes := request.random_labels:
        labels = random_labels(ids, classes, context)
        splits = np.full((len(ids), 1), TRAIN, np.uint8) if splits is None else splits
        drawn |= {"data_seed": request.data_seed, "random_labels": classes}
    elif labels is not None and (graph.settled is None or request.labels):
        context.used.add("missing_label")
    targets = settle_labels(labels, ids, context)
    if splits is not None and not request.split_fractions:
        return targets, given_splits(splits, targets, context), drawn
    drawn |= {"data_seed": request.data_seed, "split_fractions": request.split_fractions or USUAL_FRACTIONS}
    return targets, drawn_split(ids, targets, context), drawn


def _check_room(graph: RawGraph, features: Features, folder: Path, context: Context) -> None:
    vertices, edges = len(graph.ids), graph.edges
    both_ways = edges.one_way and not context.request.directed
    # At the peak an entry is in a sorted run and in the merged matrix. Weights may need a run for each direction too.
    entry_bytes = 26 if edges.weighted or edges.meaning == "pyg" or context.request.duplicates == "sum" else 12
    edge_bytes, feature_bytes = edges.count * (2 if both_ways else 1) * entry_bytes, vertices * features.width * 4
    spilled = feature_bytes if feature_bytes > context.workspace.bucket_bytes else 0
    needed = feature_bytes + max(edge_bytes, edge_bytes // 2 + spilled) + vertices * _DISK_PER_VERTEX
    already_written = sum(file.stat().st_size for file in folder.parent.glob("*/*"))
    if needed > (free := shutil.disk_usage(folder).free + already_written):
        raise DataError(
            f"storing {vertices:,} vertices with {features.width:,} features and {edges.count:,} edges needs about"
            f" {readable_bytes(needed)} in {folder.parents[1]}, which has {readable_bytes(free)} free; choose another"
            " place with --out or DGCN_CACHE"
        )


def _merged(
    graph: RawGraph, links: LinkSplit | None, context: Context, journal: Journal
) -> tuple[MergedEdges, HeldOut]:
    edges = links.training if links else graph.edges
    listed, found = journal.step(
        "reading the edges",
        lambda: (list_edges(edges, graph.ids, context, journal.spool), links.found if links else []),
    )
    merged = merge_edges(edges, listed, graph.ids, context, journal.spool)
    if links is None:
        return merged, {}
    links.found = found
    return merged, links.finish(merged)


def _ordered(
    order: str, edges: MergedEdges, parts: int | None, context: Context
) -> tuple[np.ndarray, np.ndarray, list[int] | None]:
    """The communities, the order, and any cuts."""
    symmetric, seed = edges.edge_hash.symmetric, context.request.data_seed
    communities = find_communities(edges.matrix, edges.degrees, symmetric, context.workspace, context.progress)
    if order == "metis":
        return communities, *metis_order(edges.matrix, symmetric, parts or 1, seed)
    if order == "community":
        return communities, np.argsort(communities, kind="stable"), None
    return communities, plain_order(order, edges.degrees, seed), None


def _write_edges(
    edges: MergedEdges,
    origins: np.ndarray,
    positions: np.ndarray,
    writer: StoreWriter,
    context: Context,
    journal: Journal,
) -> None:
    offsets = offsets_of(np.diff(edges.matrix.offsets)[origins])

    def order() -> Stretches:
        with context.progress.bar("ordering edges", int(offsets[-1]), " entries") as advance:
            return in_stretches(edges.matrix, positions, context.workspace, journal.spool, advance)

    stretches = journal.step("ordering the edges", order)
    writer.write("offsets", "<i8", [offsets])
    with ExitStack() as stack:
        advance = stack.enter_context(context.progress.bar("writing edges", int(offsets[-1]), " entries"))
        arrays = [stack.enter_context(writer.array("columns", "<i4"))]
        if edges.weights != "none":
            arrays.append(stack.enter_context(writer.array("weights", "<f4")))
        for values in interleaved(stretches, offsets, context.workspace):
            for append, part in zip(arrays, values, strict=False):  # A matrix without entries has no weights.
                append(part)
            advance(len(values[0]))
    loop_rows, loop_weights = placed_loops(edges.loops, positions)
    writer.write("loop_rows", "<i8", [loop_rows])
    writer.write("loop_weights", "<f4", [loop_weights])


def _write_features(
    features: Features, origins: np.ndarray, positions: np.ndarray, writer: StoreWriter, context: Context
) -> int:
    """Returns their hash."""
    hashes = np.empty(len(positions), np.uint64)

    def placed() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with context.progress.bar("reading features", len(positions), " rows") as advance:
            for vertices, block in features.blocks():
                hashes[vertices] = row_hashes(block)
                advance(len(block))
                yield positions[vertices], block

    buckets = context.workspace.in_order(placed(), len(positions), features.width, context.progress)
    writer.write("features", "<f4", buckets, (features.width,))
    total = hash_by_vertex(np.arange(len(hashes)), hashes)
    ascending = np.sort(hashes)
    hashes[np.isin(hashes, ascending[1:][ascending[1:] == ascending[:-1]])] = 0
    writer.write("signatures", "<u8", [hashes[origins]])
    return total


def _write_ids(ids: VertexIds, origins: np.ndarray, writer: StoreWriter, workspace: Workspace) -> None:
    if not ids.is_text:
        steps = spans(len(ids), workspace.block_rows(2))
        writer.write("ids", "<i8", (ids.take(origins[start:stop]) for start, stop in steps))
        return
    ordered: Any = ids.take(origins)
    _, offsets, text = ordered.buffers()
    ends = np.frombuffer(offsets, np.int64, len(ids) + 1)
    writer.write("id_offsets", "<i8", [ends])
    writer.write("id_bytes", "|u1", [np.frombuffer(text, np.uint8, ends[-1])])
