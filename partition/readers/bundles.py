"""Files that hold a whole graph as named arrays: the common .npz layouts, and a saved PyG `Data`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import VertexIds
from dgcn.partition.missing_labels import missing_numbers, missing_words
from dgcn.partition.raw import Context, Edges, Labels, RawGraph
from dgcn.partition.readers.arrays import Archive, Array
from dgcn.partition.readers.pieces import (
    array_features,
    array_labels,
    checked_entries,
    edge_axis,
    edge_blocks,
    splits_from_sets,
    whole_numbers,
)
from dgcn.partition.readers.sparse import SparseMatrix, adjacency_ids, matrix_edges, sparse_features
from dgcn.partition.tables.words import role_of

Bundle = Archive | Mapping[str, Array]

EDGE_KEYS = ("edge_index", "edges")
FEATURE_KEYS = ("x", "node_features", "node_feat", "features", "feature", "feat", "attr_matrix")
LABEL_KEYS = ("y", "node_labels", "node_label", "labels", "label", "target")


def find_array(bundle: Bundle, keys: tuple[str, ...]) -> Array | None:
    return next((bundle[key] for key in keys if key in bundle), None)


def bundle_splits(bundle: Bundle, ids: VertexIds, name: str) -> np.ndarray | None:
    sets = {role: bundle[key].require_numbers().read() for key in bundle if (role := role_of(key))}
    return splits_from_sets(sets, ids, name) if sets else None


def read_bundle(bundle: Bundle, name: str, context: Context, *, pyg: bool = False) -> RawGraph:
    if isinstance(bundle, Archive) and ("adj_indptr" in bundle or "format" in bundle or "indptr" in bundle):
        matrix = SparseMatrix.from_archive(bundle, "adj_" if "adj_indptr" in bundle else "")
        ids, edges = adjacency_ids(matrix), matrix_edges(matrix, context)
    else:
        ids, edges = _indexed_edges(bundle, name, pyg, context)
    features = labels = splits = None
    if isinstance(bundle, Archive) and "attr_indptr" in bundle:
        features = sparse_features(SparseMatrix.from_archive(bundle, "attr_"), len(ids), context)
    elif (array := find_array(bundle, FEATURE_KEYS)) is not None:
        features = array_features(array, len(ids), context)
    if (array := find_array(bundle, LABEL_KEYS)) is not None:
        labels = _with_class_names(array_labels(array, len(ids), context, standard=True), bundle, context)
    if not context.request.splits and not context.request.split_fractions:
        splits = bundle_splits(bundle, ids, name)
    return RawGraph(ids, edges, features, labels, splits)


def _indexed_edges(bundle: Bundle, name: str, pyg: bool, context: Context) -> tuple[VertexIds, Edges]:
    index, step = find_array(bundle, EDGE_KEYS), context.workspace.chunk_entries
    if index is None:
        raise DataError(f"{name} has no edges: it needs edge_index, edges or a SciPy matrix, not {', '.join(bundle)}")
    weights = None if context.request.ignore_weights else find_array(bundle, ("edge_weight", "edge_weights"))
    if weights is None and "edge_attr" in bundle:
        context.note("edge_attr was ignored; only edge_weight holds weights")
    if (size := find_array(bundle, ("num_nodes", "num_nodes_list"))) is not None:
        count = int(whole_numbers(size.read(), size.name).sum())
    elif (rows := find_array(bundle, (*FEATURE_KEYS, *LABEL_KEYS))) is not None and rows.shape:
        count = rows.shape[0]
    else:
        ends = (end for block in edge_blocks(index, None, step) for end in block[:2] if end is not None)
        count = context.request.num_vertices or 1 + max(
            (int(whole_numbers(end, name).max()) for end in ends), default=-1
        )

    def chunks() -> Iterator[Entries]:
        return checked_entries(edge_blocks(index, weights, step), count, index.name)

    edges = Edges(
        name, chunks, index.shape[1 - edge_axis(index)], weights is not None, "pyg" if pyg else "list", not pyg
    )
    return VertexIds.numbered(count, name), edges


def _with_class_names(labels: Labels, bundle: Bundle, context: Context) -> Labels:
    try:
        names = bundle["class_names"].read().astype(str).reshape(-1).tolist() if "class_names" in bundle else []
    except DataError:
        return labels  # Some releases pickle the names, and the graph is usable without them.
    if labels.task != "multiclass" or labels.values.ndim != 1 or not 0 < len(set(names)) == len(names):
        return labels
    codes = np.where(missing_numbers(labels.values, context), -1, labels.values)
    if context.request.missing_label is not None:
        codes[np.isin(codes, np.flatnonzero(missing_words(names, context)))] = -1
    return replace(labels, values=codes, names=names) if codes.max() < len(names) else labels
