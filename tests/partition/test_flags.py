"""A flag about the graph is honoured or refused."""

import numpy as np
import pytest
import scipy.sparse

from dgcn.errors import DgcnError, UsageError
from dgcn.partition import GraphRequest
from dgcn.partition.__main__ import main
from dgcn.partition.build import write_store
from dgcn.partition.ready import ready_store
from tests.partition.helpers import Dense

EDGES = "source,target\n0,1\n1,2\n2,3\n"
ENDS = np.array([[0, 1, 2], [1, 2, 3]])
NODES = "id,a,b,label\n0,1,-2,x\n1,,4,y\n2,0.5,0,x\n3,-1,3,y\n"


def joined(folder, *lists, **flags):
    request = GraphRequest(edges=[str(folder.file(content)) for content in lists], **flags)
    return Dense.of(write_store(request, folder.path / "joined"))


def test_several_edge_lists_are_one_graph(folder):
    graph = joined(folder, "source,target\n0,1\n", "dst;src\n2;1\n", np.array([[2, 3], [0, 3], [0, 1]]), directed=True)
    assert np.argwhere(graph.adjacency.T).tolist() == [[0, 1], [0, 3], [1, 2], [2, 3]]


@pytest.mark.parametrize("spelling", ["--edges a.csv --edges b.csv", "--edges a.csv b.csv"])
def test_the_command_takes_them_either_way(folder, monkeypatch, capsys, spelling):
    monkeypatch.chdir(folder.path)
    folder.file("1,0\n", "a.csv")
    folder.file("1,2\n", "b.csv")
    assert main([*spelling.split(), "--out", "store", "--quiet"]) == 0
    assert ready_store(GraphRequest("store"), None).facts.num_edges == 4
    assert main(["--edges", "a.csv", "./a.csv", "--out", "twice"]) == 2
    assert main([*spelling.split(), "--features", "a.csv", "--features", "b.csv"]) == 2
    errors = capsys.readouterr().err
    assert "names a.csv twice" in errors and "--features takes one file" in errors


def test_a_header_that_several_lists_share_is_no_edge(folder):
    lists = "left,right\nann,bob\nbob,cy\n", "left,right\ncy,ann\n"
    with pytest.raises(DgcnError, match="'left' and 'right' occur nowhere else"):
        joined(folder, *lists)
    assert sorted(joined(folder, *lists, header="edges").ids) == ["ann", "bob", "cy"]


def test_a_matrix_is_not_one_of_several_lists(folder):
    scipy.sparse.save_npz(folder.path / "matrix.npz", scipy.sparse.eye(4).tocsr())
    with pytest.raises(UsageError, match="cannot be one of several"):
        joined(folder, EDGES, (folder.path / "matrix.npz").read_bytes())


@pytest.mark.parametrize(
    ("files", "flag"),
    [
        ({"edges": ENDS}, {"source_column": "1"}),
        ({"edges": ENDS}, {"delimiter": ";"}),
        ({"edges": ENDS}, {"decimal": "comma"}),
        ({"edges": ENDS}, {"header": "all"}),
        ({"edges": EDGES}, {"no_header": "labels"}),
        ({"edges": EDGES}, {"id_column": "id"}),
        ({"edges": EDGES}, {"id_base": 1}),
        ({"edges": EDGES}, {"reverse": True}),
        ({"edges": EDGES}, {"split_fractions": "0.5,0.2,0.3"}),
        ({"edges": EDGES, "features": NODES, "impute": "zero"}, {"feature_lists": "indices"}),
        ({"edges": ENDS, "features": np.eye(4), "order": "natural"}, {"data_seed": 1}),
    ],
)
def test_a_flag_that_the_files_give_no_use_is_refused(folder, files, flag):
    folder.store(**files)
    with pytest.raises(UsageError, match=f"--{next(iter(flag)).replace('_', '-')} would change nothing"):
        folder.store(**files, **flag)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ({"directed": True}, "was stored undirected"),
        ({"data_seed": 1}, "--data-seed would change nothing"),
        ({"duplicates": "sum"}, "--duplicates would change nothing"),
        ({"reverse": True}, "--reverse would change nothing"),
        ({"impute": "zero"}, "with --impute mean"),
        ({"divide_features": True}, "with --normalize-features"),
        ({"normalize_features": False}, "with --normalize-features"),
    ],
)
def test_a_store_refuses_what_it_can_no_longer_do(folder, flag, cause):
    made = {"data_seed": 3, "normalize_features": True, "duplicates": "max"}
    store = folder.store(edges=EDGES, features=NODES, impute="mean", **made)
    assert ready_store(GraphRequest(str(store.path), directed=False, **made), None) is not None
    assert ready_store(GraphRequest(str(store.path), **flag), None) is None
    with pytest.raises(UsageError, match=cause):
        folder.store(graph=store.path, **flag)


def test_a_seed_beside_a_store_draws_its_new_splits(folder):
    files = {"edges": ENDS, "features": np.eye(50), "labels": np.arange(50) % 2}
    again = folder.graph(graph=folder.store(**files).path, data_seed=1, split_fractions="0.6,0.2,0.2")
    assert np.array_equal(again.splits, folder.graph(**files, data_seed=1).splits)


def test_rows_without_ids_beside_a_shuffled_table_need_their_order_stated(folder):
    files = {"edges": EDGES, "features": "id,a\n2,1\n0,2\n3,3\n1,4\n", "labels": np.array([0, 1, 1, 1])}
    with pytest.raises(DgcnError, match="may follow the ids or the rows"):
        folder.store(**files)
    assert folder.graph(**files, id_base=0).labels.tolist() == [0, 1, 1, 1]


def test_dividing_features_keeps_their_signs(folder):
    features = np.array([[3, -1], [-2, 1], [0.25, 0.25], [6, 2]], np.float32)
    divided = folder.graph(edges=ENDS, features=features, divide_features=True).features
    assert divided.tolist() == [[1.5, -0.5], [-2, 1], [0.25, 0.25], [0.75, 0.25]]
