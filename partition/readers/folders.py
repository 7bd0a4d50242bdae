"""Dataset folders: Reddit's, Planetoid's, OGB's and GraphSAINT's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcn._util.units import first_few
from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.files import text_blocks
from dgcn.partition.ids import VertexIds
from dgcn.partition.label_bits import LabelBits
from dgcn.partition.raw import Context, Edges, Features, Labels, RawGraph
from dgcn.partition.readers.arrays import Archive, Array, open_npy
from dgcn.partition.readers.bundles import bundle_splits, note_unread, read_bundle
from dgcn.partition.readers.class_maps import read_class_map
from dgcn.partition.readers.edge_features import features_from_edges
from dgcn.partition.readers.pieces import (
    array_features,
    array_labels,
    checked_entries,
    numbered_blocks,
    require_rows,
    splits_from_codes,
    splits_from_sets,
    whole_numbers,
)
from dgcn.partition.readers.planetoid import read_planetoid
from dgcn.partition.readers.sparse import SparseMatrix, adjacency_ids, matrix_edges
from dgcn.partition.readers.tensors import load_tensors
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.tables.cells import read_numbers
from dgcn.partition.tables.delimited import TextTable
from dgcn.partition.tables.dialect import Dialect
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.typed import load_json
from dgcn.partition.tables.words import role_of


def read_folder(folder: Path, context: Context) -> RawGraph | None:
    """None if the layout is not one of the known ones. The files may lie in the folder or in its raw/."""
    raw = folder / "raw" if context.stamps.path(folder / "raw").is_dir() else folder
    if (graph := _read_layout(raw, context)) is not None:
        _note_unread_files(raw, context)
    return graph


def _note_unread_files(raw: Path, context: Context) -> None:
    """They are not stamped, since they make no other graph."""
    read = {*map(str, context.stamps.files), *(os.path.abspath(path) for path in context.request.paths)}
    files = (file for file in sorted(raw.glob("[!.]*")) if os.path.isfile(file))
    if unread := [file.name for file in files if str(file.absolute()) not in read]:
        context.note(f"not read from {raw}: {first_few(unread, 20)}")


def _read_layout(raw: Path, context: Context) -> RawGraph | None:
    if _has(raw, "reddit_graph.npz", context) or _has(raw, "reddit_data.npz", context):
        return _read_reddit(raw, context)
    if _has(raw, "adj_full.npz", context):
        return _read_saint(raw, context)
    if _ogb_file(raw, "num-node-list", context).exists() or (
        _has(raw, "data.npz", context) and _has(raw, "node-label.npz", context)
    ):
        return _read_ogb(raw, context)
    stems = sorted({".".join(file.name.split(".")[:2]) for file in context.stamps.matches(raw, "ind.*.*")})
    if len(stems) > 1:
        raise DataError(f"{raw} holds several Planetoid graphs ({', '.join(stems)}); give each its own folder")
    return read_planetoid(raw / stems[0], context) if stems else None


def _read_reddit(raw: Path, context: Context) -> RawGraph:
    data = _archive(raw, "reddit_data.npz", context)
    matrix = SparseMatrix.from_archive(_archive(raw, "reddit_graph.npz", context))
    ids = adjacency_ids(matrix)
    note_unread(data, ("feature", "label", "node_types"), data.name, context, "in Reddit's layout")
    return RawGraph(
        ids,
        matrix_edges(matrix, context, pattern=True),
        array_features(data["feature"], len(ids), context),
        array_labels(data["label"], len(ids), context, standard=True),
        splits_from_codes(data["node_types"], len(ids)),
    )


def _read_saint(raw: Path, context: Context) -> RawGraph:
    matrix = SparseMatrix.from_archive(_archive(raw, "adj_full.npz", context))
    ids = adjacency_ids(matrix)
    class_file, role_file = (context.stamps.path(raw / name) for name in ("class_map.json", "role.json"))
    values, roles = (
        read_class_map(class_file, len(ids), FileFlags(context, "labels", str(class_file))),
        load_json(role_file),
    )
    if isinstance(values, LabelBits):
        labels = Labels(str(class_file), values, task="multilabel")
    else:
        labels = array_labels(Array(str(class_file), values), len(ids), context, standard=True)
    try:
        sets = {role: np.array(roles[key], np.int64) for role, key in ((TRAIN, "tr"), (VALIDATION, "va"), (TEST, "te"))}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{role_file} must list vertices under tr, va and te ({error})") from None
    return RawGraph(
        ids,
        matrix_edges(matrix, context, pattern=True),
        array_features(open_npy(context.stamps.path(raw / "feats.npy"), context.workspace), len(ids), context),
        labels,
        None if context.request.split_fractions else splits_from_sets(sets, ids, str(role_file)),
    )


def _read_ogb(raw: Path, context: Context) -> RawGraph:
    is_binary, request = _has(raw, "data.npz", context), context.request
    if is_binary:
        graph = read_bundle(_archive(raw, "data.npz", context), str(raw / "data.npz"), context)
    else:
        graph = _read_ogb_text(raw, context)
    folders = list(filter(Path.is_dir, context.stamps.matches(raw.parent / "split", "*")))
    if request.task == "link":  # A dataset for links keeps its split in .pt files, and one for vertices in text.
        own = [folder for folder in folders if _has(folder, "test.pt", context)]
        if own and not (request.splits or request.split_fractions):
            if len(own) > 1:
                raise DataError(f"{raw.parent} has several splits, such as {own[0]}; choose one with --splits")
            context.request = replace(request, splits=str(own[0]))
        return graph
    if is_binary:
        labels = _archive(raw, "node-label.npz", context)["node_label"]
    else:
        labels = Array(str(file := _ogb_file(raw, "node-label", context)), _all_numbers(file, context))
    columns: list[np.ndarray] = []
    for split in folders:
        context.note(f"split {len(columns)} is {split}")
        columns.append(_read_ogb_split(split, graph.ids, context))
    splits = np.hstack(columns) if columns else None
    return replace(graph, labels=array_labels(labels, len(graph.ids), context, standard=True), splits=splits)


def _read_ogb_split(folder: Path, ids: VertexIds, context: Context) -> np.ndarray:
    """As in OGB, the file that its saver writes comes before the lists."""
    if (saved := context.stamps.path(folder / "split_dict.pt")).exists() and not context.request.legacy:
        content = load_tensors(saved)[0]
        if isinstance(content, Array) or (splits := bundle_splits(content, ids, str(saved), context)) is None:
            raise DataError(f"{saved} must list vertices under train, valid and test")
        note_unread(content, [key for key in content if role_of(key)], str(saved), context, "for the splits")
        return splits
    files = {TRAIN: "train", VALIDATION: "valid", TEST: "test"}
    sets = {role: _all_numbers(_ogb_file(folder, name, context), context).reshape(-1) for role, name in files.items()}
    return splits_from_sets(sets, ids, str(folder))


def _read_ogb_text(raw: Path, context: Context) -> RawGraph:
    sizes, edge_file = (_ogb_file(raw, name, context) for name in ("num-node-list", "edge"))
    counts = whole_numbers(_all_numbers(sizes, context), str(sizes))
    if counts.size != 1:
        raise DataError(f"{sizes} lists {counts.size:,} graphs, but a node-property dataset has one")
    ids, edge_table = VertexIds.numbered(counts.item(), sizes), _numeric_table(edge_file, context)
    if len(edge_table.names) != 2:
        raise DataError(f"{edge_file} has {len(edge_table.names)} columns, not 2")
    totals = _ogb_file(raw, "num-edge-list", context)
    declared = int(_all_numbers(totals, context).sum()) if totals.exists() else None

    def chunks() -> Iterator[Entries]:
        seen, pairs = 0, ((block[:, 0], block[:, 1], None) for block in _number_blocks(edge_table))
        for entries in checked_entries(pairs, len(ids), str(edge_file)):
            seen += len(entries.keys)
            yield entries
        if declared not in (None, seen):
            raise DataError(f"{edge_file} has {seen:,} edges, but {totals} says {declared:,}; is it truncated?")

    edges = Edges(str(edge_file), chunks, edge_table.estimated_rows)
    if (edge_features := _ogb_file(raw, "edge-feat", context)).exists():
        if context.request.features_from_edges:
            table = _numeric_table(edge_features, context)
            means = features_from_edges(table.name, _number_blocks(table), len(table.names), edges, len(ids), context)
            return RawGraph(ids, edges, means)
        context.note(f"{edge_features} was not read; --features-from-edges gives each vertex the mean of its edges'")
    if not (feature_file := _ogb_file(raw, "node-feat", context)).exists():
        return RawGraph(ids, edges)
    table = _numeric_table(feature_file, context)

    def rows() -> Iterator[np.ndarray]:
        seen = 0
        for block in _number_blocks(table):
            if (seen := seen + len(block)) <= len(ids):
                yield block
        require_rows(table.name, seen, len(ids))

    return RawGraph(ids, edges, Features(table.name, len(table.names), lambda: numbered_blocks(rows())))


def _has(folder: Path, name: str, context: Context) -> bool:
    return context.stamps.path(folder / name).exists()


def _archive(folder: Path, name: str, context: Context) -> Archive:
    return Archive(context.stamps.path(folder / name), context.workspace)


def _ogb_file(folder: Path, name: str, context: Context) -> Path:
    return context.stamps.path(folder / (f"{name}.csv" if _has(folder, f"{name}.csv", context) else f"{name}.csv.gz"))


def _numeric_table(path: Path, context: Context) -> TextTable:
    context = replace(context, glance=False)  # The rows are counted, so a dry run may not cut them short.
    first_line = next(text_blocks(path, 1 << 12), b"").lstrip().partition(b"\n")[0]
    return TextTable(str(path), [(path, Dialect(",", first_line.count(b",") + 1))], context, "point")


def _number_blocks(table: TextTable) -> Iterator[np.ndarray]:
    for chunk in table.chunks(range(len(table.names))):
        yield np.stack([read_numbers(cells) for cells in chunk]).T


def _all_numbers(path: Path, context: Context) -> np.ndarray:
    table = _numeric_table(path, context)
    return np.concatenate([np.empty((0, len(table.names))), *_number_blocks(table)])
