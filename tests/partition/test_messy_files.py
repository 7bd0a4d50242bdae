"""Files as people save them give the store of the clean ones."""

import bz2
import gzip
import io
import json
import lzma
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.partition.helpers import table

COUNT = 12
EDGES = [(0, 2), (0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (6, 7), (7, 8), (8, 11), (10, 11), (3, 10)]
FEATURES = np.array([[vertex + 0.5, -0.25 * vertex, 1000.125 + vertex] for vertex in range(COUNT)], np.float32)
LABELS = [vertex % 3 for vertex in range(COUNT)]
ROLES = ["train", "val", "test", "train"] * 3
CODES = np.array([1, 2, 3, 1] * 3)


def tables(name=str, header=True, delimiter=",", order=list, label=str):
    rows = {
        "edges": (["source", "target"], [(name(a), name(b)) for a, b in EDGES]),
        "features": (["id", "a", "b", "c"], [(name(v), *FEATURES[v].tolist()) for v in range(COUNT)]),
        "labels": (["id", "label"], [(name(v), label(LABELS[v])) for v in range(COUNT)]),
        "splits": (["id", "split"], [(name(v), ROLES[v]) for v in range(COUNT)]),
    }
    return {role: table(order(body), names if header else None, delimiter) for role, (names, body) in rows.items()}


def assert_clean(graph):
    expected = np.zeros((COUNT, COUNT))
    for a, b in EDGES:
        expected[a, b] = expected[b, a] = 1
    np.testing.assert_array_equal(graph.adjacency, expected)
    np.testing.assert_array_equal(graph.features, FEATURES)
    np.testing.assert_array_equal(graph.labels, LABELS)
    np.testing.assert_array_equal(graph.splits[:, 0], CODES)
    assert graph.store.facts.weights == "none"


def quoted(text):
    return re.sub(r"[^,\n]+", lambda match: f'"{match[0]}"', text)


def with_line(line, after):
    return lambda text: "\n".join([*text.split("\n")[:after], line, *text.split("\n")[after:]])


SAVED_AS = {
    "clean": str,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: " " + text.replace(",", " \t ").replace("\n", "  \n "),
    "bars": lambda text: text.replace(",", "|"),
    "padded": lambda text: text.replace(",", " , "),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": lambda text: text.replace(",", " ").replace(".", ","),
    "quoted decimal commas": lambda text: quoted(text).replace(".", ","),
    "thousands": lambda text: re.sub(r"1(0\d\d\.125)", r'"1,\1"', text),
    "quoted": quoted,
    "quoted after spaces": lambda text: quoted(text).replace(",", ", "),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: "\n\n" + with_line("  \n,,\n", 3)(text) + "\n\n",
    "comments": lambda text: "# Saved today, by hand\n% more\n" + with_line("# 1,2", 4)(text),
    "title": lambda text: "Export of 3 May\n\n" + text,
    "padded title": lambda text: "Export" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "excel's separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("how", SAVED_AS)
def test_ways_of_saving(folder, how, header):
    assert_clean(folder.graph(**{role: SAVED_AS[how](text) for role, text in tables(header=header).items()}))


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        lambda v: v + 1,
        lambda v: 7 * v - 20,
        lambda v: v * 10**12,
        lambda v: 2**53 + v,
        lambda v: 2**63 - 5 + v,
        lambda v: f"{v:04d}",
        lambda v: f"n{v}",
        lambda v: f"#tag{v}",
        lambda v: f"Zoë {v}",
    ],
)
def test_ids_are_kept_and_rows_may_come_in_any_order(folder, name, header):
    graph = folder.graph(**tables(name, header, order=lambda rows: rows[5:] + rows[4::-1]))
    assert_clean(graph)
    assert list(map(str, graph.ids)) == [str(name(vertex)) for vertex in range(COUNT)]


def test_equal_graphs_have_equal_bytes(folder):
    clean = folder.store(**tables())
    messy = folder.store(**tables(header=False, delimiter="\t", order=lambda rows: rows[::-1]), memory="64K")
    assert messy.manifest["arrays"] == clean.manifest["arrays"]
    assert messy.facts == clean.facts == folder.store(**tables(lambda v: f"n{v}"), order="random").facts


def saved_by_numpy(values, **options):
    text = io.StringIO()
    np.savetxt(text, values, **options)
    return text.getvalue()


@pytest.mark.parametrize(
    "edges",
    [
        table(EDGES + [(b, a) for a, b in EDGES]),
        table(EDGES + EDGES[:3] + [(2, 0)]),
        table([(a, b, 1700000000 + a) for a, b in EDGES]),
        table([(b, 0.5, a) for a, b in EDGES], ["To", "score", "From"]),
        table([(row, a, b) for row, (a, b) in enumerate(EDGES)], ["", "left", "right"]),
        table([(f'"{row}"', a, b) for row, (a, b) in enumerate(EDGES)], ['"left"', '"right"']),
        table([(float(a), b) for a, b in EDGES]),
        table([(a, b, "{'weight': 1}" if a else "{}") for a, b in EDGES], delimiter=" "),
        "# Directed graph\n# FromNodeId\tToNodeId\n" + table(EDGES, delimiter="\t"),
        "Citation graph\n" + table(EDGES, ["a", "b"], " "),
        table(EDGES[:5], ["src", "dst"]) + table(EDGES[5:], ["src", "dst"]),
        saved_by_numpy(EDGES),
        saved_by_numpy(EDGES, fmt="%.1E").replace(".0E+00", "E+00"),
        np.array(EDGES, np.uint8),
        np.array(EDGES, np.float64).T,
        np.ascontiguousarray(np.array(EDGES).T),
        np.array(EDGES).astype(str),
        {"arr_0": np.array(EDGES)},
    ],
    ids=lambda edges: None if not isinstance(edges, str) else edges[:20],
)
def test_ways_of_listing_edges(folder, edges):
    assert_clean(folder.graph(**{**tables(), "edges": edges}))


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("as_text", [False, True])
def test_arrays_take_their_ids_from_their_rows(folder, base, as_text):
    arrays = {"features": np.asfortranarray(FEATURES, np.float64), "labels": np.array(LABELS) + base, "splits": CODES}
    if as_text:
        arrays = {role: saved_by_numpy(values, fmt="%.8g", delimiter=",") for role, values in arrays.items()}
    graph = folder.graph(edges=table(np.array(EDGES) + base), **arrays)
    assert_clean(graph)
    assert graph.ids == list(range(base, COUNT + base))


def test_parts_in_a_folder_or_a_glob(folder):
    folder.file(table(EDGES[:4], ["src", "dst"]), "parts/part-0.csv")
    folder.file(table([(b, a) for a, b in EDGES[4:8]], ["dst", "src"]), "parts/part-1.csv")
    folder.file(gzip.compress(table(EDGES[8:]).encode()), "parts/part-2.csv.gz")
    for name in ("part-3.csv", "_SUCCESS", ".part-0.csv.crc"):
        folder.file("", f"parts/{name}")
    for edges in (folder.path / "parts", folder.path / "parts/part-*"):
        assert_clean(folder.graph(**{**tables(), "edges": edges}))
        directed = folder.graph(edges=edges, directed=True, num_vertices=COUNT).adjacency
        assert sorted(zip(*np.nonzero(directed.T), strict=True)) == sorted(EDGES)


def test_parquet(folder):
    sources, targets = (pa.array([f"n{v}" for v in ends]).dictionary_encode() for ends in zip(*EDGES, strict=True))
    edges = pa.table({"dst": targets, "src": sources})
    nodes = {"label": LABELS, "x": FEATURES.tolist(), "node_id": [f"n{v}" for v in range(COUNT)], "split": ROLES}
    (folder.path / "edges").mkdir()
    for part in range(2):
        pyarrow.parquet.write_table(edges.slice(6 * part, 6), folder.path / f"edges/{part}.parquet")
    pyarrow.parquet.write_table(pa.table(nodes), folder.path / "nodes.parquet", row_group_size=5)
    assert_clean(folder.graph(edges=folder.path / "edges", features=folder.path / "nodes.parquet"))


def test_one_file_holds_features_labels_and_splits(folder):
    rows = [(ROLES[v], *FEATURES[v], v, LABELS[v]) for v in range(COUNT)]
    edges, named = table(EDGES), folder.file(table(rows, ["split", "a", "b", "c", "id", "label"]))
    assert_clean(folder.graph(edges=edges, features=named))
    assert_clean(folder.graph(edges=edges, features=named, labels=named, splits=named, feature_columns="a:c"))
    by_position = {"id_column": "4", "label_column": "-1", "split_column": "0"}
    assert_clean(folder.graph(edges=edges, features=table(rows), **by_position))
    assert_clean(folder.graph(edges=edges, features=table(rows), feature_columns="1-2,3", **by_position))


@pytest.mark.parametrize("form", ['"[{}, {}, {}]"', "[{},{},{}]", "{} {} {}", '"[{} {}\n {}]"', "{};{};{}"])
def test_features_as_a_list_in_one_cell(folder, form):
    features = table([(v, form.format(*FEATURES[v])) for v in range(COUNT)], ["id", "features"])
    assert_clean(folder.graph(**{**tables(), "features": features}))


def test_features_as_active_indices(folder):
    active = {"b": [3, 0], "a": [1], "c": []}
    as_json = folder.file(json.dumps(active), "features.json")
    for features in (as_json, table([(key, f'"{value}"') for key, value in active.items()], ["id", "words"])):
        graph = folder.graph(edges="a,b\nb,c\n", features=features)
        assert graph.features.tolist() == [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]]


def test_ways_of_giving_splits(folder):
    members = {role: [v for v in range(COUNT) if ROLES[v] == role] for role in ("train", "val", "test")}
    for role, vertices in members.items():
        folder.file(table([[vertex] for vertex in vertices]), f"lists/{role}.txt")
    masks = np.stack([code == CODES for code in (1, 2, 3)], axis=1)
    for splits in (
        folder.path / "lists",
        folder.file(json.dumps(members), "splits.json"),
        {f"idx_{role}": np.array(vertices) for role, vertices in members.items()},
        {f"{role}_mask": mask for role, mask in zip(members, masks.T, strict=True)},
        masks,
        np.array(ROLES),
        table([(v, *masks[v]) for v in range(COUNT)], ["id", "train_mask", "val_mask", "test_mask"]),
    ):
        assert_clean(folder.graph(**{**tables(), "splits": splits}))


def test_class_names(folder):
    names = ["Bäume", "Café, bar", "none"]
    files = tables(label=lambda label: f'"{names[label]}"')
    graph = folder.graph(**{**files, "labels": files["labels"].encode("cp1252")})
    assert_clean(graph)
    assert graph.store.schema["class_names"] == names


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "", "0", "NaN", "-1"], ["1", None, "0", None, None]),
        (["1", "-1", "1", "", "-1"], ["1", "-1", "1", None, "-1"]),
        (["10.0", "20.0", "NA", "10", "-1"], ["10", "20", None, "10", None]),
        (["cat", "", "dog", "nan", "-1"], ["cat", None, "dog", None, None]),
        (["01", "02", "01", "", "10"], ["01", "02", "01", None, "10"]),
    ],
)
def test_missing_labels(folder, cells, classes):
    graph = folder.graph(edges="1,0\n2,3\n4,5\n", labels=table(enumerate(cells), ["id", "label"]))
    assert graph.classes == [*classes, None]
    assert not graph.splits[graph.labels < 0].any()


def test_several_labels_per_vertex(folder):
    expected = [[1, 0, 1], [0, 1, 0], [1, 1, 0]]
    for labels, flags in (
        (np.array(expected), {}),
        (table([(v, *row) for v, row in enumerate(expected)], ["id", "p", "q", "r"]), {}),
        ('id,label\n0,"[0, 2]"\n1,[1]\n2,"[1,0]"\n', {}),
        ("id,label\n0,p|r\n1,q\n2,q;p\n", {"task": "multilabel"}),
        ("0 p\n0 r\n1 q\n2 q\n2 p\n", {"task": "multilabel"}),
    ):
        graph = folder.graph(edges="1,0\n1,2\n", labels=labels, **flags)
        assert (graph.store.facts.task, graph.labels.tolist()) == ("multilabel", expected)


def test_what_was_inferred_is_said(folder):
    notes = folder.graph(edges="My graph\na;b;w\n1;2;0,5\n2;1;0,5\n2;2;1\n2;5;1\n", labels="1;x\n2;y\n9;y\n").notes
    for part in ("semicolons", "'My graph'", "undirected", "1 repeated", "self-loops", "--weight-column", "random"):
        assert part in notes
    assert "1 vertices are isolated" in notes and "1 vertices have no label" in notes and "drew splits" in notes
