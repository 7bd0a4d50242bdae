"""Files that hold a whole graph as named arrays: the common .npz layouts, MATLAB's, and a saved PyG `Data`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from dgcn._util.units import first_few
from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import VertexIds
from dgcn.partition.labels import ROLE_NAMES
from dgcn.partition.missing_labels import missing_numbers, missing_words
from dgcn.partition.raw import Context, Edges, Features, Labels, RawGraph
from dgcn.partition.readers.arrays import Archive, Array, NamedArrays
from dgcn.partition.readers.edge_features import features_from_edges
from dgcn.partition.readers.pieces import (
    array_features,
    array_labels,
    checked_entries,
    edge_axis,
    edge_blocks,
    require_plain_codes,
    splits_from_codes,
    splits_from_sets,
    whole_numbers,
)
from dgcn.partition.readers.sparse import SparseArray, SparseMatrix, adjacency_ids, matrix_edges, sparse_features
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.words import role_of

Bundle = Archive | Mapping[str, Array]

USUAL_KEYS = {
    "edges": ("edge_index", "edges"),
    "features": ("x", "node_features", "node_feat", "features", "feature", "feat", "attr_matrix"),
    "labels": ("y", "node_labels", "node_label", "labels", "label", "target"),
    "splits": ("splits", "node_types", "role", "split"),
}
"""By role, in the order of preference."""
_WEIGHT_KEYS = ("edge_weight", "edge_weights")
_EDGE_FEATURE_KEYS = ("edge_attr", "edge_feat", "edge_features")
_SPARSE_KEYS = ("format", "shape", "data", "indices", "indptr", "row", "col", "offsets", "_is_array")


def find_key(bundle: Bundle, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in bundle), None)


def chosen_key(bundle: Bundle, role: str, name: str, context: Context) -> str | None:
    """The array that `--array` names for this role, if it names one."""
    if (key := context.request.array_for(role)) is not None:
        context.used.add(f"array {role}")
        _require(bundle, key, f"--array {role}", name)
    return key


def one_array(source: Array | Bundle, role: str, name: str, context: Context) -> Array:
    """From a file that was given for one role."""
    if not isinstance(source, Array):
        keys = list(source)
        key = chosen_key(source, role, name, context) or (keys[0] if len(keys) == 1 else None)
        if (key := key or find_key(source, USUAL_KEYS[role])) is None:
            raise DataError(f"{name} holds {', '.join(keys) or 'no arrays'}; choose one with --array {role}=NAME")
        note_unread(source, {key}, name, context, f"for the {role}")
        source = source[key]
    if not source.shape:
        raise DataError(f"{name} holds a single number, not a row for each vertex")
    return source


def role_keys(bundle: Bundle, name: str, context: Context) -> dict[int, str]:
    """The arrays whose names, such as train_mask and idx_val, give their vertices a role."""
    keys: dict[int, str] = {}
    for key in bundle:
        if (role := role_of(key)) and keys.setdefault(role, key) != key:
            if not context.request.legacy:
                _require_same_set(bundle, keys[role], key, f"{name}: both {keys[role]} and {key}", role)
            keys[role] = key
    return keys


def _require_same_set(bundle: Bundle, first: str, second: str, both: str, role: int) -> None:
    """A mask beside the list of its vertices is common, and only two that disagree are in doubt."""
    members = [
        np.flatnonzero(values) if "mask" in key or values.dtype == bool else np.unique(values)
        for key in (first, second)
        for values in [bundle[key].read()]
    ]
    if not np.array_equal(members[0], members[1]):
        raise DataError(f"{both} may be the {ROLE_NAMES[role]} set, and they differ; keep one, or give --splits")


def bundle_splits(bundle: Bundle, ids: VertexIds, name: str, context: Context) -> np.ndarray | None:
    sets = {role: bundle[key].require_numbers().read() for role, key in role_keys(bundle, name, context).items()}
    return splits_from_sets(sets, ids, name) if sets else None


def note_unread(bundle: Bundle, read: Collection[str | None], name: str, context: Context, advice: str) -> None:
    others = bundle.others if isinstance(bundle, Archive | NamedArrays) else []
    if unread := [key for key in (*bundle, *others) if key not in read]:
        context.note(f"not read from {name} {advice}: {first_few(unread, 20)}")


def read_bundle(bundle: Bundle, name: str, context: Context, *, pyg: bool = False) -> RawGraph:
    return BundleReader(bundle, name, context, pyg).graph()


class BundleReader:
    """Keeps track of the arrays that it has read, so that a note can name the others."""

    keys = USUAL_KEYS
    standard = True
    """As for `array_labels`."""

    def __init__(self, bundle: Bundle, name: str, context: Context, pyg: bool = False) -> None:
        self.bundle, self.name, self.context, self.pyg = bundle, name, context, pyg
        self.read = set[str | None]()

    def graph(self) -> RawGraph:
        request = self.context.request
        ids, edges = self.edges()
        features = None if request.features else self._features(edges, len(ids))
        labels = None if request.labels else self._labels(len(ids))
        splits = None if request.splits or request.split_fractions else self.splits(ids)
        flags = "--array, --weight-column" + ", --features-from-edges" * bool(find_key(self.bundle, _EDGE_FEATURE_KEYS))
        note_unread(self.bundle, self.read, self.name, self.context, f"(see {flags})")
        return RawGraph(ids, edges, features, labels, splits)

    def take(self, *keys: str) -> Array | None:
        """The first of these that the bundle has."""
        self.read.add(key := find_key(self.bundle, keys))
        return None if key is None else self.bundle[key]

    def chosen(self, role: str) -> Array | None:
        key = chosen_key(self.bundle, role, self.name, self.context)
        return None if key is None else self.take(key)

    def edges(self) -> tuple[VertexIds, Edges]:
        index = self.chosen("edges")
        if (
            index is None
            and isinstance(self.bundle, Archive)
            and find_key(self.bundle, ("adj_indptr", "format", "indptr"))
        ):
            return self._adjacency(self._sparse(self.bundle, "adj_" if "adj_indptr" in self.bundle else ""))
        if (index := index or self.usual_edges()) is None:
            raise DataError(
                f"{self.name} has no edges: it needs edge_index, edges or a SciPy matrix, not {', '.join(self.bundle)};"
                " or choose with --array edges=NAME"
            )
        if isinstance(index, SparseArray):
            return self._adjacency(index.matrix)
        if len(index.shape) == 2 and index.shape[0] == index.shape[1] > 2:
            return self._adjacency(SparseMatrix.from_scipy(index.name, index.require_numbers().read()))
        return self.indexed(index)

    def usual_edges(self) -> Array | None:
        return self.take(*self.keys["edges"])

    def splits(self, ids: VertexIds) -> np.ndarray | None:
        if (array := self.chosen("splits")) is not None:
            require_plain_codes(codes := splits_from_codes(array, len(ids)), array.name)
            return codes
        if any(key and role_of(key) for key in self.read):  # As in link prediction, where the splits are of edges.
            return None
        self.read.update(key for key in self.bundle if role_of(key))
        return bundle_splits(self.bundle, ids, self.name, self.context)

    def _sparse(self, archive: Archive, prefix: str) -> SparseMatrix:
        self.read.update(prefix + key for key in _SPARSE_KEYS)
        return SparseMatrix.from_archive(archive, prefix)

    def _adjacency(self, matrix: SparseMatrix) -> tuple[VertexIds, Edges]:
        return adjacency_ids(matrix), matrix_edges(matrix, self.context)

    def indexed(self, index: Array) -> tuple[VertexIds, Edges]:
        step, length = self.context.workspace.chunk_entries, index.shape[1 - edge_axis(index)]
        count, weights = self._vertex_count(index), self._weights()
        declared = self.take("num_edges_list")
        if declared is not None and (total := declared.read().sum()) != length and not self.context.request.legacy:
            raise DataError(f"{index.name} has {length:,} edges, but num_edges_list says {total:,}")

        def chunks() -> Iterator[Entries]:
            return checked_entries(edge_blocks(index, weights, step), count, index.name)

        edges = Edges(self.name, chunks, length, weights is not None, "pyg" if self.pyg else "list", not self.pyg)
        return VertexIds.numbered(count, self.name), edges

    def _vertex_count(self, index: Array) -> int:
        request = self.context.request
        if (size := self.take("num_nodes", "num_nodes_list")) is not None:
            return int(whole_numbers(size.read(), size.name).sum())
        chosen = [request.array_for(role) for role in ("features", "labels") if not getattr(request, role)]
        key = find_key(self.bundle, (*filter(None, chosen), *self.keys["features"], *self.keys["labels"]))
        if key is not None and (shape := self.bundle[key].shape):
            return shape[0]
        blocks = edge_blocks(index, None, self.context.workspace.chunk_entries)
        ends = (end for block in blocks for end in block[:2] if end is not None)
        return request.num_vertices or 1 + max((int(whole_numbers(end, self.name).max()) for end in ends), default=-1)

    def _weights(self) -> Array | None:
        request, schema = self.context.request, self.context.schema
        if request.ignore_weights:
            return None
        if request.legacy:
            return self.take(*_WEIGHT_KEYS)
        if chosen := FileFlags(self.context, "edges", request.name).get("weight_column"):
            _require(self.bundle, chosen, "--weight-column", self.name)
        trained = schema["edge_columns"][2] if schema else None
        return self.take(*filter(None, (chosen, trained)), *_WEIGHT_KEYS)

    def _features(self, edges: Edges, count: int) -> Features | None:
        context = self.context
        if (
            context.request.features_from_edges
            and edges.meaning != "matrix"
            and (rows := self.take(*_EDGE_FEATURE_KEYS))
        ):
            if len(rows.require_numbers().shape) > 2:
                raise DataError(f"{rows.name} has the shape {rows.shape}, but edge features are edges × width")
            width = rows.shape[1] if len(rows.shape) == 2 else 1
            blocks = rows.blocks(context.workspace.block_rows(2 * width))
            return features_from_edges(rows.name, blocks, width, edges, count, context)
        array = self.chosen("features")
        if array is None and isinstance(self.bundle, Archive) and "attr_indptr" in self.bundle:
            return sparse_features(self._sparse(self.bundle, "attr_"), count, context)
        array = array or self.take(*self.keys["features"])
        return None if array is None else array_features(array, count, context)

    def _labels(self, count: int) -> Labels | None:
        if (array := self.chosen("labels") or self.take(*self.keys["labels"])) is None:
            return None
        labels = array_labels(array, count, self.context, self.standard)
        if labels.task != "multiclass" or labels.values.ndim != 1 or "class_names" not in self.bundle:
            return labels
        try:
            names = self.bundle["class_names"].read().astype(str).reshape(-1).tolist()
        except DataError:
            return labels  # Some releases pickle the names, and the graph is usable without them.
        codes = np.where(missing_numbers(labels.values[:], self.context), -1, labels.values[:])
        if self.context.request.missing_label is not None:
            codes[np.isin(codes, np.flatnonzero(missing_words(names, self.context)))] = -1
        if not 0 <= codes.max() < len(names) == len(set(names)):
            return labels
        self.read.add("class_names")
        return replace(labels, values=codes, names=names)


def _require(bundle: Bundle, key: str, flag: str, name: str) -> None:
    if key not in bundle:
        raise DataError(f"{name} has no array {key!r} for {flag}: its arrays are {', '.join(bundle)}")
