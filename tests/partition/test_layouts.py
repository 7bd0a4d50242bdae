"""Layouts that are not tables, against the libraries that write them."""

import gzip
import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from dgcn.errors import DgcnError
from dgcn.partition import GraphRequest
from dgcn.partition.build import write_store
from tests.partition.helpers import table

RING = table(((vertex, (vertex + 1) % 6) for vertex in range(6)), ("source", "target"))
ADJACENCY_LISTS = "0 1 2 3\n1 2\n2 3 4\n3 4 5 0 1\n4 5\n5\n"
VECTORS = "6 3\n" + "".join(f"{vertex} 0.{vertex}1 -0.5 1.25\n" for vertex in (3, 0, 1, 2, 5, 4))


def write_node_link(graph, path, key="edges"):
    document = nx.node_link_data(graph)  # Its name for the edges, and the argument that sets it, differ by release.
    document[key] = document.pop("edges" if "edges" in document else "links")
    path.write_text(json.dumps(document))


WRITERS = {
    "g.txt": nx.write_adjlist,
    "g.csv.gz": lambda graph, path: nx.write_adjlist(graph, path, delimiter=","),
    "g.edgelist": nx.write_edgelist,
    "g.tsv": lambda graph, path: nx.write_edgelist(graph, path, delimiter="\t"),
    "g.graphml": nx.write_graphml,
    "g.xml.gz": nx.write_graphml,
    "g.json": write_node_link,
    "d3.json": lambda graph, path: write_node_link(graph, path, "links"),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITERS)
def test_what_networkx_writes(folder, name, seed):
    rng, directed = np.random.default_rng(seed), seed % 2 == 1
    source = nx.gnm_random_graph(40, 400, seed, directed)
    source = nx.relabel_nodes(source, {v: f"Köln{v}" if seed > 1 else 3 * v + 1 for v in source})
    is_edge_list, is_document = name in ("g.edgelist", "g.tsv"), "ml" in name or "json" in name
    source.add_nodes_from([] if is_edge_list else ["alone" if seed > 1 else 500])
    for _, _, data in source.edges(data=True):
        data |= {"note": "a {b}, c", "weight": (np.float64 if is_edge_list else float)(rng.integers(1, 9) / 4)}
    for _, data in source.nodes(data=True):
        data |= {"age": int(rng.integers(90)), "label": "ab"[rng.integers(2)]}
    WRITERS[name](source, folder.path / name)
    weight = "weight" if is_edge_list or is_document else None
    flags = {} if is_document else {"directed": directed}
    graph = folder.graph(graph=folder.path / name, weight_column=weight, memory="64K", **flags)
    assert sorted(graph.ids) == sorted(source)
    np.testing.assert_array_equal(graph.adjacency.T, nx.to_numpy_array(source, graph.ids, weight=weight))
    assert not weight or "'note'" in graph.notes
    if is_document:
        assert graph.features[:, 0].tolist() == [source.nodes[vertex]["age"] for vertex in graph.ids]
        assert graph.classes == [source.nodes[vertex]["label"] for vertex in graph.ids]


def test_adjacency_lists_by_suffix_or_by_flag(folder):
    store = folder.store(edges=folder.file(ADJACENCY_LISTS, "g.adjlist"))
    assert (store.facts.num_vertices, store.facts.num_edges) == (6, 20)
    with pytest.raises(DgcnError, match="--edge-layout adjlist") as refusal:
        folder.store(edges=ADJACENCY_LISTS)
    assert "truncated" not in str(refusal.value)
    for text in (
        ADJACENCY_LISTS,
        f"node,neighbours\n{ADJACENCY_LISTS.replace(' ', ', ')}",
        "0: 1 2 3\n1: 2 3\n2: 3 4\n3: 4 5\n4: 5",
    ):
        assert folder.store(edges=folder.file(text, "g.graph"), edge_layout="adjlist").facts == store.facts


def test_each_list_has_its_own_layout(folder):
    lists = [str(folder.file("0 1 2\n7\n", "a.txt")), str(folder.file("3 4 5\n", "b.txt"))]

    store = write_store(GraphRequest(edges=lists, edge_layout="a.txt=adjlist"), folder.path / "store")
    assert sorted(store.read_ids(0, 6)) == [0, 1, 2, 3, 4, 7] and store.facts.num_edges == 6


@pytest.mark.parametrize(
    ("text", "question", "flags", "ids"),
    [
        ("a b\n#c a\n", "--comment edges=none", {"comment": "none"}, ["a", "b", "#c"]),
        ("root 1\n1 2\n2 1\n", "--skip-lines for a title or --text-ids", {"text_ids": True}, ["1", "2", "root"]),
        ("New York,Rome\nRome,Oslo\n", "--delimiter edges=CHAR", {"delimiter": ","}, ["Oslo", "Rome", "New York"]),
    ],
)
def test_adjacency_lists_of_names_ask_what_they_cannot_prove(folder, text, question, flags, ids):
    with pytest.raises(DgcnError, match=question):
        folder.store(edges=text, edge_layout="adjlist")
    assert folder.graph(edges=text, edge_layout="adjlist", **flags).ids == ids


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("g.txt", nx.write_multiline_adjlist, "multiline adjacency lists"),
        ("g.txt", lambda _, path: nx.write_edgelist(nx.grid_2d_graph(2, 2), path), "with another delimiter"),
        ("g.gexf", nx.write_gexf, "is GEXF"),
        ("g.graphml", lambda graph, path: path.write_text("".join(nx.generate_graphml(graph))[:-30]), "not XML"),
        (
            "g.graphml",
            lambda _, path: path.write_text("<graphml><graph ></graph><graph ></graph></graphml>"),
            "several",
        ),
    ],
)
def test_what_is_not_read_is_named(folder, name, write, cause):
    write(nx.cycle_graph(6), folder.path / name)
    with pytest.raises(DgcnError, match=cause):
        folder.store(edges=folder.path / name)


def test_a_documents_attributes_are_columns(folder):
    karate = nx.karate_club_graph()
    karate.graph["edge_default"] = {"weight": 9}
    del karate.edges[0, 1]["weight"]
    nx.write_graphml(karate, path := folder.path / "karate.graphml")
    graph = folder.graph(graph=path, label_column="club", weight_column="weight")
    assert graph.classes == [club for _, club in karate.nodes(data="club")] and graph.adjacency[0, 1] == 9
    assert np.array_equal(folder.graph(graph=path, schema=graph.store.schema).features, graph.features)
    assert "without name" in graph.notes and "were not read" in folder.graph(graph=path, features=np.eye(34)).notes
    assert folder.graph(graph=path, features=np.eye(34), labels=path, label_column="club").classes == graph.classes


def test_node_link_json_as_d3_has_it(folder):
    content = {"nodes": [{"size": 5}, {"size": 6}, {"size": 7}], "links": [{"source": 2, "target": 0}]}
    graph = folder.graph(edges=folder.file(json.dumps(content), "d3.txt"), edge_layout="node-link")
    assert graph.features[:, 0].tolist() == [5, 6, 7] and np.argwhere(graph.adjacency).tolist() == [[0, 2], [2, 0]]


def test_vertices_without_attributes_have_no_features(folder):
    write_node_link(nx.relabel_nodes(nx.cycle_graph(6), lambda vertex: 5 - vertex), folder.path / "ring.json")
    assert folder.store(edges=folder.path / "ring.json").facts == folder.store(edges=RING).facts


def test_ragged_lists_of_labels(folder):
    text = "0 3 7\n1 3\n2 7\n3 1\n4 1 3\n5\n"
    for ragged in (text, "0 3 7\n1 3\n2 7\n3 1\n4 1 3\n5 7\n", "0 1 3 7\n1 3\n2 7 1\n3\n4 1 3 7 9\n5 7\n"):
        with pytest.raises(DgcnError, match=r"--label-layout (labels=)?lists"):
            folder.store(edges=RING, labels=ragged, task="multilabel")
    graph = folder.graph(edges=RING, labels=text, label_layout="lists")
    assert graph.store.schema["class_names"] == ["1", "3", "7"] and graph.store.facts.task == "multilabel"
    assert graph.labels.tolist() == [[0, 1, 1], [0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 1, 0], [0, 0, 0]]


def test_word2vec(folder):
    expected = np.array([[0.01 + vertex / 10, -0.5, 1.25] for vertex in range(6)])
    for content in (VECTORS, gzip.compress(VECTORS.replace("\n", " \r\n").encode())):
        assert folder.graph(edges=RING, features=content).features == pytest.approx(expected)
    with pytest.raises(DgcnError, match="declares 7 vectors in line 1 and has 6"):
        folder.store(edges=RING, features=VECTORS.replace("6 3", "7 3"))
    with pytest.raises(DgcnError, match="binary format"):
        folder.store(edges=RING, features=b"1 30\n0 " + np.linspace(-1, 1, 30, dtype=np.float32).tobytes())
    narrow = "6 1\n" + table(((vertex, 2 * vertex) for vertex in range(6)), delimiter=" ")
    with pytest.raises(DgcnError, match="word2vec's sizes or vertex 6"):
        folder.store(edges=RING, features=narrow)
    assert folder.graph(edges=RING, features=narrow, feature_layout="word2vec").features.T.tolist() == [
        [0, 2, 4, 6, 8, 10]
    ]


def test_features_in_long_form(folder):
    rows = [(vertex, vertex + step, 1.0) for vertex in range(6) for step in (0, 1)]
    header, expected = ("node_id", "feature_id", "value"), np.eye(6, 7) + np.eye(6, 7, 1)
    graph = folder.graph(edges=RING, features=table(rows, header))
    assert np.array_equal(graph.features, expected)
    dated = folder.graph(edges=RING, features=table(((*row, 2020) for row in rows), (*header, "year")))
    assert np.array_equal(dated.features, expected) and "('year') were ignored" in dated.notes
    fewer = folder.graph(edges=RING, features=table(rows[:4], header), schema=graph.store.schema)
    assert np.array_equal(fewer.features, expected * (np.arange(6) < 2)[:, None])
    pairs = table((row[:2] for row in rows), ("node", "word"))
    with pytest.raises(DgcnError, match="--feature-layout long"):
        folder.store(edges=RING, features=pairs)
    assert np.array_equal(folder.graph(edges=RING, features=pairs, feature_layout="long").features, expected)
    with pytest.raises(DgcnError, match="feature 0 of vertex 0 twice"):
        folder.store(edges=RING, features=table([*rows, rows[0]], header))


def test_what_pandas_melts(folder):
    wide = pd.DataFrame({"user": range(6), "age": np.arange(6) + 20.5, "rank": np.arange(6) % 4})
    graph = folder.graph(edges=RING, features=wide.melt("user").to_csv())
    assert graph.store.schema["features"]["columns"] == ["age", "rank"]
    assert np.array_equal(graph.features, wide[["age", "rank"]])
