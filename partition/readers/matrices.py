"""Adjacency matrices as text: Matrix Market and METIS. Both count vertices from 1."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.files import reading, text_blocks
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges, RawGraph
from dgcn.partition.readers.sparse import SparseMatrix, adjacency_ids, matrix_edges, valued_edges
from dgcn.partition.tables.cells import read_numbers
from dgcn.partition.tables.delimited import TextTable
from dgcn.partition.tables.dialect import Dialect
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import Cells

_BLOCK_BYTES = 1 << 20


def load_matrix_market(path: Path) -> SparseMatrix:
    """The whole matrix in memory."""
    import scipy.io

    with reading(path):
        text = b"".join(text_blocks(path, _BLOCK_BYTES))
        rows, columns, entries, layout, *_ = scipy.io.mminfo(io.BytesIO(text))
        if (rows * columns // 2 if layout == "array" else entries) > len(text):
            raise DataError(f"{path} is truncated: it is too short for the size that it declares")
        return SparseMatrix.from_scipy(str(path), scipy.io.mmread(io.BytesIO(text)))


def read_matrix_market(path: Path, context: Context) -> RawGraph:
    banner = next(text_blocks(path, 1 << 12), b"").decode().lower().split()[:5]
    if len(banner) < 5 or not banner[0].endswith("%matrixmarket"):
        raise DataError(f"{path}, line 1: a Matrix Market file starts with %%MatrixMarket matrix coordinate …")
    layout, field, symmetry = banner[2:]
    if layout == "array":
        matrix = load_matrix_market(path)
        return RawGraph(adjacency_ids(matrix, 1), matrix_edges(matrix, context))
    if (field == "complex" or symmetry == "skew-symmetric") and not context.request.ignore_weights:
        raise DataError(f"{path} is {field} {symmetry}, so its values cannot be weights; say --ignore-weights")
    line, (rows, columns, count) = _sizes(path, 3, 3, "rows, columns and entries")
    if rows != columns:
        raise DataError(f"{path} is {rows:,} × {columns:,}, but an adjacency matrix is square")
    ids, width = VertexIds.numbered(rows, path, 1), {"pattern": 2, "complex": 4}.get(field, 3)
    decimal = FileFlags(context, "edges", str(path)).get("decimal")
    table = TextTable(str(path), [(path, Dialect(" ", width, line))], context, decimal)
    valued, general = width == 3, symmetry == "general"

    def chunks() -> Iterator[Entries]:
        seen = 0
        for sources, targets, *values in table.chunks(range(3 if valued else 2)):
            weights = read_numbers(values[0]) if valued else None
            with np.errstate(over="ignore"):
                entries = Entries.of(_vertices(sources, rows), _vertices(targets, rows), weights)
            seen += len(sources)
            yield entries
            if not general:
                yield entries.select(entries.sources != entries.destinations).transposed()
        if seen != count:
            raise DataError(f"{path} declares {count:,} entries in line {line} and has {seen:,}; is it truncated?")

    listed = min(count, table.estimated_rows * 2) * (1 if general else 2)
    edges = Edges(str(path), chunks, listed, valued, "matrix", one_way=general)
    return RawGraph(ids, valued_edges(edges, context) if valued else edges)


def read_metis(path: Path, context: Context) -> RawGraph:
    header_line, (count, pairs, *options) = _sizes(path, 2, 4, "vertices, edges and an optional format")
    code = str(options[0] if options else 0).zfill(3)
    if len(code) > 3 or not set(code) <= {"0", "1"}:
        raise DataError(f"{path}, line {header_line}: the METIS format {code} is not three digits of 0 and 1")
    has_sizes, has_vertex_weights, has_weights = (digit == "1" for digit in code)
    skipped = has_sizes + has_vertex_weights * (options[1] if len(options) > 1 else 1)
    ids, stride = VertexIds.numbered(count, path, 1), 2 if has_weights else 1
    weighted = has_weights and not context.request.ignore_weights

    def chunks() -> Iterator[Entries]:
        vertex = seen = 0
        for numbers, lengths, items in _metis_lines(
            path, header_line, min(_BLOCK_BYTES, context.workspace.block_bytes)
        ):
            owners = vertex + np.arange(len(lengths))
            extra = (owners >= count) & (lengths > 0)
            if (bad := extra | ((lengths > 0) & ((lengths < skipped) | ((lengths - skipped) % stride != 0)))).any():
                cause = f"more than {count:,} vertices" if extra[bad.argmax()] else f"a value too few for format {code}"
                raise DataError(f"{path}, line {numbers[bad.argmax()]}: {cause}")
            places = np.arange(len(items)) - np.repeat(np.cumsum(lengths) - lengths, lengths) - skipped
            picks = np.flatnonzero((places >= 0) & (places % stride == 0))
            lines = np.repeat(numbers, lengths)[picks]
            neighbours = Cells(items.take(picks), "of neighbours", functools.partial(_where, path, lines))
            weights = replace(neighbours, values=items.take(picks + 1), column="of weights") if weighted else None
            values = None if weights is None else read_numbers(weights)
            yield Entries.of(_vertices(neighbours, count), np.repeat(owners, lengths)[picks], values)
            vertex, seen = vertex + len(lengths), seen + len(picks)
        if seen != 2 * pairs:
            raise DataError(
                f"{path} declares {pairs:,} edges, so its lines should list {2 * pairs:,} neighbours, and they list"
                f" {seen:,}; is it truncated? Give an edge list another suffix, such as .txt"
            )

    if skipped:
        context.note(f"the vertex weights in {path} were ignored")
    return RawGraph(ids, Edges(str(path), chunks, min(2 * pairs, 8 * path.stat().st_size), weighted, one_way=False))


def _metis_lines(path: Path, header_line: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, pa.Array]]:
    """The line number and item count of each vertex, and all the items. A blank line is a vertex."""
    first = 1
    for block in text_blocks(path, size):
        lines = pc.ascii_trim_whitespace(pa.array(block.split(b"\n")[:-1]).cast(pa.string()))
        numbers, first = first + np.arange(len(lines)), first + len(lines)
        kept = (numbers > header_line) & ~pc.starts_with(lines, "%").to_numpy(zero_copy_only=False)
        lines = lines.filter(pa.array(kept))
        split = pc.ascii_split_whitespace(pc.if_else(pc.equal(lines, ""), None, lines))
        yield numbers[kept], pc.list_value_length(split).fill_null(0).to_numpy(), split.flatten()


def _where(path: Path, lines: np.ndarray, item: int) -> str:
    return f"{path}, line {lines[item]}"


def _sizes(path: Path, least: int, most: int, meaning: str) -> tuple[int, list[int]]:
    """The first line that is not a comment: its number, from 1, and its integers."""
    lines = itertools.chain.from_iterable(block.split(b"\n")[:-1] for block in text_blocks(path, 1 << 12))
    for number, line in enumerate(lines, 1):
        if (words := line.split()) and not words[0].startswith(b"%"):
            if not least <= len(words) <= most or not all(word.isdigit() and len(word) < 20 for word in words):
                raise DataError(
                    f"{path}, line {number}: {line[:60].decode(errors='replace')!r} should be the {meaning}"
                )
            return number, list(map(int, words))
    raise DataError(f"{path} is empty or truncated: it lacks the line with the {meaning}")


def _vertices(cells: Cells, count: int) -> np.ndarray:
    numbers = read_numbers(cells)
    if not (good := (numbers >= 1) & (numbers <= count) & (numbers == np.floor(numbers))).all():
        raise cells.error(int(np.argmin(good)), f"is not one of the vertices 1 to {count:,}")
    return numbers.astype(np.int32) - 1
