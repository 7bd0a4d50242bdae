"""A table's columns as features: numbers, categories, and lists in one cell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError, UsageError
from dgcn.partition.ids import VertexIds, as_text, text_order
from dgcn.partition.raw import MAX_WIDTH, Context, FeatureBlocks, Features, UnfittedFeatures
from dgcn.partition.readers.vertex_files import KeyedTable, VertexFile
from dgcn.partition.spill import spans
from dgcn.partition.tables import cells as parse
from dgcn.partition.tables.table import Cells, Table

MOST_CATEGORIES = 10_000

Spec = dict[str, Any]
"""One column in a schema: its `name`, `position`, `kind` and `width`, and any `categories`."""


def table_features(keyed: KeyedTable, taken: list[int], context: Context) -> VertexFile[UnfittedFeatures | None]:
    """`taken` are the columns that hold labels or splits."""
    table, trained = keyed.table, context.schema and context.schema["features"]["encoding"]
    others, targets = set(keyed.others), set(taken)
    columns = sorted(others - targets)
    if context.request.feature_columns:
        columns = table.columns(context.request.feature_columns, "--feature-columns")
        if leaked := [column for column in columns if column in targets]:
            raise DataError(
                f"{table.name}: column {table.title(leaked[0])} holds labels or splits, so it is no feature"
            )
    if trained:
        chosen, columns = columns, _trained_columns(table, columns, keyed.others, trained)
        _refuse_other_encoding(table, chosen, dict(zip(columns, trained["columns"], strict=True)), context)
    id_column = next((table.names[column] for column in range(len(table.names)) if column not in others), None)

    def place(ids: VertexIds, positions: np.ndarray) -> UnfittedFeatures | None:
        absent = _absent_vertices(table, ids, positions, context)

        def fit(trains: np.ndarray) -> Features:
            specs = (
                trained["columns"] if trained else _fit(table, columns, trains[positions] & (positions >= 0), context)
            )
            if (width := sum(spec["width"] for spec in specs)) > MAX_WIDTH:
                raise DataError(f"{table.name} gives {width:,} features; the limit is {MAX_WIDTH:,}")
            encoding = trained or {
                "id": id_column,
                "named": table.has_header,
                "table_width": len(table.names),
                "columns": specs,
            }

            def blocks() -> FeatureBlocks:
                yield from _blocks(table, columns, specs, positions, context)
                for start, stop in spans(len(absent), context.workspace.block_rows(width)):
                    yield absent[start:stop], np.full((stop - start, width), np.nan, np.float32)

            return Features(table.name, width, blocks, _names(specs) if encoding["named"] else None, encoding)

        return fit if columns else None

    return keyed.file(place)


def _trained_columns(table: Table, chosen: list[int], others: list[int], trained: dict[str, Any]) -> list[int]:
    specs = trained["columns"]
    if table.has_header and trained["named"]:
        names = set(table.names)
        if missing := [spec["name"] for spec in specs if spec["name"] not in names]:
            raise DataError(f"{table.name} lacks the feature column {missing[0]!r}, which the run was trained on")
        return [table.column(spec["name"], "the run's features") for spec in specs]
    if len(chosen) == len(specs):
        return chosen
    positions = [spec["position"] for spec in specs]
    if len(chosen) > len(specs) and len(table.names) <= trained["table_width"] and set(positions) <= set(others):
        return positions
    raise DataError(
        f"{table.name} has {len(chosen):,} feature columns, but the run was trained on {len(specs):,}; choose them with"
        " --feature-columns"
    )


def _refuse_other_encoding(table: Table, chosen: list[int], trained: dict[int, Spec], context: Context) -> None:
    request = context.request
    if request.legacy:
        return
    if request.feature_columns and set(chosen) != set(trained):
        raise UsageError("the run was trained on other columns than these; leave out --feature-columns")
    listed = (
        table.columns(request.categorical, "--categorical")
        if request.categorical and request.categorical != "auto"
        else []
    )
    if stray := [column for column in listed if trained.get(column, {}).get("kind") != "category"]:
        raise UsageError(f"the run did not take column {table.title(stray[0])} as categories; leave out --categorical")
    if request.feature_lists in {spec["kind"] for spec in trained.values()}:
        context.used.add("feature_lists")


def _absent_vertices(table: Table, ids: VertexIds, positions: np.ndarray, context: Context) -> np.ndarray:
    rows = np.bincount(positions[positions >= 0], minlength=len(ids))
    if rows.max() > 1:
        hint = "" if table.has_header else "; check --id-column, and --header features"
        hint += "; for a row for each vertex and feature, say --feature-layout long" * (len(table.names) < 4)
        raise DataError(f"{table.name} has {rows.max()} rows for vertex {ids.spell(int(rows.argmax()))}{hint}")
    if len(absent := np.flatnonzero(rows == 0)):
        context.note(f"{len(absent):,} vertices have no row in {table.name}")
    return absent


def _names(specs: list[Spec]) -> list[str]:
    names = []
    for spec in specs:
        if spec["kind"] == "number":
            names.append(spec["name"])
        elif spec["kind"] == "category":
            names += [f"{spec['name']}={category}" for category in spec["categories"]]
        else:
            names += [f"{spec['name']}[{index}]" for index in range(spec["width"])]
    return names


def _fit(table: Table, columns: list[int], trains: np.ndarray, context: Context) -> list[Spec]:
    """`trains` marks the rows of training vertices."""
    asked = context.request.categorical
    categorical = set(table.columns(asked, "--categorical") if asked not in (None, "auto") and asked else ())
    if stray := sorted(categorical.difference(columns)):
        raise DataError(f"{table.name}: column {table.title(stray[0])} is in --categorical but is not a feature")
    if table.has_header and len({table.names[column] for column in columns}) < len(columns):
        raise DataError(f"{table.name} has feature columns of the same name; rename them, or say --feature-columns")
    specs, lists = [], _list_columns(table, [column for column in columns if column not in categorical], context)
    for column in columns:
        sample, spec = table.sample[column], {"kind": "number", "width": 1}
        if column in lists:
            spec = _fit_lists(table, column, context)
        elif column in categorical or (asked == "auto" and parse.share_of_numbers(sample) < 0.5):
            spec = _fit_categories(table, column, trains, context)
        specs.append({"name": table.names[column], "position": column, **spec})
    return specs


def _list_columns(table: Table, columns: list[int], context: Context) -> set[int]:
    """2,9 is a list in a column of lists, or where --feature-lists finds no other."""
    proved, possible = set(), set()
    for column in columns:
        if parse.is_list(sample := table.sample[column]):
            proved.add(column)
        elif parse.is_text(sample) and len(sample):
            lists, either = parse.list_cells(sample)
            if lists.any() and (lists | either).mean() > 0.25:
                proved.add(column)
            elif lists.any() or either.any():
                possible.add(column)
    return proved or (possible if context.request.feature_lists else set())


def _as_said(cells: Cells, kind: str | None) -> Cells:
    """An index has no decimal mark."""
    return replace(cells, decimal=None) if kind == "indices" else cells


def _fit_categories(table: Table, column: int, trains: np.ndarray, context: Context) -> Spec:
    seen, start = pa.array([], pa.large_string()), 0
    for (cells,) in table.chunks([column]):
        known = _category_text(cells).filter(pa.array(trains[start : start + len(cells)])).drop_null()
        seen, start = pc.unique(pa.concat_arrays([seen, known])), start + len(cells)
        if len(seen) > MOST_CATEGORIES:
            raise DataError(
                f"{table.name}: column {table.title(column)} has more than {MOST_CATEGORIES:,} categories; leave it"
                " out with --feature-columns"
            )
    context.note(f"column {table.title(column)} became {len(seen):,} one-hot features, one per training category")
    return {"kind": "category", "width": len(seen), "categories": seen.take(text_order(seen)).to_pylist()}


def _category_text(cells: Cells) -> pa.Array:
    """1.0 and 1 are one category, since a column's type often changes with its gaps."""
    try:
        text = pc.replace_substring_regex(as_text(cells.values), r"^(-?\d+)\.0$", r"\1")
    except pa.ArrowException:
        raise cells.error(0, "cannot be a category") from None
    return pc.if_else(pa.array(parse.matches(text, "^(nan|NaN|)$")), None, text)


def _fit_lists(table: Table, column: int, context: Context) -> Spec:
    sizes, whole, largest, rows, with_repeats = set[int](), True, -1.0, 0, 0
    for (cells,) in table.chunks([column]):
        lengths, items = parse.read_lists(_as_said(cells, context.request.feature_lists))
        values = parse.read_numbers(items)
        sizes.update(np.unique(lengths[lengths >= 0]).tolist())
        spelt_whole = parse.matches(items.values, r"^\d+$").all() if parse.is_text(items.values) else None
        whole = whole and bool(
            np.all(values >= 0) and (spelt_whole or pa.types.is_integer(items.values.type) or not len(items))
        )
        largest, rows = max(largest, float(np.nanmax(values, initial=-1))), rows + len(lengths)
        if whole:
            pairs = np.unique(np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0)) + 1j * values)
            with_repeats += int((np.bincount(pairs.real.astype(np.int64), minlength=len(lengths)) < lengths).sum())
    context.used.add("feature_lists")
    kind, name = context.request.feature_lists, f"{table.name}: the lists in column {table.title(column)}"
    if kind is None and (not whole or (len(sizes) == 1 and with_repeats)):
        kind = "values"
    elif kind is None and len(sizes) > 1 and with_repeats <= rows // 2:
        kind = "indices"
    elif kind is None:
        raise DataError(f"{name} may be values or active indices; say --feature-lists values or indices")
    if kind == "indices" and not largest < MAX_WIDTH:
        raise DataError(f"{name} name feature {largest:.0f}; the limit is {MAX_WIDTH:,} features")
    width = int(largest) + 1 if kind == "indices" else max(sizes, default=0)
    context.note(f"{name} were read as {'active indices of ' if kind == 'indices' else ''}{width:,} values")
    return {"kind": kind, "width": width}


def _blocks(
    table: Table, columns: list[int], specs: list[Spec], positions: np.ndarray, context: Context
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width, done, unseen = sum(spec["width"] for spec in specs), 0, 0
    for chunk in table.chunks(columns):
        vertices = positions[done : done + len(chunk[0])]
        done += len(vertices)
        parsed = [_parsed(cells, spec) for cells, spec in zip(chunk, specs, strict=True)]
        unseen += sum(
            len(vertices) - len(part[0]) for part, spec in zip(parsed, specs, strict=True) if "categories" in spec
        )
        # A short line of indices may stand for a very wide row.
        for start, stop in spans(len(vertices), context.workspace.block_rows(width)):
            block, offset = np.zeros((stop - start, width), np.float32), 0
            for part, spec in zip(parsed, specs, strict=True):
                if isinstance(part, tuple):
                    span = slice(*np.searchsorted(part[0], [start, stop]))
                    block[part[0][span] - start, offset + part[1][span]] = 1
                else:
                    block[:, offset : offset + spec["width"]] = part[start:stop]
                offset += spec["width"]
            if (kept := vertices[start:stop] >= 0).any():
                yield vertices[start:stop][kept], block if kept.all() else block[kept]
    if unseen:
        context.note(f"{unseen:,} categorical cells are empty or were not seen in training, and are all zeros")


def _parsed(cells: Cells, spec: Spec) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """A dense block, or the rows and columns of its ones."""
    if spec["kind"] == "category":
        found = pc.index_in(_category_text(cells), value_set=pa.array(spec["categories"], pa.large_string()))
        return np.flatnonzero(parse.mask(found.is_valid())), found.drop_null().to_numpy()
    if spec["kind"] == "number":
        advice = "; correct it, encode the column with --categorical, or leave it out with --feature-columns"
        with np.errstate(over="ignore"):
            return parse.read_numbers(cells, advice).astype(np.float32)[:, None]
    lengths, items = parse.read_lists(_as_said(cells, spec["kind"]))
    values, width = parse.read_numbers(items), spec["width"]
    if spec["kind"] == "indices":
        if not (good := (values >= 0) & (values < width) & (values == np.floor(values))).all():
            raise items.error(int(np.argmin(good)), f"is not one of the feature indices 0 to {width - 1}")
        return np.repeat(np.arange(len(lengths)), np.maximum(lengths, 0)), values.astype(np.int64)
    if (wrong := (lengths >= 0) & (lengths != width)).any():
        row = int(np.argmax(wrong))
        raise cells.error(row, f"has {lengths[row]:,} values, not {width:,}; or say --feature-lists indices")
    block = np.full((len(lengths), width), np.nan, np.float32)
    with np.errstate(over="ignore"):
        block[lengths >= 0] = values.reshape(np.count_nonzero(lengths >= 0), width)
    return block
