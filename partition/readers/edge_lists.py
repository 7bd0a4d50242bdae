"""Edges that name their ends by the user's ids: tables, and arrays of 2×E or E×2."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import Ids, VertexIds, joined
from dgcn.partition.raw import Context, Edges
from dgcn.partition.readers.arrays import Array
from dgcn.partition.readers.pieces import edge_axis, edge_blocks, whole_numbers
from dgcn.partition.tables import words
from dgcn.partition.tables.cells import has_fractions, read_ids, read_numbers
from dgcn.partition.tables.table import Cells, Table


class ListedEdges(NamedTuple):
    ends: Ids
    """The sources, then the targets."""
    weights: np.ndarray | None
    where: Callable[[int], str]
    in_doubt: str | None = None
    """The name of the file, if the first of these edges is its first line and may be a header."""


@dataclass(frozen=True)
class EdgeList:
    name: str
    chunks: Callable[[], Iterator[ListedEdges]]
    count: int
    weighted: bool = False
    numbered: bool = False
    """The ids are meant as row numbers from 0, so one that never appears is an isolated vertex."""

    def ends(self) -> Iterator[Ids]:
        return (chunk.ends for chunk in self.chunks())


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

    if context.request.weight_column:
        raise DataError(f"{name} is an array of ends, with no --weight-column; use a table or a SciPy matrix")
    return EdgeList(name, chunks, sum(array.shape[1 - edge_axis(array)] for array in arrays), numbered=True)


def joined_edge_list(lists: list[EdgeList], name: str) -> EdgeList:
    def chunks() -> Iterator[ListedEdges]:
        for listed in lists:
            yield from listed.chunks()

    numbered = all(listed.numbered for listed in lists)
    return EdgeList(name, chunks, sum(listed.count for listed in lists), lists[0].weighted, numbered)


def read_text_ids(values: np.ndarray, name: str) -> Ids:
    return read_ids(Cells(pa.array(values.astype(str).tolist(), pa.string()), "of ids", lambda _: name))


def _edge_numbers(name: str, start: int) -> Callable[[int], str]:
    return lambda row: f"{name}, edge {start + row}"


def table_edge_list(table: Table, context: Context) -> EdgeList:
    columns = _choose_columns(table, context)
    context.used |= {"source_column", "target_column", "weight_column"}

    def chunks() -> Iterator[ListedEdges]:
        in_doubt = table.name if table.first_row_in_doubt else None
        for sources, targets, *values in table.chunks(columns):
            weights = read_numbers(values[0]) if values else None
            if weights is not None and not (good := (weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
                problem = "is negative, missing or infinite, so it cannot be a weight; or leave out --weight-column"
                raise values[0].error(int(np.argmin(good)), problem)
            yield ListedEdges(joined([read_ids(sources), read_ids(targets)]), weights, sources.where, in_doubt)
            in_doubt = None

    return EdgeList(table.name, chunks, table.estimated_rows, len(columns) == 3)


def _choose_columns(table: Table, context: Context) -> list[int]:
    request = context.request
    weight = [table.column(request.weight_column, "--weight-column")] if request.weight_column else []
    ends: list[int | None] = []
    for text, flag, names in (
        (request.source_column, "--source-column", words.SOURCE),
        (request.target_column, "--target-column", words.TARGET),
    ):
        named = [column for column in table.named(names) if column not in weight]
        ends.append(table.column(text, flag) if text else named[0] if len(named) == 1 else None)
    if ends[0] == ends[1] and not (request.source_column and request.target_column):
        ends = [ends[0], None] if request.source_column else [None, ends[1]]
    row_numbers = table.named(words.ROW_NUMBER) if len(table.names) > 2 else []
    free = [column for column in range(len(table.names)) if column not in (*ends, *weight, *row_numbers)]
    guessed = ends.count(None)
    if len(free) < guessed:
        raise DataError(f"{table.name} has too few columns for edges; does it need --delimiter?")
    if len(free) > guessed > 0 and free[0] in table.named({"id", "edgeid", "index", "idx", "edge", "row", "no"}):
        raise DataError(
            f"{table.name}: column {table.title(free[0])} may number the edges or be their source; choose with"
            " --source-column and --target-column"
        )
    source, target = (free.pop(0) if end is None else end for end in ends)
    if len({source, target, *weight}) < 2 + len(weight):
        raise DataError(f"{table.name}: --source-column, --target-column and --weight-column must differ")
    for column, chosen in ((source, request.source_column), (target, request.target_column)):
        if not chosen and has_fractions(table.sample[column]):
            raise DataError(
                f"{table.name}: column {table.title(column)} holds fractions, not ids; choose with --source-column and"
                " --target-column"
            )
    if table.has_header or free:
        context.note(f"edges run from column {table.title(source)} to column {table.title(target)}")
    if free:
        hint = "" if weight else "; --weight-column makes one the weight"
        context.note(f"the edges' other columns ({', '.join(map(table.title, free[:8]))}) were ignored{hint}")
    return [source, target, *weight]


def placed_edges(listed: EdgeList, ids: VertexIds, unknown: str, context: Context) -> Edges:
    """`unknown` ends the message about an id that is not a vertex."""
    drops = context.request.unknown_vertices == "drop"
    # Only text is ever taken for a header, and other files would tell which ids are vertices.
    watched = ids.is_text and not (context.request.features or context.request.labels)

    def chunks() -> Iterator[Entries]:
        dropped, first_lines, mentioned = 0, dict[str, np.ndarray](), np.zeros(len(ids), bool)
        for chunk, positions in _looked_up(listed.chunks(), ids):
            count, known = len(positions) // 2, positions >= 0
            entries = Entries.of(positions[:count], positions[count:], chunk.weights)
            if not known.all():
                good = known[:count] & known[count:]
                if not drops:
                    row = int(np.argmin(good))
                    cause = ids.explain_missing(chunk.ends, row + count * bool(known[row]), unknown)
                    header = ", or say --header edges" if chunk.in_doubt else ""
                    raise DataError(f"{chunk.where(row)}: {cause}{header if row == 0 else ''}")
                entries, dropped = entries.select(good), dropped + count - int(good.sum())
            if chunk.in_doubt:
                first_lines[chunk.in_doubt] = positions[[0, count]]
                positions = np.delete(positions, [0, count])
            if watched:
                mentioned[positions[positions >= 0]] = True
            yield entries
        if dropped:
            context.note(f"{dropped:,} edges to unknown vertices were dropped")
        for name, ends in first_lines.items():
            if watched and ends.min() >= 0 and not mentioned[ends].any():
                raise DataError(
                    f"{name}: {ids.spell(ends[0])} and {ids.spell(ends[1])} appear only in the first line, which may"
                    " be a header; say --header edges or --no-header edges"
                )

    return Edges(listed.name, chunks, listed.count, listed.weighted)


def _looked_up(chunks: Iterator[ListedEdges], ids: VertexIds) -> Iterator[tuple[ListedEdges, np.ndarray]]:
    """Arrow hashes all the vertices for each search of text, so text is searched in batches of about their number."""
    batch: list[ListedEdges] = []
    waiting = 0

    def flush() -> Iterator[tuple[ListedEdges, np.ndarray]]:
        positions = ids.find(batch[0].ends if len(batch) == 1 else joined([chunk.ends for chunk in batch]))
        yield from zip(batch, np.split(positions, np.cumsum([len(chunk.ends) for chunk in batch])[:-1]), strict=True)

    for chunk in chunks:
        batch.append(chunk)
        waiting += len(chunk.ends)
        if not ids.is_text or waiting >= len(ids):
            yield from flush()
            batch, waiting = [], 0
    if batch:
        yield from flush()
