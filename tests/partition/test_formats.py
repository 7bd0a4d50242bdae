"""Every layout, against the counts published with it or against the library that wrote it."""

import gzip
import json
import shutil

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from dgcn.errors import DataError
from dgcn.partition import GraphRequest, fetch, from_arrays
from dgcn.partition.catalogue import find_dataset
from tests.partition.helpers import Dense, table

REAL = {
    "Cora": (2708, 10556, 1433, 7),
    "CiteSeer": (3327, 9104, 3703, 6),
    "gnn_benchmark/cora.npz": (2708, 10556, 1433, 7),
    "gnn_benchmark/amazon_photo.npz": (7650, 238162, 745, 8),
    "heterophilous/tolokers.npz": (11758, 1038000, 10, 2),
    "heterophilous/chameleon_directed.npz": (2277, 62742, 2325, 5),
    "mtx/karate.mtx": (34, 156, 128, 0),
    "mtx/Ragusa16.mtx": (24, 116, 128, 0),
    "mtx/netscience.mtx": (1589, 5484, 128, 0),
    "metis/4elt.graph": (15606, 91756, 128, 0),
    "metis/hep-th.graph": (8361, 31502, 128, 0),
    "metis/lesmis.graph": (77, 508, 128, 0),
}


def counts(store):
    return store.facts.num_vertices, store.facts.num_edges, store.facts.num_features, store.facts.num_classes


@pytest.mark.parametrize("name", REAL)
def test_real_graphs_have_their_published_counts(folder, data_root, name):
    store = folder.store(graph=data_root / name)
    assert counts(store) == REAL[name]
    assert store.facts.symmetric
    assert store.facts.num_splits == (10 if "heterophilous" in name else 1)
    assert (store.facts.weights == "given") == any(word in name for word in ("Ragusa", "netscience", "lesmis"))


def test_real_graphs_that_need_flags(folder, data_root):
    wiki = folder.store(edges=data_root / "wiki/Wiki_edgelist.txt", labels=data_root / "wiki/wiki_labels.txt")
    assert counts(wiki) == (2405, 23192, 128, 17)
    lines = (data_root / "ppi/PPI.cmty").read_text().splitlines()
    pairs = table((vertex, label) for label, line in enumerate(lines) for vertex in line.split())
    ppi = folder.store(edges=data_root / "ppi/PPI.ungraph", labels=pairs, task="multilabel")
    assert counts(ppi) == (3890, 75690, 128, 50)
    with pytest.raises(DataError, match=r"west0067.*negative; --ignore-weights"):
        folder.store(graph=data_root / "mtx/west0067.mtx")
    assert counts(folder.store(graph=data_root / "mtx/west0067.mtx", ignore_weights=True))[:2] == (67, 574)
    chameleon = folder.store(graph=data_root / "heterophilous/chameleon_directed.npz", directed=True)
    assert (chameleon.facts.num_edges, len(chameleon.read_edges(0, 2277).loop_rows)) == (36101 - 50, 50)


@pytest.mark.parametrize("name", ["Cora", "CiteSeer"])
def test_planetoid_equals_pyg(folder, data_root, name):
    from torch_geometric.io import read_planetoid_data
    from torch_geometric.transforms import NormalizeFeatures

    data = NormalizeFeatures()(read_planetoid_data(str(data_root / name / "raw"), name))
    graph = folder.graph(graph=name, root=data_root)
    np.testing.assert_allclose(graph.features, data.x, rtol=1e-6)
    np.testing.assert_array_equal(graph.labels, data.y)
    np.testing.assert_array_equal(graph.splits[:, 0], data.train_mask + 2 * data.val_mask + 3 * data.test_mask)
    assert sorted(np.argwhere(graph.adjacency).tolist()) == sorted(data.edge_index.T.tolist())


COUNT = 30
RANDOM = np.random.default_rng(0)
MATRIX = (RANDOM.random((COUNT, COUNT)) < 0.1) * RANDOM.integers(1, 9, (COUNT, COUNT))
PATTERN = ((MATRIX + MATRIX.T) > 0) & ~np.eye(COUNT, dtype=bool)
X, Y, ROLES = RANDOM.random((COUNT, 3), np.float32), np.arange(COUNT) % 4, np.arange(COUNT) % 3 + 1


def assert_example(graph, labels=Y):
    np.testing.assert_array_equal(graph.adjacency, PATTERN)
    np.testing.assert_array_equal(graph.features, X)
    np.testing.assert_array_equal(graph.labels, labels)
    np.testing.assert_array_equal(graph.splits[:, 0], ROLES)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "mtx", "dense mtx"])
def test_matrices(folder, layout):
    path = folder.path / ("a.mtx" if "mtx" in layout else "a.npz")
    if "mtx" in layout:
        scipy.io.mmwrite(path, MATRIX if layout == "dense mtx" else scipy.sparse.coo_matrix(MATRIX))
    else:
        scipy.sparse.save_npz(path, scipy.sparse.coo_matrix(MATRIX).asformat(layout))
    np.testing.assert_array_equal(folder.graph(graph=path, directed=True, memory="64K").adjacency, MATRIX.T)
    np.testing.assert_array_equal(folder.graph(graph=path, directed=True, reverse=True).adjacency, MATRIX)
    np.testing.assert_array_equal(folder.graph(graph=path).adjacency, np.maximum(MATRIX, MATRIX.T))
    np.testing.assert_array_equal(folder.graph(graph=path, ignore_weights=True).adjacency, MATRIX + MATRIX.T > 0)


def test_metis(folder):
    text = "% vertex and edge weights\n4 2 11 2\n7 7 2 5\n1 1 1 5 4 3\n% isolated\n2 2\n3 3 2 3\n"
    graph = folder.graph(graph=folder.file(text, "a.graph"), labels="1,a\n4,b\n")
    assert graph.adjacency.tolist() == [[0, 5, 0, 0], [5, 0, 0, 3], [0, 0, 0, 0], [0, 3, 0, 0]]
    assert (graph.ids, graph.classes) == ([1, 2, 3, 4], ["a", None, None, "b"])
    for damaged, message in (
        ("3 2\n2\n1 3\n", "truncated"),
        ("2 1\n2\n5\n", "line 3: '5'"),
        ("2 1\n2\n1\n1\n", "line 4"),
    ):
        with pytest.raises(DataError, match=message):
            folder.store(graph=folder.file(damaged, "b.graph"))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_pyg_data_keeps_its_meaning(folder, weighted):
    from torch_geometric.data import Data

    index = torch.tensor([[0, 0, 1, 2, 2, 3], [1, 1, 2, 2, 2, 0]])
    weights = torch.tensor([1.0, 2, 3, 5, 4, 6]) if weighted else None
    masks = {f"{name}_mask": torch.from_numpy(code == ROLES) for code, name in enumerate(("train", "val", "test"), 1)}
    data = Data(torch.from_numpy(X), index, y=torch.from_numpy(Y), edge_weight=weights, note="text", **masks)
    expected = from_arrays(COUNT, *index.numpy(), weights, X, Y, ROLES, merge_duplicates=True)
    for content in (data, (data.to_dict(), None, Data)):
        torch.save(content, folder.path / "data.pt")
        store = folder.store(graph=folder.path / "data.pt")
        assert store.facts == expected.facts
        assert Dense.of(store).adjacency[1, 0] == (3 if weighted else 2)
        assert store.read_edges(0, COUNT).loop_weights.tolist() == ([5, 4] if weighted else [2])


def test_reddit(folder):
    folder.file({"feature": X.astype(np.float64), "label": Y, "node_types": ROLES}, "Reddit/raw/reddit_data.npz")
    scipy.sparse.save_npz(folder.path / "Reddit/raw/reddit_graph.npz", scipy.sparse.coo_matrix(PATTERN * 2))
    assert_example(folder.graph(graph="reddit", root=folder.path))
    assert_example(folder.graph(graph=folder.path / "Reddit"))
    (folder.path / "Reddit/raw").rename(folder.path / "flat")
    (folder.path / "Reddit").rmdir()
    (folder.path / "flat").rename(folder.path / "reddit")
    assert_example(folder.graph(graph="Reddit", root=folder.path))


@pytest.mark.parametrize("multilabel", [False, True])
def test_graphsaint(folder, multilabel):
    labels = np.stack([Y % 2, Y // 2], axis=1) if multilabel else Y
    folder.file(X, "Yelp/raw/feats.npy")
    folder.file(json.dumps({v: labels[v].tolist() for v in reversed(range(COUNT))}), "Yelp/raw/class_map.json")
    roles = {key: np.flatnonzero(code == ROLES).tolist() for code, key in enumerate(("tr", "va", "te"), 1)}
    folder.file(json.dumps(roles), "Yelp/raw/role.json")
    scipy.sparse.save_npz(folder.path / "Yelp/raw/adj_full.npz", scipy.sparse.csr_matrix(PATTERN * 0.5))
    assert_example(folder.graph(graph="Yelp", root=folder.path), labels)


def test_ogb(folder):
    def save(name, rows):
        folder.file(gzip.compress(table(np.reshape(rows, (len(rows), -1))).encode()), f"ogbn_arxiv/{name}.csv.gz")

    edges = np.argwhere(np.triu(PATTERN))
    for name, rows in {"edge": edges, "node-feat": X, "node-label": Y, "num-node-list": [COUNT]}.items():
        save(f"raw/{name}", rows)
    for code, name in enumerate(("train", "valid", "test"), 1):
        save(f"split/time/{name}", np.flatnonzero(code == ROLES))
    assert_example(folder.graph(graph="ogbn-arxiv", root=folder.path))

    shutil.copytree(folder.path / "ogbn_arxiv/split", folder.path / "ogbn_papers100M/split")
    arrays = {"edge_index": edges.T, "node_feat": X, "num_nodes_list": [COUNT], "num_edges_list": [len(edges)]}
    folder.file(arrays, "ogbn_papers100M/raw/data.npz")
    folder.file(
        {"node_label": np.where(np.arange(COUNT) == 4, np.nan, Y)[:, None]}, "ogbn_papers100M/raw/node-label.npz"
    )
    graph = folder.graph(graph="ogbn-papers100M", root=folder.path)
    np.testing.assert_array_equal(graph.adjacency, PATTERN)
    assert (graph.labels[3:6].tolist(), graph.splits[3:6, 0].tolist()) == ([3, -1, 1], [1, 0, 3])

    save("raw/num-edge-list", [len(edges) + 1])
    with pytest.raises(DataError, match=r"edge\.csv\.gz has .* truncated"):
        folder.store(graph="ogbn-arxiv", root=folder.path)


@pytest.mark.parametrize(
    ("name", "file", "widths"),
    [
        ("Amazon", "data.pt", (300, 24)),
        ("subgraph3", "data.pt", (128, 256)),
        ("subgraph5", "subgraph5_graph.pt", (128, 256)),
    ],
)
def test_benchmark_graphs_get_random_data(folder, name, file, widths):
    with pytest.raises(DataError, match=rf"{name}/processed/data\.pt"):
        folder.store(graph=name, root=folder.path)
    path = folder.file("", f"{name}/processed/{file}")
    edges = torch.from_numpy(np.argwhere(PATTERN))
    torch.save(edges.int(), path, _use_new_zipfile_serialization=False)
    graph = folder.graph(graph=name, root=folder.path)
    assert counts(graph.store) == (COUNT, PATTERN.sum(), *widths)
    assert graph.splits.all() and graph.splits.max() == 1
    assert "features are random" in graph.notes and "labels are random" in graph.notes
    torch.save(edges.T, path)
    assert folder.store(graph=name, root=folder.path, memory="64K").facts == graph.store.facts
    assert folder.store(graph=path, random_features=widths[0], random_labels=widths[1]).facts == graph.store.facts
    assert folder.store(graph=name, root=folder.path, data_seed=1).facts != graph.store.facts


@pytest.mark.parametrize(
    ("name", "place", "folder_found"),
    [
        ("Cora", "Cora/Cora/raw", "Cora/Cora"),
        ("Cora", "Planetoid/cora/raw", "Planetoid/cora"),
        ("ogbn-arxiv", "ogbn_arxiv_pyg", "ogbn_arxiv_pyg"),
        ("Reddit", "reddit", "reddit"),
        ("Reddit", "raw", "."),
        ("Flickr", "flickr", "flickr"),
    ],
)
def test_named_graphs_are_found_where_other_tools_put_them(folder, monkeypatch, name, place, folder_found):
    monkeypatch.setenv("DGCN_MIRROR", (folder.path / "no mirror").as_uri())
    for file in find_dataset(name).files:
        folder.file("", f"{place}/{file if name.startswith('ogbn') else file.removeprefix('raw/')}")
    assert fetch(GraphRequest(name, str(folder.path))).samefile(folder.path / folder_found)


def test_cagnets_protein_is_subgraph3(folder):
    torch.save(torch.from_numpy(np.argwhere(PATTERN)), folder.file("", "protein/processed/protein.pt"))
    assert counts(folder.store(graph="subgraph3", root=folder.path)) == (COUNT, PATTERN.sum(), 128, 256)
