"""Edges that name their ends by the user's ids: tables, and arrays of 2×E or E×2."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import Ids, VertexIds, joined
from dgcn.partition.raw import Context, Edges
from dgcn.partition.readers.arrays import Array
from dgcn.partition.readers.pieces import edge_axis, edge_blocks, whole_numbers
from dgcn.partition.request import GraphRequest
from dgcn.partition.source import SIDES
from dgcn.partition.tables.cells import missing_ids, read_ids, read_numbers, read_times
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import Cells, Doubt, Table


class ListedEdges(NamedTuple):
    ends: Ids
    """The sources, then the targets."""
    weights: np.ndarray | None
    where: Callable[[int], str]
    lone: Ids | None = None
    """Vertices that are listed without an edge."""
    times: np.ndarray | None = None


@dataclass(frozen=True)
class EdgeList:
    name: str
    chunks: Callable[[], Iterator[ListedEdges]]
    count: int
    weighted: bool = False
    numbered: bool = False
    """The ids are meant as row numbers from 0, so one that never appears is an isolated vertex."""
    doubts: tuple[Doubt, ...] = ()
    titles: tuple[str, str] | None = None
    """The names of the columns of sources and targets."""

    def ends(self) -> Iterator[Ids]:
        return (ids for chunk in self.chunks() for ids in (chunk.ends, chunk.lone) if ids is not None)


def array_edge_list(arrays: list[Array], name: str, context: Context) -> EdgeList:
    def chunks() -> Iterator[ListedEdges]:
        for array in arrays:
            start = 0
            for sources, targets, _ in edge_blocks(array, None, context.workspace.chunk_entries):
                ends = np.concatenate([sources, targets])
                if ends.dtype.kind in "US":
                    ends = read_text_ids(ends, array.name)
                else:
                    ends = whole_numbers(ends, array.name).astype(np.int64, copy=False)
                yield ListedEdges(ends, None, _edge_numbers(array.name, start))
                start += len(sources)

    if FileFlags(context, "edges", name).get("weight_column"):
        raise DataError(f"{name} is an array of ends, with no --weight-column; use a table or a SciPy matrix")
    return EdgeList(name, chunks, sum(array.shape[1 - edge_axis(array)] for array in arrays), numbered=True)


def joined_edge_list(lists: list[EdgeList], name: str) -> EdgeList:
    def chunks() -> Iterator[ListedEdges]:
        for listed in lists:
            yield from listed.chunks()

    if len(kinds := {listed.weighted: listed.name for listed in lists}) > 1:
        raise DataError(f"{kinds[True]} has a --weight-column and {kinds[False]} has none; give both one, or neither")
    doubts = tuple(doubt for listed in lists for doubt in listed.doubts)
    numbered = all(listed.numbered for listed in lists)
    return EdgeList(
        name, chunks, sum(listed.count for listed in lists), lists[0].weighted, numbered, doubts, lists[0].titles
    )


def read_text_ids(values: np.ndarray, name: str) -> Ids:
    return read_ids(Cells(pa.array(values.astype(str).tolist(), pa.string()), "of ids", lambda _: name))


def _edge_numbers(name: str, start: int) -> Callable[[int], str]:
    return lambda row: f"{name}, edge {start + row}"


def table_edge_list(table: Table, columns: list[int], context: Context, time: int | None = None) -> EdgeList:
    """`columns` hold the sources, the targets and perhaps the weights."""
    read = columns if time is None else [*columns, time]

    def chunks() -> Iterator[ListedEdges]:
        dropped = 0
        for chunk in table.chunks(read):
            try:
                ends = [read_ids(cells, "; --unknown-vertices drop leaves out such edges") for cells in chunk[:2]]
            except DataError:
                if context.request.unknown_vertices != "drop":
                    raise
                kept = np.flatnonzero(~(missing_ids(chunk[0].values) | missing_ids(chunk[1].values)))
                chunk, dropped = [_some_rows(cells, kept) for cells in chunk], dropped + len(chunk[0]) - len(kept)
                if not len(kept):
                    continue
                ends = [read_ids(cells) for cells in chunk[:2]]
            weights = read_numbers(chunk[2]) if len(columns) > 2 else None
            if weights is not None and not (good := (weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
                problem = "is negative, missing or infinite, so it cannot be a weight; or leave out --weight-column"
                raise chunk[2].error(int(np.argmin(good)), problem)
            yield ListedEdges(
                joined(ends), weights, chunk[0].where, times=None if time is None else read_times(chunk[-1])
            )
        if dropped:
            context.note(f"{dropped:,} edges of {table.name} lack an end, and were dropped")

    is_moot = bool(table.doubts) and _lists_first_edge_back(table, read, context.request)
    doubts = () if is_moot or not (doubt := table.doubt(columns[:2], settles_numbers=False)) else (doubt,)
    titles = (table.names[columns[0]], table.names[columns[1]]) if table.has_header else None
    return EdgeList(table.name, chunks, table.estimated_rows, len(columns) == 3, doubts=doubts, titles=titles)


def _lists_first_edge_back(table: Table, columns: list[int], request: GraphRequest) -> bool:
    """Then the graph is the same with the first row and without. A mere copy of that row may head another part."""
    first, *others = zip(*(table.sample[column].to_pylist() for column in columns), strict=False)
    is_merged = request.duplicates in (None, "merge") and not request.directed and not request.bipartite
    return is_merged and (first[1], first[0], *first[2:]) in others


def _some_rows(cells: Cells, rows: np.ndarray) -> Cells:
    return replace(cells, values=cells.values.take(rows), where=lambda row: cells.where(int(rows[row])))


def placed_edges(listed: EdgeList, ids: VertexIds, unknown: str, context: Context) -> Edges:
    """`unknown` ends the message about an id that is not a vertex."""

    def chunks() -> Iterator[Entries]:
        return (entries for entries, _ in placed_chunks(listed, ids, unknown, context))

    return Edges(listed.name, chunks, listed.count, listed.weighted)


def placed_chunks(
    listed: EdgeList, ids: VertexIds, unknown: str, context: Context
) -> Iterator[tuple[Entries, np.ndarray | None]]:
    """As `placed_edges`, with any times."""
    dropped = 0
    for chunk, positions in _looked_up(listed.chunks(), ids):
        count, known, times = len(positions) // 2, positions >= 0, chunk.times
        entries = Entries.of(positions[:count], positions[count:], chunk.weights)
        if not known.all():
            good = known[:count] & known[count:]
            if context.request.unknown_vertices != "drop":
                row = int(np.argmin(good))
                side = f"{SIDES[bool(known[row])]} " * bool(ids.num_sources)
                cause = ids.explain_missing(chunk.ends, row + count * bool(known[row]), unknown)
                raise DataError(f"{chunk.where(row)}: {side}{cause}")
            entries, dropped = entries.select(good), dropped + count - int(good.sum())
            times = None if times is None else times[good]
        if chunk.lone is not None and len(chunk.lone) and (ids.find(chunk.lone) < 0).any():
            context.note(f"vertices without edges that only {listed.name} lists were dropped")
        yield entries, times
    if dropped:
        context.note(f"{dropped:,} edges to unknown vertices were dropped")


def _looked_up(chunks: Iterator[ListedEdges], ids: VertexIds) -> Iterator[tuple[ListedEdges, np.ndarray]]:
    """Arrow hashes all the vertices for each search of text, so text is searched in batches of about their number."""
    batch: list[ListedEdges] = []
    waiting = 0

    def flush() -> Iterator[tuple[ListedEdges, np.ndarray]]:
        halves = [len(chunk.ends) // 2 for chunk in batch for _ in SIDES]
        sides = np.repeat(np.arange(len(halves)) % 2, halves) if ids.num_sources else 0
        positions = ids.find(batch[0].ends if len(batch) == 1 else joined([chunk.ends for chunk in batch]), sides)
        yield from zip(batch, np.split(positions, np.cumsum([len(chunk.ends) for chunk in batch])[:-1]), strict=True)

    for chunk in chunks:
        batch.append(chunk)
        waiting += len(chunk.ends)
        if not ids.is_text or waiting >= len(ids):
            yield from flush()
            batch, waiting = [], 0
    if batch:
        yield from flush()
