"""Deciding which vertices a graph has, and joining its separate files by id."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError, UsageError
from dgcn.partition.ids import Ids, TwoSides, VertexIds
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.edge_lists import EdgeList, placed_edges
from dgcn.partition.readers.loose import LooseFiles
from dgcn.partition.readers.pieces import require_rows
from dgcn.partition.readers.sides import side_of, two_sides
from dgcn.partition.readers.vertex_files import VertexFile
from dgcn.partition.tables.cells import matches

_MOST_UNUSED_PER_ID = 16
"""Past this, the numbers in an edge array are taken as ids with gaps and not as row numbers."""


def join_edge_list(
    edges: EdgeList, mentions: EdgeList, files: LooseFiles, context: Context, assumed_vertices: int = 0
) -> RawGraph:
    """`mentions` are the edges with any other pairs that name vertices.

    `assumed_vertices` is a named graph's published size, which may include isolated vertices at the end.
    """
    request, features = context.request, files.features
    keys = [file.keys for file in files.present() if file.keys is not None]
    unkeyed = next((file for file in files.present() if file.keys is None), None)
    every_id = itertools.chain(_scanned(mentions, context), keys)
    if request.bipartite:
        if request.num_vertices:
            raise UsageError("--num-vertices numbers one set of vertices, and --bipartite makes two; leave it out")
        keyed = [(role, file) for role, file in vars(files).items() if file is not None]
        ids: VertexIds = two_sides(mentions, keyed, context)
        unknown = "appeared while the file was being read"
    elif features is not None and features.keys is not None and features.complete and not request.num_vertices:
        ids = VertexIds.among(every_id if request.unknown_vertices == "keep" else [features.keys])
        unknown = f"has no features in {features.name}; check --id-column, or say --unknown-vertices drop or keep"
        if unkeyed is not None:
            _check_alignment(unkeyed, features, ids, context)
    elif request.num_vertices or unkeyed is not None:
        count, origin = (unkeyed.rows, unkeyed.name) if unkeyed else (request.num_vertices or 0, "--num-vertices")
        require_rows(origin, count, request.num_vertices or count)
        VertexIds.numbered(count, origin)  # Refuses a wild size before the edges are scanned.
        ids = VertexIds.numbered(count, origin, _id_base(every_id, count, origin, edges.numbered, context))
        unknown = (
            f"is not among the {count:,} rows of {origin} ({ids.spell(0)} to {ids.spell(count - 1)}); check --id-base,"
            " give the rows an id column, or say --unknown-vertices drop"
        )
    else:
        ids, unknown = VertexIds.among(every_id), "appeared while the file was being read"
        if not len(ids):
            raise DataError(f"{edges.name} has no edges")
        ids = _with_unused_numbers(ids, edges.name, assumed_vertices, context) if edges.numbered else ids
    if ids.is_text:
        if not request.text_ids:
            _refuse_stray_ids(ids, " or ".join(dict.fromkeys([edges.name, *(file.name for file in files.present())])))
        context.note(f"the ids are text, from {ids.spell(0)} to {ids.spell(len(ids) - 1)}")
    elif not isinstance(ids.values, range) and not ids.num_sources:
        context.note(f"the ids have gaps: {len(ids):,} lie between {ids.spell(0)} and {ids.spell(len(ids) - 1)}")
    graph = RawGraph(ids, placed_edges(edges, ids, unknown, context), titles=edges.titles)
    return _with_files(graph, files, unknown, context)


def join_graph(graph: RawGraph, files: LooseFiles, context: Context) -> RawGraph:
    """For a format that fixes its own vertices."""
    ids, request = graph.ids, context.request
    if request.num_vertices not in (None, len(ids)):
        raise DataError(f"{graph.edges.name} has {len(ids):,} vertices, not --num-vertices {request.num_vertices:,}")
    if isinstance(ids.values, range) and ids.values.start in (0, 1) and graph.edges.meaning != "stored":
        low, high = _extremes(file.keys for file in files.present() if file.keys is not None) or (-1, -1)
        base = 0 if low == 0 else 1 if high == len(ids) else ids.values.start
        context.used.add("id_base")
        if (base := base if request.id_base is None else request.id_base) != ids.values.start:
            context.note(f"the vertices of {graph.edges.name} are numbered from {base}")
            graph = replace(graph, ids=VertexIds(range(base, base + len(ids))))
    unknown = f"is not in {graph.edges.name}; check --id-column and --id-base, or say --unknown-vertices drop"
    return _with_files(graph, files, unknown, context)


def _refuse_stray_ids(ids: VertexIds, files: str) -> None:
    """Such ids would become vertices of their own without a word."""
    if isinstance(ids, TwoSides):
        for side in ids.sides:
            if side.is_text:
                _refuse_stray_ids(side, files)
        return
    text: Any = ids.values
    words = np.flatnonzero(~matches(text, r"^-?\d+$"))
    totals = np.flatnonzero(matches(text, r"^(?i)(grand )?total:?$"))
    decomposed = text.filter(matches(text, r"\p{Mn}")).to_pylist()
    composed = [same for word in decomposed if (same := unicodedata.normalize("NFC", word)) != word]
    twins = ids.find(pa.array(composed, pa.large_string())) if composed else np.empty(0, np.int64)
    if 0 < len(words) <= max(1, len(ids) // 1000) < len(ids) // 2:
        stray, cause = words[0], "is a word among numbers"
    elif len(totals):
        stray, cause = totals[0], "looks like a row of totals"
    elif (twins >= 0).any():
        stray, cause = twins.max(), "is spelled in two Unicode forms"
    else:
        return
    raise DataError(f"the id {ids.spell(stray)} in {files} {cause}; correct it, or say --text-ids")


def _scanned(edges: EdgeList, context: Context) -> Iterator[Ids]:
    with context.progress.bar("reading ids", edges.count, " edges") as advance:
        for ends in edges.ends():
            advance(len(ends) // 2)
            yield ends


def _extremes(parts: Iterable[Ids]) -> tuple[int, int] | None:
    """Of the integer ids."""
    ranges = [(int(part.min()), int(part.max())) for part in parts if isinstance(part, np.ndarray) and len(part)]
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None


def _id_base(every_id: Iterable[Ids], count: int, origin: str, numbered: bool, context: Context) -> int:
    context.used.add("id_base")
    if context.request.id_base is not None:
        return context.request.id_base
    low, high = _extremes(every_id) or (0, 0)
    if low <= 0 or (high > count and low > 1) or (numbered and high != count):
        return 0
    if high < count:
        raise DataError(
            f"the ids run from {low} to {high}, so the first of the {count:,} rows of {origin} may be vertex 0 or"
            " vertex 1; say --id-base 0 or 1"
        )
    context.note(f"the ids start at 1, so vertex 1 is the first row of {origin}")
    return 1


def _with_unused_numbers(ids: VertexIds, name: str, assumed: int, context: Context) -> VertexIds:
    base = context.request.id_base or 0
    if ids.is_text or ids.values[0] < base or ids.values[-1] > _MOST_UNUSED_PER_ID * len(ids) + 1024:
        return ids
    context.used.add("id_base")
    count = int(ids.values[-1]) + 1 - base
    if 0.9 * assumed < count < assumed:
        count = assumed
    elif assumed and count != assumed:
        context.note(f"{name} has {count:,} vertices, where the published graph has {assumed:,}")
    return VertexIds.numbered(count, name, base)


def _check_alignment(unkeyed: VertexFile[Any], features: VertexFile[Any], ids: VertexIds, context: Context) -> None:
    """Rows without ids may follow the ids or the features' rows; it matters only when those differ."""
    if features.keys is None or np.all(np.diff(ids.find(features.keys)) > 0):
        return
    if not (isinstance(ids.values, range) and ids.values.start in (0, 1)):
        raise DataError(
            f"{unkeyed.name} has no ids, and the rows of {features.name} are not in the order of theirs, so the two"
            " cannot be matched; give it an id column"
        )
    context.used.add("id_base")
    if context.request.id_base != ids.values.start and not context.request.legacy:
        raise DataError(
            f"{unkeyed.name} has no ids, so its rows may follow the ids or the rows of {features.name}; give it an id"
            f" column, or say --id-base {ids.values.start} if it is in the order of the ids"
        )


def _with_files(graph: RawGraph, files: LooseFiles, unknown: str, context: Context) -> RawGraph:
    parts = {}
    for role, file in vars(files).items():
        if file is not None and not (role == "splits" and context.request.split_fractions):
            parts[role] = file.place(graph.ids, _positions(role, file, graph.ids, unknown, context))
    return replace(graph, **parts, normalize=graph.normalize and files.features is None)


def _positions(role: str, file: VertexFile[Any], ids: VertexIds, unknown: str, context: Context) -> np.ndarray:
    if file.keys is None:
        if file.rows != len(ids):
            raise DataError(
                f"{file.name} has {file.rows:,} rows, but the graph has {len(ids):,} vertices; without an id column it"
                " needs a row for each (NaN, not a blank line, if missing); check --id-column and --header"
            )
        return np.arange(len(ids))
    positions = ids.find(file.keys, side_of(role, file, context) if ids.num_sources else 0)
    if strangers := int(np.count_nonzero(positions < 0)):
        if context.request.unknown_vertices != "drop":
            raise DataError(f"{file.name}: {ids.explain_missing(file.keys, int(np.argmin(positions)), unknown)}")
        context.note(f"{strangers:,} rows of {file.name} name unknown vertices and were dropped")
    return positions
