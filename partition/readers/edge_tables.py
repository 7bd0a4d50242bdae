"""How a table holds edges: in two of its columns, in its two rows, or as an adjacency matrix."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import scipy.sparse

from dgcn.errors import DataError
from dgcn.partition.ids import VertexIds, joined
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.edge_lists import EdgeList, ListedEdges, table_edge_list
from dgcn.partition.readers.sparse import SparseMatrix, adjacency_ids, matrix_edges
from dgcn.partition.tables import cells as parse
from dgcn.partition.tables import words
from dgcn.partition.tables.table import Cells, Table

_ADVICE = "choose with --source-column and --target-column"
_EDGE_NUMBERS = frozenset({"id", "edgeid", "index", "idx", "edge", "row", "no"})


def read_edge_table(table: Table, context: Context) -> RawGraph | EdgeList:
    row_names = table.named(words.ROW_NUMBER)[:1] if len(table.names) > 2 else []
    columns = [column for column in range(len(table.names)) if column not in row_names]
    chosen = [
        None if (text := table.flags.get(f"{part}_column")) is None else table.column(text, f"--{part}-column")
        for part in ("source", "target", "weight")
    ]
    layout = table.flags.get("edge_layout")
    time = None
    if layout not in ("rows", "matrix") and (text := table.flags.get("time_column")):
        if (time := table.column(text, "--time-column")) in chosen[:2]:
            raise DataError(f"{table.name}: --time-column must differ from --source-column and --target-column")
        columns, layout = [column for column in columns if column != time], "list"
    is_labelled = row_names and table.sample[0][:1].to_pylist() == table.names[1:2]
    if layout is None and chosen == [None] * 3 and (is_labelled or not table.named(words.SOURCE | words.TARGET)):
        _ask_about_layout(table, columns)
    if layout not in ("rows", "matrix"):
        return table_edge_list(table, _choose_columns(table, columns, *chosen), context, time)
    if chosen != [None] * 3:
        raise DataError(f"{table.name} has no columns of ends or weights under --edge-layout {layout}")
    rows = sum(len(cells) for (cells,) in table.chunks([0]))
    wanted = 2 if layout == "rows" else len(columns)
    if table.doubts and rows == wanted + 1:
        table.ask_about_header(f"there is one row more than the {wanted:,} of this layout")
    if rows != wanted and not context.glance:
        raise DataError(f"{table.name} has {rows:,} rows, where --edge-layout {layout} needs {wanted:,}")
    return _two_rows(table, columns) if layout == "rows" else _matrix(table, columns, row_names, context)


def _ask_about_layout(table: Table, columns: list[int]) -> None:
    width = len(columns)
    if width < 3 or table.estimated_rows > 4 * width + 64:
        return
    counted = table.estimated_rows - 1 if table.flags.context.glance else sum(len(c) for (c,) in table.chunks([0]))
    rows, first = {counted, counted - bool(table.doubts)}, [table.sample[column] for column in columns[:3]]
    numeric = [parse.share_of_numbers(values) == 1 for values in first]
    if width in rows and all(numeric):
        cells = [list(map(str, values.to_pylist()[-width:])) for values in first]
        # Three weighted edges are 3×3 too, but seldom have zeros down the diagonal.
        if width > 3 or all(not column[place].strip("0.e+") for place, column in enumerate(cells)):
            _ask(table, "matrix", f"an adjacency matrix of {width:,} vertices")
    is_unnamed = not table.has_header or table.names[columns[-1]] == str(width - 1)
    if 2 in rows and is_unnamed and len(set(numeric)) == 1 and not any(map(parse.has_fractions, first)):
        _ask(table, "rows", f"the sources and targets of {width:,} edges")


def _ask(table: Table, layout: str, meaning: str) -> None:
    choices = table.flags.either("edge_layout", layout, "list")
    table.flags.ask(f"{table.name} may be {meaning}, or have a row for each edge; say {choices}")


def _choose_columns(
    table: Table, columns: list[int], source: int | None, target: int | None, weight: int | None
) -> list[int]:
    given, weights = {source, target} - {None}, [] if weight is None else [weight]
    ends = [source, target]
    for end, names in enumerate((words.SOURCE, words.TARGET)):
        if ends[end] is None and len(named := [c for c in table.named(names) if c not in (*ends, weight)]) == 1:
            ends[end] = named[0]
    if ends == [None, None] and table.flags.context.request.bipartite:
        sides = words.choosers_and_chosen({column: table.names[column] for column in columns})
        if sum(map(len, sides)) > 2:
            raise DataError(f"{table.name} has several columns that may be a side; {_ADVICE}")
        ends = [side[0] for side in sides] if all(sides) else ends
    free, unnamed = [column for column in columns if column not in (*ends, weight)], ends.count(None)
    if len(free) < unnamed:
        raise DataError(
            f"{table.name} has too few columns for edges; does it need --delimiter, or --edge-layout adjlist?"
        )
    source, target = (free.pop(0) if end is None else end for end in ends)
    if len({source, target, *weights}) < 2 + len(weights):
        raise DataError(f"{table.name}: --source-column, --target-column and --weight-column must differ")
    for column in {source, target} - given:
        if parse.has_fractions(table.sample[column]):
            raise DataError(f"{table.name}: column {table.title(column)} holds fractions, not ids; {_ADVICE}")
    if free and unnamed and not given and (rival := _rival_ends(table, source, target, free)):
        pairs = [" and ".join(map(table.title, pair)) for pair in ((source, target), rival)]
        table.flags.ask(f"{table.name}: the edges' ends may be columns {pairs[0]}, or {pairs[1]}; {_ADVICE}")
    context = table.flags.context
    if table.has_header or free:
        context.note(f"edges run from column {table.title(source)} to column {table.title(target)}")
    if free:
        hint = "" if weights else "; --weight-column makes one the weight"
        listed = ", ".join(map(table.title, free[:8])) + f" and {len(free) - 8:,} more" * (len(free) > 8)
        context.note(f"the edges' other columns ({listed}) were ignored{hint}")
    return [source, target, *weights]


def _rival_ends(table: Table, source: int, target: int, free: list[int]) -> tuple[int, int] | None:
    """Two columns that the cells or names make at least as likely as those that were chosen by their place."""
    first, second, third = sorted((source, target, free[0]))
    if third != free[0]:
        return first, second
    cells = {column: list(map(str, table.sample[column].to_pylist())) for column in (first, second, *free[:8])}
    start = int(cells[first][:1] == ["1"])  # R and SQL count from 1.
    counts = len(cells[first]) > 3 and cells[first] == [str(start + row) for row in range(len(cells[first]))]
    is_chain = cells[second][:-1] == cells[first][1:]
    if first in table.named(_EDGE_NUMBERS) or (counts and not is_chain and _may_be_ids(table, third, second)):
        return second, third
    numeric = all(parse.share_of_numbers(table.sample[column]) == 1 for column in (first, second))
    if numeric or not set(cells[first]).isdisjoint(cells[second]):
        return None
    pairs = ((end, other) for other in free[:8] for end in (first, second))
    return next((pair for pair in pairs if not set(cells[pair[0]]).isdisjoint(cells[pair[1]])), None)


def _may_be_ids(table: Table, column: int, like: int) -> bool:
    values, others = table.sample[column], table.sample[like]
    is_alike = parse.share_of_numbers(values) == parse.share_of_numbers(others)
    return is_alike and not parse.has_fractions(values) and column not in table.named(words.WEIGHT)


def _across(chunk: list[Cells]) -> Cells:
    """The columns one after another."""
    kinds = {cells.values.type for cells in chunk}
    values = pa.concat_arrays([cells.values.cast(pa.string()) if len(kinds) > 1 else cells.values for cells in chunk])
    return Cells(values, "of edges", lambda cell: chunk[0].where(cell % len(chunk[0])), chunk[0].decimal)


def _two_rows(table: Table, columns: list[int]) -> EdgeList:
    def chunks() -> Iterator[ListedEdges]:
        rows = []
        for chunk in table.chunks(columns):
            ids, height = parse.read_ids(_across(chunk)), len(chunk[0])
            rows += [ids.take(np.arange(row, len(ids), height)) for row in range(height)]
        yield ListedEdges(joined(rows), None, lambda edge: f"{table.name}, edge {edge}")

    return EdgeList(table.name, chunks, len(columns))


def _matrix(table: Table, columns: list[int], row_names: list[int], context: Context) -> RawGraph:
    """Its entries stay in memory, but not its zeros."""
    blocks = []
    for chunk in table.chunks(columns):
        values = parse.read_numbers(_across(chunk)).reshape(len(columns), -1).T
        blocks.append(scipy.sparse.coo_matrix(np.nan_to_num(values, posinf=np.inf, neginf=-np.inf)))
    entries = scipy.sparse.vstack(blocks).tocoo()
    entries.resize(len(columns), len(columns))  # A dry run reads only the first rows.
    if not table.has_header:
        matrix = SparseMatrix.from_scipy(table.name, entries)
        return RawGraph(adjacency_ids(matrix), matrix_edges(matrix, context))
    names = pa.array([table.names[column] for column in columns])
    targets = parse.read_ids(Cells(names, "names", lambda _: table.name))
    sources = joined([parse.read_ids(cells) for (cells,) in table.chunks(row_names)]) if row_names else targets
    ids = VertexIds.among([targets])
    rows, places = ids.find(sources), ids.find(targets)
    if len(ids) < len(columns) or rows.min() < 0 or len(np.unique(rows)) < len(rows):
        raise DataError(f"{table.name}: the rows and the columns of a matrix must name the same vertices, each once")
    entries = scipy.sparse.coo_matrix((entries.data, (rows[entries.row], places[entries.col])), entries.shape)
    return RawGraph(ids, matrix_edges(SparseMatrix.from_scipy(table.name, entries), context))
