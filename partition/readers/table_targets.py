"""A table's columns as labels and as splits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn._util.units import first_few
from dgcn.errors import DataError
from dgcn.partition.ids import VertexIds, as_text
from dgcn.partition.labels import ROLE_NAMES
from dgcn.partition.missing_labels import missing_words
from dgcn.partition.raw import Context, Labels
from dgcn.partition.readers.label_lists import has_lists, listed_labels
from dgcn.partition.readers.pieces import coded_labels, require_plain_codes, splits_from_sets
from dgcn.partition.readers.vertex_files import KeyedTable, VertexFile, first_conflict, scattered
from dgcn.partition.tables import cells as parse
from dgcn.partition.tables import words
from dgcn.partition.tables.table import Cells, Table

_FEWEST_NAMES = 5
_NO_SPLIT = {*words.MISSING, "0", "-1", "unlabeled", "unlabelled", "unused"}


def label_columns(keyed: KeyedTable, context: Context, *, alone: bool, required: bool) -> list[int]:
    """`alone` says that the table holds no features, so that any column not otherwise used is a label."""
    table, chosen = keyed.table, context.request.label_column
    if chosen:
        return [] if chosen == "none" and table.lookup(chosen) is None else table.columns(chosen, "--label-column")
    named = keyed.named(words.LABEL) or (keyed.named(words.WEAK_LABEL) if required else [])
    if len(named) > 1:
        titles = " and ".join(map(table.title, named[:2]))
        raise DataError(f"{table.name}: both {titles} may hold the labels; choose with --label-column")
    if named and len(keyed.others) > 1 and not context.request.task and not context.schema:
        _ask_if_names(table, named[0])
    if not named and alone:
        splits = set(named_split_columns(keyed))
        named = [column for column in keyed.others if column not in splits]
    if not named and required:
        raise DataError(f"{table.name}: say which column holds the labels with --label-column")
    return named


def _ask_if_names(table: Table, column: int) -> None:
    """Gephi and Cytoscape call a vertex's name its label."""
    values = table.sample[column]
    if not parse.is_text(values) or parse.share_of_numbers(values) > 0.5 or parse.matches(values, r"^\[").any():
        return
    if len(values) >= _FEWEST_NAMES and len(values.unique()) > 0.9 * len(values):
        table.flags.ask(
            f"{table.name}: column {table.title(column)} differs from row to row ({values[0]}, {values[1]}, …), so it"
            " may hold names and not classes; choose a column with --label-column, or say --label-column none"
        )


def named_split_columns(keyed: KeyedTable) -> list[int]:
    """A column called role may as well be a feature, so its cells must be roles too."""
    table, found = keyed.table, []
    for column in keyed.others if table.has_header else keyed.named(words.SPLIT):
        name, sample = words.plain(table.names[column]).rstrip("0123456789"), table.sample[column]
        if name in words.SPLIT and not parse.is_list(sample):
            cells = {str(cell).lower() for cell in sample.unique().to_pylist()}
            if name.startswith("split") or cells & words.ROLES.keys():
                found.append(column)
    masks = [column for column in keyed.others if table.has_header and words.role_of(table.names[column])]
    return found or (masks if any(len(table.names[column]) > 4 for column in masks) else [])


def table_labels(keyed: KeyedTable, columns: list[int], context: Context) -> VertexFile[Labels]:
    table = keyed.table
    task = context.schema["task"] if context.schema else context.request.task

    def list_cells() -> Iterator[Cells]:
        return (_without_marks(cells, table) for (cells,) in table.chunks(columns))

    def place(ids: VertexIds, positions: np.ndarray) -> Labels:
        context.note(f"the labels are column {', '.join(map(table.title, columns[:8]))} of {table.name}")
        if len(columns) > 1:
            advice = "; choose one column with --label-column"
            chunks = ([_without_marks(cells, table) for cells in chunk] for chunk in table.chunks(columns))
            blocks = [np.stack([parse.read_numbers(cells, advice) for cells in chunk], 1) for chunk in chunks]
            names = [table.names[column] for column in columns] if table.has_header else None
            labels = Labels(table.name, np.concatenate(blocks), names)
        else:
            listed = task == "multilabel" or has_lists(table.sample[columns[0]])
            cells = None if listed else _without_marks(keyed.whole_column(columns[0]), table, noted=True)
            if cells is None or has_lists(cells.values):
                return listed_labels(table, list_cells, ids, positions, task)
            labels = _single_labels(table, cells, task, context)
        values = labels.values[:]
        placed = scattered(values, positions, len(ids), np.nan if values.dtype.kind == "f" else -1)
        if (row := first_conflict(values, placed, positions)) is not None:
            raise DataError(
                f"{table.name} gives vertex {ids.spell(positions[row])} different labels; if a vertex may have several,"
                " say --task multilabel"
            )
        return replace(labels, values=placed)

    return keyed.file(place)


def _without_marks(cells: Cells, table: Table, noted: bool = False) -> Cells:
    """Empties the words that stand for a missing label. Marks that are numbers are left to `settle_labels`."""
    values, context = cells.values, table.flags.context
    if not parse.is_text(values):
        return cells
    spelt = values.filter(pa.array(~parse.matches(values, parse.NUMBER))).drop_null().unique().to_pylist()
    marks = list(itertools.compress(spelt, missing_words(spelt, context, typed=_is_typed(table))))
    missing = pc.is_in(values, pa.array(marks, values.type))
    if noted and any(marks):
        count, listed = pc.sum(missing).as_py(), " or ".join(map(repr, marks[:8]))
        context.note(f"{count:,} labels in {table.name} are {listed}, and so missing (see --missing-label)")
    return replace(cells, values=pc.if_else(missing, None, values))


def _is_typed(table: Table) -> bool:
    return table.typed and not table.flags.legacy


def _single_labels(table: Table, cells: Cells, task: str | None, context: Context) -> Labels:
    name, values = table.name, cells.values
    exact = _is_typed(table) or context.request.missing_label is not None
    has_words = exact and parse.is_text(values) and parse.is_missing(values).sum() > values.null_count
    padded = parse.is_text(values) and parse.matches(values, r"^0\d").any()
    if task == "regression" or (
        parse.share_of_numbers(values) == 1 and not padded and not has_words and not pa.types.is_boolean(values.type)
    ):
        numbers = parse.read_numbers(cells)
        if task == "regression" or not np.any(np.isfinite(numbers) & (np.abs(numbers) > 2.0**53)):
            return Labels(name, numbers)
    try:
        coded = pc.dictionary_encode(as_text(values))
    except pa.ArrowException:
        raise cells.error(0, "cannot be a label") from None
    labels = coded_labels(
        name, coded.dictionary.to_pylist(), coded.indices.fill_null(-1).to_numpy(), context, typed=_is_typed(table)
    )
    names = labels.names or []
    if task is None and len(names) > 2 and 0.5 < parse.share_of_numbers(pa.array(names)) < 1:
        row = int(np.argmin(parse.matches(values, parse.NUMBER) | parse.is_missing(values)))
        raise cells.error(
            row, "is text among numbers; name it in --missing-label if it is missing, or say --task multiclass"
        )
    context.note(f"the {len(names):,} classes are {first_few(names, 8, repr)}")
    return labels


def table_splits(keyed: KeyedTable, columns: list[int], context: Context) -> VertexFile[np.ndarray]:
    table = keyed.table

    def place(ids: VertexIds, positions: np.ndarray) -> np.ndarray:
        context.note(f"the splits are column {', '.join(map(table.title, columns[:8]))} of {table.name}")
        roles = [words.role_of(table.names[column]) for column in columns]
        if all(roles) and len(set(roles)) == len(roles):
            members = (positions[_is_member(keyed.whole_column(column))] for column in columns)
            return _from_members(dict(zip(filter(None, roles), members, strict=True)), ids, table.name)
        splits = []
        for column in columns:
            codes = role_codes(keyed.whole_column(column))
            splits.append(_from_members({role: positions[codes == role] for role in ROLE_NAMES}, ids, table.name))
        return np.hstack(splits)

    return keyed.file(place)


def _is_member(cells: Cells) -> np.ndarray:
    values = np.nan_to_num(parse.read_numbers(cells))
    if not (good := np.isin(values, (0, 1))).all():
        raise cells.error(int(np.argmin(good)), "is neither 0 nor 1, so the column is no mask")
    return values == 1


def _from_members(members: dict[int, np.ndarray], ids: VertexIds, name: str) -> np.ndarray:
    masks = {role: scattered(np.ones(len(rows), bool), rows, len(ids), False) for role, rows in members.items()}
    return splits_from_sets(masks, ids, name)


def role_codes(cells: Cells) -> np.ndarray:
    try:
        coded = pc.dictionary_encode(pc.utf8_lower(as_text(cells.values)).fill_null(""))
    except pa.ArrowException:
        raise cells.error(0, "cannot name a split") from None
    spelt = [word.removesuffix(".0") for word in coded.dictionary.to_pylist()]
    known = {**dict.fromkeys(_NO_SPLIT, 0), **words.ROLES, "1": 1, "2": 2, "3": 3}
    codes = np.array([known.get(word, -1) for word in spelt])[coded.indices.to_numpy()]
    if codes.min() < 0:
        raise cells.error(int(np.argmin(codes)), "is not train, val, test or empty; is --split-column the right one?")
    if "0" in spelt and not words.ROLES.keys() & set(spelt):
        require_plain_codes(codes, cells.where(0).rpartition(",")[0])
    return codes.astype(np.uint8)
