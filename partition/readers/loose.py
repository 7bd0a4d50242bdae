"""Opening the files of `--features`, `--labels` and `--splits`, whatever their format."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dgcn.errors import DataError, UsageError
from dgcn.partition.files import kind_of
from dgcn.partition.ids import Ids, VertexIds, joined
from dgcn.partition.raw import Context, Labels
from dgcn.partition.readers.arrays import Archive, Array, open_npy
from dgcn.partition.readers.bundles import Bundle, bundle_splits, note_unread, one_array, role_keys
from dgcn.partition.readers.edge_lists import read_text_ids
from dgcn.partition.readers.layouts import open_vertex_layout
from dgcn.partition.readers.long_features import is_long, long_features
from dgcn.partition.readers.matlab import load_matlab
from dgcn.partition.readers.matrices import load_matrix_market
from dgcn.partition.readers.pieces import (
    array_features,
    array_labels,
    is_mask,
    require_plain_codes,
    splits_from_codes,
    splits_from_sets,
    whole_numbers,
)
from dgcn.partition.readers.sparse import SparseMatrix, sparse_features
from dgcn.partition.readers.table_features import table_features
from dgcn.partition.readers.table_targets import (
    label_columns,
    named_split_columns,
    role_codes,
    table_labels,
    table_splits,
)
from dgcn.partition.readers.tensors import load_tensors
from dgcn.partition.readers.vertex_files import KeyedTable, VertexFile, same_file, scattered
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.tables import open_table, words
from dgcn.partition.tables.cells import read_ids
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.hive import inner_folders
from dgcn.partition.tables.table import Cells, Table
from dgcn.partition.tables.typed import json_array, load_json

_OtherFeatures = Array | Bundle | SparseMatrix | VertexFile[Any]


@dataclass(frozen=True)
class LooseFiles:
    features: VertexFile[Any] | None
    labels: VertexFile[Labels] | None
    splits: VertexFile[np.ndarray] | None

    def present(self) -> list[VertexFile[Any]]:
        return [file for file in (self.features, self.labels, self.splits) if file is not None]


def open_arrays(path: Path, context: Context) -> Array | Bundle | None:
    """None for a file that holds no arrays."""
    kind = kind_of(path)
    if kind == "npy":
        return open_npy(path, context.workspace)
    if kind == "npz":
        return Archive(path, context.workspace)
    if kind == "mat":
        return load_matlab(path)
    return load_tensors(path)[0] if kind == "torch" else None


def open_loose_files(context: Context) -> LooseFiles:
    """One table may hold all three."""
    request = context.request
    features = _open(request.features, "features", context)
    shared = same_file(request.labels, request.features)
    labels = features if shared or not request.labels else _open(request.labels, "labels", context)
    if not request.splits:
        hosts = [source for source in (labels, features) if isinstance(source, KeyedTable)]
        splits: Any = next((host for host in hosts if _split_columns(host, context, required=False)), None)
    elif same_file(request.splits, request.features) or same_file(request.splits, request.labels):
        splits = features if same_file(request.splits, request.features) else labels
    else:
        splits = _listed_splits(request.splits, context) or _open(request.splits, "splits", context)
    _refuse_idle_flags(features, labels, splits, context)

    taken: list[int] = []
    split_file = label_file = None
    if isinstance(splits, KeyedTable):
        columns = _split_columns(splits, context, required=True, alone=splits not in (features, labels))
        split_file, taken = table_splits(splits, columns, context), columns if splits is features else []
    elif splits is not None:
        split_file = splits if isinstance(splits, VertexFile) else _array_splits(splits, str(request.splits), context)
    if isinstance(labels, KeyedTable):
        columns = label_columns(labels, context, alone=labels is not features, required=bool(request.labels))
        trained = set() if request.label_column else _trained_features(labels, context)
        columns = [column for column in columns if column not in trained]
        label_file = table_labels(labels, columns, context) if columns else None
        taken = taken + columns if labels is features else taken
    elif labels is not None and request.labels:
        label_file = _array_labels(labels, request.labels, context)
    if not isinstance(features, KeyedTable):
        feature_file = None if features is None else _array_features(features, str(request.features), context)
        return LooseFiles(feature_file, label_file, split_file)
    if not request.feature_columns and not context.schema:
        for column in {*features.named(words.LABEL), *named_split_columns(features)} - set(taken):
            context.note(f"column {features.table.title(column)} is not used as a feature; see --feature-columns")
            taken = [*taken, column]
    return LooseFiles(table_features(features, taken, context), label_file, split_file)


def _trained_features(keyed: KeyedTable, context: Context) -> set[int]:
    encoding = context.schema and context.schema["features"]["encoding"]
    names = {spec["name"] for spec in encoding["columns"]} if encoding and not context.request.labels else set()
    return {column for column in keyed.others if keyed.table.has_header and keyed.table.names[column] in names}


def _refuse_idle_flags(features: object, labels: object, splits: object, context: Context) -> None:
    for source, flags, file in (
        (features, ("feature_columns", "categorical", "feature_lists"), "--features"),
        (labels, ("label_column",), "--labels or --features"),
        (splits, ("split_column",), "--splits, --labels or --features that has it"),
    ):
        for flag in flags:
            if getattr(context.request, flag) and not isinstance(source, KeyedTable):
                raise UsageError(f"--{flag.replace('_', '-')} needs a table in {file}")


def _split_columns(keyed: KeyedTable, context: Context, *, required: bool, alone: bool = False) -> list[int]:
    if chosen := context.request.split_column:
        if required or keyed.table.lookup(chosen) is not None or keyed.table.lookup(chosen.split(",")[0]) is not None:
            return keyed.table.columns(chosen, "--split-column")
        return []
    columns = named_split_columns(keyed) or (keyed.others if alone else [])
    if required and not columns:
        raise DataError(f"{keyed.table.name}: say which column holds the splits with --split-column")
    return columns


def _open(text: str | None, role: str, context: Context) -> KeyedTable | _OtherFeatures | None:
    if not text:
        return None
    parts = context.stamps.parts(text)
    if len(parts) == 1 and kind_of(parts[0]) == "mtx" and role == "features":
        return load_matrix_market(parts[0])
    if len(parts) == 1 and (arrays := open_arrays(parts[0], context)) is not None:
        return arrays
    table = open_vertex_layout(text, parts, role, context)
    return (
        long_features(table, context) if role == "features" and is_long(table) else KeyedTable.of(table, role, context)
    )


def _array_features(source: _OtherFeatures, name: str, context: Context) -> VertexFile[Any]:
    if isinstance(source, VertexFile):
        return source
    if isinstance(source, Archive) and ("format" in source or "attr_indptr" in source):
        source = SparseMatrix.from_archive(source, "" if "format" in source else "attr_")
    if isinstance(source, SparseMatrix):
        matrix = source
        return VertexFile(name, matrix.shape[0], None, lambda ids, _: sparse_features(matrix, len(ids), context))
    array = one_array(source, "features", name, context)
    return VertexFile(name, array.shape[0], None, lambda ids, _: array_features(array, len(ids), context))


def _array_labels(source: Any, name: str, context: Context) -> VertexFile[Labels]:
    array = one_array(source, "labels", name, context)
    return VertexFile(name, array.shape[0], None, lambda ids, _: array_labels(array, len(ids), context))


def _array_splits(source: Any, name: str, context: Context) -> VertexFile[np.ndarray]:
    has_sets = not isinstance(source, Array) and not context.request.array_for("splits")
    if has_sets and (keys := role_keys(source, name, context)):
        note_unread(source, [key for key in source if words.role_of(key)], name, context, "for the splits")
        sets = {role: source[key].read() for role, key in keys.items()}
        masks = [values for values in sets.values() if is_mask(values)]
        if not masks:
            return _sets_of_ids({role: _array_ids(values, name) for role, values in sets.items()}, name)
        return VertexFile(
            name, max(masks[0].shape), None, lambda ids, _: np.asarray(bundle_splits(source, ids, name, context))
        )
    array = one_array(source, "splits", name, context)

    def place(ids: VertexIds, _: np.ndarray) -> np.ndarray:
        values = array.read()
        if values.dtype.kind in "US" and values.ndim == 1:
            cells = Cells(pa.array(values.astype(str).tolist()), "0", lambda row: f"{name}, row {row + 1}")
            return role_codes(cells)[:, None]
        if values.shape == (len(ids), 3) and is_mask(values):
            return splits_from_sets(dict(zip((TRAIN, VALIDATION, TEST), values.T != 0, strict=True)), ids, name)
        codes = splits_from_codes(array, len(ids))
        if values.dtype != bool:
            require_plain_codes(codes, name)
        return codes

    return VertexFile(name, array.shape[0], None, place)


def _array_ids(values: np.ndarray, name: str) -> Ids:
    if values.size and values.size != max(values.shape, default=1):
        raise DataError(f"{name} has an array of shape {values.shape}, which is neither a list of ids nor a mask")
    if values.dtype.kind in "US":
        return read_text_ids(values.reshape(-1), name)
    return whole_numbers(values.reshape(-1), name).astype(np.int64)


def _listed_splits(text: str, context: Context) -> VertexFile[np.ndarray] | None:
    """Lists of ids by role: files or folders named after the roles, or one JSON object."""
    parts, sets = context.stamps.parts(text, aliases=True), dict[int, Ids]()
    groups: dict[Path, list[Path]] = {}
    for part in parts:
        holders = [part, *part.parents[: len(inner_folders(text, part))]]
        groups.setdefault(next((path for path in holders if words.role_of(_stem(path))), part), []).append(part)
    roles = [words.role_of(_stem(path)) for path in groups]
    if all(roles):
        if len(set(roles)) < len(roles):
            raise DataError(f"{text} holds several files for one split; name a folder with only one of each")
        arrays = {_stem(path): open_arrays(group[0], context) for path, group in groups.items()}
        if len(parts) == len(groups) and all(isinstance(array, Array) for array in arrays.values()):
            return _array_splits(arrays, text, context)
        first_rows: list[tuple[str, ...]] = []
        for role, (path, group) in zip(filter(None, roles), groups.items(), strict=True):
            is_filled = any(part.stat().st_size for part in group)
            table = open_table(str(path), group, "splits", context) if is_filled else None
            sets[role] = _listed_ids(table) if table else joined([])
            if table and table.doubts:
                if table.doubts[0] in first_rows:
                    table.ask_about_header("another split starts with it too")
                first_rows.append(table.doubts[0])
    elif len(parts) == 1 and kind_of(parts[0]) == "json":
        content = load_json(parts[0], FileFlags(context, "splits", text).text_blocks)
        for key, values in content.items() if isinstance(content, dict) else ():
            if isinstance(values, list) and (listed_role := words.role_of(key)):
                cells = Cells(json_array(values, parts[0]), repr(key), lambda row: f"{text}, item {row + 1}")
                sets[listed_role] = read_ids(cells) if values else joined([])
    return _sets_of_ids(sets, text) if sets else None


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def _listed_ids(table: Table) -> Ids:
    if chosen := table.flags.get("id_column", only_scoped=True):
        column = table.column(chosen, "--id-column")
    else:
        beside_row_numbers = table.named(words.ROW_NUMBER) == [0] and len(table.names) > 1
        column = (table.named(words.ID) or [int(beside_row_numbers)])[0]
    if len(table.names) > 1:
        table.flags.context.note(f"the ids in {table.name} are column {table.title(column)}")
    return joined([read_ids(cells) for (cells,) in table.chunks([column])])


def _sets_of_ids(sets: dict[int, Ids], name: str) -> VertexFile[np.ndarray]:
    def place(ids: VertexIds, positions: np.ndarray) -> np.ndarray:
        members = np.split(positions, np.cumsum([len(values) for values in sets.values()])[:-1])
        masks = [scattered(np.ones(len(rows), bool), rows, len(ids), False) for rows in members]
        return splits_from_sets(dict(zip(sets, masks, strict=True)), ids, name)

    keys = joined(list(sets.values()))
    return VertexFile(name, len(keys), keys, place)
