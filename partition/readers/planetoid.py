"""Cora, CiteSeer and PubMed. Their files are pickles, so only a few inert classes may be built from them."""

from __future__ import annotations

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from dgcn.errors import DataError
from dgcn.partition.catalogue import PLANETOID_PARTS
from dgcn.partition.entries import Entries
from dgcn.partition.files import reading
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges, Labels, RawGraph
from dgcn.partition.readers.pieces import splits_from_sets, vertex_numbers
from dgcn.partition.readers.sparse import SparseMatrix, sparse_features
from dgcn.partition.source import TEST, TRAIN, VALIDATION

_VALIDATION_VERTICES = 500


class _CsrState:
    """Takes a pickled SciPy matrix's attributes, and runs none of SciPy's code on them."""


def _empty_array(*_: object) -> np.ndarray:
    return np.empty(0)


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): None,  # Only ever an argument of _reconstruct.
            ("numpy", "dtype"): np.dtype,
            ("numpy", "_reconstruct"): _empty_array,
            ("scipy", "csr_matrix"): _CsrState,
            ("collections", "defaultdict"): collections.defaultdict,
            ("__builtin__", "list"): list,
            ("builtins", "list"): list,
            ("_codecs", "encode"): _latin1,
        }
        if (key := (module.partition(".")[0], name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return allowed[key]


def read_planetoid(prefix: Path, context: Context) -> RawGraph:
    """`prefix` is such as raw/ind.cora."""
    stem = f"{prefix}."
    parts = {part: _load(context.stamps.path(Path(stem + part))) for part in PLANETOID_PARTS}
    try:
        return _assemble(parts, f"{stem}*", context)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"the files {stem}* do not fit together: {error}") from None


def _load(path: Path) -> Any:
    with reading(path), open(path, "rb") as file:
        if path.suffix == ".index":
            return np.loadtxt(file, np.int64, ndmin=1)
        try:
            return _Unpickler(file, encoding="latin1").load()
        except (pickle.UnpicklingError, AttributeError, IndexError, KeyError, TypeError) as error:
            raise DataError(f"{path} is damaged or not a Planetoid file: {error}") from None


def _matrix(state: _CsrState) -> scipy.sparse.csr_matrix:
    fields = vars(state)
    matrix = scipy.sparse.csr_matrix((fields["data"], fields["indices"], fields["indptr"]), fields["_shape"])
    matrix.check_format(full_check=True)
    return matrix


def _assemble(parts: dict[str, Any], name: str, context: Context) -> RawGraph:
    tests, known = parts["test.index"], len(parts["ally"])
    count = len(parts["graph"])
    ids = VertexIds.numbered(count, name)
    # The files hold the other vertices' rows first, then the test vertices'. CiteSeer has none for 15 isolated
    # vertices, to which PyG gives zero features and class 0.
    owners = np.concatenate([np.arange(known), vertex_numbers(tests, count, name)])
    stacked = scipy.sparse.vstack([_matrix(parts["allx"]), _matrix(parts["tx"])]).tocoo()
    features = scipy.sparse.coo_matrix((stacked.data, (owners[stacked.row], stacked.col)), (count, stacked.shape[1]))
    labels = np.zeros(count, np.int64)
    labels[owners] = np.concatenate([parts["ally"], parts["ty"]]).argmax(axis=1)

    pairs = np.array([(vertex, other) for vertex, others in parts["graph"].items() for other in others])
    sources, targets = vertex_numbers(pairs, count, name).T
    entries = Entries(np.unique(Entries.of(sources, targets).keys[sources != targets]))
    trains = len(parts["y"])
    validation = np.arange(trains, min(trains + _VALIDATION_VERTICES, known))
    return RawGraph(
        ids,
        Edges(name, lambda: iter([entries]), len(entries.keys)),
        sparse_features(SparseMatrix.from_scipy(name, features), count, context),
        Labels(name, labels),
        splits_from_sets({TRAIN: np.arange(trains), VALIDATION: validation, TEST: tests}, ids, name),
        normalize=True,
    )
