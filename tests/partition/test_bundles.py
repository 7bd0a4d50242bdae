"""Files and folders of named arrays: nothing in them is dropped in silence, and their sizes must agree."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from dgcn.errors import DgcnError
from dgcn.partition import GraphRequest
from dgcn.partition.preview import preview
from tests.partition.helpers import table

RING = np.array([np.arange(6), np.roll(np.arange(6), -1)])
ONE_WAY = np.roll(np.eye(6), 1, axis=1)
ADJACENCY = ONE_WAY + ONE_WAY.T
X, Y, ROLES = np.arange(18).reshape(6, 3) + 100.5, np.arange(6) % 2, [1, 1, 2, 2, 3, 3]
SETS = {"train": np.array([0, 1]), "valid": np.array([2, 3]), "test": np.array([4, 5])}


def saved(folder, content, name="data.pt", **options):
    torch.save(content, path := folder.file("", name), **options)
    return path


def matlab(folder, content, **options):
    scipy.io.savemat(buffer := io.BytesIO(), content, **options)
    return folder.file(buffer.getvalue(), "g.mat")


def test_an_attribute_called_weight_is_named_and_a_flag_takes_it(folder):
    from torch_geometric.data import Data

    data = Data(edge_index=torch.tensor(RING), weight=torch.arange(2.0, 8), club=list("ababab"), num_nodes=6)
    plain = folder.graph(graph=(path := saved(folder, data)))
    assert plain.adjacency.max() == 1 and "--weight-column): weight, club" in plain.notes
    weighted = folder.graph(graph=path, weight_column="weight")
    assert weighted.adjacency[RING[1], RING[0]].tolist() == [2, 3, 4, 5, 6, 7] and "): club" in weighted.notes
    assert folder.store(graph=path, schema=weighted.store.schema).facts == weighted.store.facts
    with pytest.raises(DgcnError, match="no array 'w' for --weight-column: its arrays are edge_index"):
        folder.store(graph=path, weight_column="w")


def test_a_flag_chooses_among_arrays(folder):
    path = folder.file({"links": RING, "x": -X, "tfidf": X, "topic": Y, "fold": np.array(ROLES), "year": Y})
    with pytest.raises(DgcnError, match="--array edges=NAME"):
        folder.store(graph=path)
    choices = ["features=tfidf", "labels=topic", "splits=fold"]
    graph = folder.graph(graph=path, array=["edges=links", *choices])
    assert np.array_equal(graph.adjacency, ADJACENCY) and np.array_equal(graph.features, X)
    assert (graph.labels.tolist(), graph.splits[:, 0].tolist()) == (Y.tolist(), ROLES) and "): x, year" in graph.notes
    assert folder.store(edges=RING, features=path, labels=path, splits=path, array=choices).facts == graph.store.facts
    with pytest.raises(DgcnError, match="--array would change nothing: the labels"):
        folder.store(edges=RING, array="labels=topic")


def write_proteins(folder, edges, edge_features):
    files = {"edge": edges, "edge-feat": edge_features, "node-label": Y, "node_species": Y, "num-node-list": [6]}
    for name, rows in files.items():
        folder.file(gzip.compress(table(np.reshape(rows, (len(rows), -1))).encode()), f"proteins/raw/{name}.csv.gz")
    return folder.path / "proteins"


def test_edge_features_become_vertex_features_as_in_ogbs_recipe(folder):
    from torch_geometric.utils import scatter

    rng = np.random.default_rng(0)
    edges, values = rng.integers(0, 5, (700, 2)), rng.random((700, 8)).round(3)
    path = write_proteins(folder, edges, values)
    notes = folder.graph(graph=path).notes
    assert "edge-feat.csv.gz was not read; --features-from-edges" in notes and "raw: node_species.csv.gz" in notes
    shown = dict(preview(GraphRequest(str(path), features_from_edges=True)))
    assert shown["features"].endswith("8 wide")
    both_ways = scatter(torch.tensor(np.r_[values, values]), torch.tensor(edges.T.reshape(-1)), 0, 6, "mean")
    assert folder.graph(graph=path, features_from_edges=True, memory="64K").features == pytest.approx(both_ways.numpy())

    data = saved(folder, {"edge_index": torch.tensor(edges.T), "edge_attr": torch.tensor(values), "num_nodes": 6})
    incoming = scatter(torch.tensor(values), torch.tensor(edges[:, 1]), 0, 6, "mean")
    assert folder.graph(graph=data, features_from_edges=True).features == pytest.approx(incoming.numpy())
    with pytest.raises(DgcnError, match="has 699 rows, but there are 700 edges"):
        folder.store(graph=write_proteins(folder, edges, values[1:]), features_from_edges=True)
    with pytest.raises(DgcnError, match="--features-from-edges would change nothing"):
        folder.store(edges=RING, features_from_edges=True)


def test_the_split_dict_that_ogbs_saver_writes(folder):
    arrays = {"edge_index": RING, "num_nodes_list": [60], "num_edges_list": [6], "node_year": np.ones((60, 1))}
    folder.file(arrays, "saver/raw/data.npz")
    folder.file({"node_label": np.arange(60)[:, None] % 2}, "saver/raw/node-label.npz")
    order = np.random.default_rng(0).permutation(60)
    saved(folder, {"train": order[:30], "valid": order[30:40], "test": order[40:50]}, "saver/split/time/split_dict.pt")
    graph = folder.graph(graph=folder.path / "saver")
    assert graph.splits[order, 0].tolist() == [1] * 30 + [2] * 10 + [3] * 10 + [0] * 10 and "node_year" in graph.notes


@pytest.mark.parametrize("zipped", [True, False])
def test_numpy_arrays_in_a_torch_file(folder, zipped):
    options = {"_use_new_zipfile_serialization": zipped}
    for sets in (SETS, {name: values.tolist() for name, values in SETS.items()}):
        assert folder.graph(edges=RING, labels=Y, splits=saved(folder, sets, **options)).splits[:, 0].tolist() == ROLES
    content = {"edge_index": RING.astype(">i4"), "x": np.asfortranarray(X), "y": np.array(list("ababab"))}
    content |= {"num_nodes": np.int64(6), "train": np.arange(6), "test": np.arange(0), "odd": np.array([{}])}
    graph = folder.graph(graph=saved(folder, content, **options))
    assert np.array_equal(graph.adjacency, ONE_WAY.T) and np.array_equal(graph.features, X)
    assert graph.classes == list("ababab") and "): odd" in graph.notes


def test_a_torch_file_of_the_old_kind_may_be_cut_anywhere(folder):
    content = saved(folder, SETS, _use_new_zipfile_serialization=False).read_bytes()
    for length in range(150, 160):
        with pytest.raises(DgcnError):
            folder.store(edges=folder.file(content[:length], "cut.pt"))


def test_a_newer_pickle_protocol_is_named(folder):
    with pytest.raises(DgcnError, match="default pickle_protocol"):
        folder.store(edges=saved(folder, torch.tensor(RING), pickle_protocol=4))


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, np.array])
def test_matlab(folder, kind, options):
    content = {"Network": kind(ADJACENCY), "Attributes": kind(X), "Label": Y + 1.0, "Class": Y}
    graph = folder.graph(graph=matlab(folder, content | {"train_mask": np.array([1, 1, 0, 0, 0, 0])}, **options))
    assert np.array_equal(graph.adjacency, ADJACENCY) and np.array_equal(graph.features, X)
    assert graph.classes == list("121212") and graph.splits.sum() == 2 and "): Class" in graph.notes


def test_matlabs_structs_cells_and_sparse_labels(folder):
    problem = {"Problem": {"A": scipy.sparse.csc_matrix(2 * ADJACENCY), "title": "ring"}}
    graph = folder.graph(edges=matlab(folder, problem | {"y": np.array(["ab", "c"] * 3, object)}))
    assert np.array_equal(graph.adjacency, 2 * ADJACENCY) and graph.classes == ["ab", "c"] * 3
    groups = np.array([Y, np.ones(6)]).T
    path = matlab(folder, {"network": ADJACENCY, "group": scipy.sparse.csc_matrix(groups)})
    assert np.array_equal(folder.graph(graph=path).labels, groups)
    assert np.array_equal(folder.graph(edges=RING, features=path, array="features=group").features, groups)


def test_matlab_asks_what_its_file_leaves_open(folder):
    path = matlab(folder, {"PAP": ADJACENCY, "PLP": np.ones((6, 6)), "y": Y, "train_idx": [1, 2], "val_idx": [3, 4]})
    with pytest.raises(DgcnError, match="both PAP and PLP may be the adjacency matrix"):
        folder.store(graph=path)
    with pytest.raises(DgcnError, match="say --id-base 1 or 0"):
        folder.store(graph=path, array="edges=PAP")
    assert folder.graph(graph=path, array="edges=PAP", id_base=1).splits[:, 0].tolist() == [1, 1, 2, 2, 0, 0]
    listed = folder.graph(graph=matlab(folder, {"E": RING.T + 1.0}), id_base=1)
    assert np.array_equal(listed.adjacency, ADJACENCY) and listed.ids == [1, 2, 3, 4, 5, 6]


def test_a_matlab_file_that_cannot_be_read_is_refused_for_its_own_cause(folder):
    content = matlab(folder, {"network": ADJACENCY}).read_bytes()
    with pytest.raises(DgcnError, match="truncated or damaged"):
        folder.store(graph=folder.file(content[:-50], "cut.mat"))
    with pytest.raises(DgcnError, match="save it again with -v7"):
        folder.store(graph=folder.file(b"MATLAB 7.3".ljust(124) + b"\0\2IM" + bytes(400), "new.mat"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train_mask": np.array([1, 1, 0, 0, 0])}, r"shape \(5,\), but the graph has 6"),
        ({"train_mask": np.array([1.0, 1, 0, 0, 0, 0, 0])}, r"shape \(7,\), but the graph has 6"),
        ({"train_mask": np.ones((5, 2), bool)}, r"shape \(5, 2\), but the graph has 6"),
        ({"train_mask": np.array([0, 2, 2, 0, 0, 0])}, "as a mask does, but not only 0 and 1"),
        ({"train_mask": Y == 0, "train_idx": np.array([0, 2])}, "both train_mask and train_idx"),
        ({"x": X.T}, "a column for each vertex"),
        ({"y": Y[:5]}, "has 5 rows, but the graph has 6"),
        ({"y": np.array(list("ababa"))}, "has 5 rows, but the graph has 6"),
        ({"edge_weight": np.ones(12)}, "but there are 6 edges"),
        ({"num_edges_list": np.array([7])}, "num_edges_list says 7"),
    ],
)
def test_sizes_must_agree(folder, changes, cause):
    arrays = {"edge_index": RING, "num_nodes": np.array(6), "x": X, "y": Y}
    with pytest.raises(DgcnError, match=cause):
        folder.store(graph=folder.file(arrays | changes))


@pytest.mark.parametrize("test", [np.array([0, 0, 0, 0, 1]), np.array([0, 0, 0, 0, 0, 1, 1])])
def test_every_mask_in_a_file_of_splits_is_measured(folder, test):
    with pytest.raises(DgcnError, match=r"\(test\) has the shape"):
        folder.store(edges=RING, labels=Y, splits={"train": np.array([1, 1, 0, 0, 0, 0]), "test": test})


def test_a_stored_run_reopens_a_bundle_whose_arrays_disagree(folder):
    arrays = {"edge_index": RING, "x": X, "y": Y, "num_edges_list": [7], "train_mask": Y == 0, "train_idx": [0, 3, 5]}
    assert folder.graph(graph=folder.file(arrays), legacy=True).splits[:, 0].tolist() == [1, 0, 0, 1, 0, 1]


def test_a_matlab_file_that_would_crash_its_reader_is_damaged(folder):
    path = Path(matlab(folder, {"A": ADJACENCY}))
    content = bytearray(path.read_bytes())
    content[176] = 8  # the type of the matrix's values, now one that the format leaves unused
    path.write_bytes(content)
    with pytest.raises(DgcnError, match="damaged"):
        folder.store(graph=str(path))
