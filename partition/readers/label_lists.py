"""Labels that are a list for each vertex, read a chunk at a time so that they stay within `--memory`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.ids import VertexIds, as_text, text_order
from dgcn.partition.label_bits import LabelBits, is_binary
from dgcn.partition.missing_labels import missing_numbers, missing_words
from dgcn.partition.raw import Context, Labels
from dgcn.partition.tables import cells as parse
from dgcn.partition.tables.table import Cells, Table

MOST_LISTED_LABELS = 10_000
_MARKS = r"\s*[;|,]\s*"


class _Chunk(NamedTuple):
    vertices: np.ndarray
    """Each row's position, or −1."""
    lengths: np.ndarray
    items: Cells


def has_lists(values: pa.Array) -> bool:
    return parse.is_list(values) or (parse.is_text(values) and bool(parse.matches(values, r"^\[").any()))


def listed_labels(
    table: Table, column: Callable[[], Iterator[Cells]], ids: VertexIds, positions: np.ndarray, task: str | None
) -> Labels:
    """Vectors of one length are the label columns; other lists name each vertex's labels."""
    context, bracketed, spaced = table.flags.context, parse.is_list(next(column()).values), False
    if not bracketed:
        bracketed, spaced = _spelling(column())

    def chunks() -> Iterator[_Chunk]:
        start = 0
        for cells in column():
            if not pa.types.is_null(cells.values.type):
                cells = replace(cells, decimal=None)
                lists = parse.read_lists(cells) if spaced else parse.read_lists(cells, _MARKS)
                yield _Chunk(positions[start : start + len(cells)], *lists)
            start += len(cells)

    named = table.flags.peek("label_layout") == "lists"
    if not named and (vectors := _vector_shape(chunks(), bracketed, task, context)):
        return Labels(table.name, _vectors(chunks(), *vectors, ids, table.name))
    return _named(chunks, len(ids), table.name, context)


def _spelling(column: Iterator[Cells]) -> tuple[bool, bool]:
    """Whether any list is in brackets, and whether spaces part the items, as they do only among numbers."""
    bracketed, spaced = False, True
    for cells in column:
        if parse.is_text(cells.values):
            bracketed = bracketed or has_lists(cells.values)
            spaced = spaced and bool(
                parse.matches(parse.read_lists(replace(cells, decimal=None), _MARKS)[1].values, r"^[-\d.\s]+$").all()
            )
    return bracketed, spaced


def _vector_shape(
    chunks: Iterator[_Chunk], bracketed: bool, task: str | None, context: Context
) -> tuple[int, bool] | None:
    """The vectors' length and whether they hold only 0 and 1, or None if the lists are names."""
    sizes, binary, signs, fractions = set[int](), True, True, False
    for _, lengths, items in chunks:
        sizes.update(np.unique(lengths[lengths >= 0]).tolist())
        if len(sizes) > 1 or parse.share_of_numbers(items.values) < 1 or min(sizes, default=2) <= 1 - bracketed:
            return None
        if not is_binary(numbers := parse.read_numbers(items)):
            binary, fractions = False, fractions or bool(np.any(np.isinf(numbers) | (numbers != np.floor(numbers))))
            signs = signs and bool((np.isin(numbers, (-1, 0, 1)) | missing_numbers(numbers, context)).all())
    if sizes and (task == "regression" or min(sizes) == 1 or fractions or signs):
        return min(sizes), binary and min(sizes) > 1
    return None


def _vectors(chunks: Iterator[_Chunk], width: int, binary: bool, ids: VertexIds, name: str) -> np.ndarray | LabelBits:
    bits = LabelBits.unlabelled(len(ids), width) if binary else None
    values = np.full((0 if binary else len(ids), width), np.nan)
    placed, seen = values if bits is None else bits, np.zeros(len(ids), bool)
    for vertices, lengths, items in chunks:
        kept = vertices[lengths >= 0] >= 0
        vertices, rows = vertices[lengths >= 0][kept], parse.read_numbers(items).reshape(-1, width)[kept]
        new = ~seen[vertices]
        seen[vertices] = True
        if bits is None:
            values[vertices[new]] = rows[new]
        else:
            bits.set_rows(vertices[new], rows[new])
        theirs = placed[vertices]
        if (differs := ((theirs != rows) & ~(np.isnan(theirs) & np.isnan(rows))).any(axis=1)).any():
            raise DataError(f"{name} gives vertex {ids.spell(vertices[differs.argmax()])} different labels")
    return placed


def _named(chunks: Callable[[], Iterator[_Chunk]], count: int, name: str, context: Context) -> Labels:
    names = pa.array([], pa.large_string())
    for chunk in chunks():
        names = pc.unique(pa.concat_arrays([names, _item_text(chunk.items)]))
        if len(names) > MOST_LISTED_LABELS or names.null_count:
            raise DataError(f"{name} lists more than {MOST_LISTED_LABELS:,} different labels, or an empty one")
    if not context.request.legacy and any(marks := missing_words(names.to_pylist(), context, typed=True)):
        spelt = " and ".join(map(repr, names.filter(pa.array(marks)).to_pylist()))
        context.note(f"in the lists of {name}, {spelt} stands for a missing label (see --missing-label)")
        names = names.filter(pc.invert(pa.array(marks)))
    names = names.take(text_order(names))
    labels = LabelBits.unlabelled(count, len(names))
    for vertices, lengths, items in chunks():
        rows = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0))
        columns = pc.index_in(_item_text(items), value_set=names).fill_null(-1).to_numpy()
        kept = (columns >= 0) & (vertices[rows] >= 0)
        labels.set_ones(vertices[rows[kept]], columns[kept])
        labels.known[vertices[rows[kept]]] = True
        labels.known[vertices[(lengths == 0) & (vertices >= 0)]] = True
    return Labels(name, labels, names.to_pylist(), "multilabel", listed=True)


def _item_text(items: Cells) -> pa.Array:
    return pc.utf8_trim(as_text(items.values), "'\" ")
