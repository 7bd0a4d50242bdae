"""From the files that a request names to a `RawGraph`."""

from __future__ import annotations

from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.download import fetch
from dgcn.partition.generated import synthetic_graph
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.arrays import Archive
from dgcn.partition.readers.bundles import read_bundle
from dgcn.partition.readers.pieces import array_features, array_labels, splits_from_codes
from dgcn.partition.readers.planetoid import read_planetoid
from dgcn.partition.readers.sparse import SparseMatrix, adjacency_ids, matrix_edges
from dgcn.partition.readers.stored import read_store
from dgcn.partition.store import is_store, open_store


def read_graph(context: Context) -> RawGraph:
    request = context.request
    if request.graph == "synthetic":
        return synthetic_graph(context)
    path = fetch(request) or Path(str(request.graph))
    if is_store(path):
        return read_store(open_store(path), context)
    if path.suffix == ".npz":
        return read_bundle(Archive(path, context.workspace), str(path), context)
    for file in path.glob("raw/ind.*.graph"):
        return read_planetoid(file, context)
    if not (path / "raw/reddit_data.npz").exists():
        raise DataError(f"{path} is not a known layout")
    data = Archive(path / "raw/reddit_data.npz", context.workspace)
    matrix = SparseMatrix.from_archive(Archive(path / "raw/reddit_graph.npz", context.workspace))
    ids = adjacency_ids(matrix)
    return RawGraph(
        ids,
        matrix_edges(matrix, context, pattern=True),
        array_features(data["feature"], len(ids), context),
        array_labels(data["label"], len(ids), standard=True),
        splits_from_codes(data["node_types"], len(ids)),
    )
