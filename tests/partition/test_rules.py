"""Files that invite a wrong guess give the right graph, or a question whose flag then does."""

import itertools
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from dgcn._util.arguments import options_from
from dgcn.errors import DataError, UsageError
from dgcn.partition import GraphRequest
from dgcn.partition.__main__ import main
from dgcn.partition.build import write_store
from dgcn.partition.cli import make_parser
from dgcn.partition.raw import MAX_WIDTH
from tests.partition.helpers import Dense, table

SAMPLES = Path(__file__).parents[1] / "fixtures/tables"
TREES = ["ash", "birch", "cedar", "elm", "fir", "hazel"]
RING = "source,target\n0,1\n1,2\n2,3\n3,4\n4,5\n5,0\n"


@pytest.fixture
def read(folder, monkeypatch):
    """Takes a folder of samples, or None for the test's own files, and a command line."""

    def read(sample, flags, asks=None, answer=""):
        monkeypatch.chdir(SAMPLES / sample if sample else folder.path)
        if asks:
            with pytest.raises(DataError, match=asks) as caught:
                read(sample, flags)
            assert answer.split()[0] in str(caught.value) and "\n" not in str(caught.value)
        request = options_from(GraphRequest, make_parser().parse_args(shlex.split(f"{flags} {answer}")))
        request.check()
        shutil.rmtree(folder.path / "read", ignore_errors=True)
        return Dense.of(write_store(request, folder.path / "read"))

    return read


def edges_of(graph):
    return {frozenset((graph.ids[a], graph.ids[b])) for a, b in np.argwhere(graph.adjacency)}


def assert_ring(graph, names=range(6)):
    assert sorted(graph.ids) == sorted(names)
    assert edges_of(graph) == {frozenset((names[place], names[place - 1])) for place in range(len(names))}


def size(graph):
    return graph.store.facts.num_vertices, graph.store.facts.num_edges


def test_pandas_default_header(read):
    flags = "--edges edges.csv --features x.csv --labels y.csv"
    graph = read("pandas-default-header", flags, "y.csv: the first row .0. may be", "--header labels")
    assert graph.features[0].tolist() == [100.5, 101.5, 102.5] and graph.labels.tolist() == [0, 1] * 3
    alone = read("pandas-default-header", "--edges edges.csv --labels y.csv", "no edge needs", "--header labels")
    assert alone.labels.tolist() == [0, 1] * 3


@pytest.mark.parametrize("start", ["0,1\n0,2\n", "0 1\n0 2\n", "# Saved today\n0\t1\n0\t2\n"])
def test_a_first_edge_from_0_to_1(folder, read, start):
    folder.file(start, "edges.csv")
    assert size(read(None, "--edges edges.csv", "pandas numbers", "--header edges")) == (2, 2)
    assert size(read(None, "--edges edges.csv --no-header edges")) == (3, 4)


def test_a_part_that_holds_only_pandas_header(folder, read):
    folder.file("0,1\n", "parts/0.csv")
    folder.file("0,1\n2,3\n", "parts/1.csv")
    assert read(None, "--edges parts", "pandas numbers", "--header edges").ids == [2, 3]


def test_a_first_edge_from_0_to_1_that_needs_no_question(folder):
    for sure in ("# FromNodeId ToNodeId\n0 1\n0 7\n", "0 1 {}\n0 7 {}\n", "0 1 0.5\n0 7 1\n", "0,1\n0,7\n1,0\n"):
        assert folder.store(edges=sure).facts.num_edges == 4


@pytest.mark.parametrize(
    "flags", [{"directed": True}, {"bipartite": True}, {"duplicates": "sum"}, {"weight_column": "2"}], ids=str
)
def test_a_first_edge_is_not_repeated_by_one_that_differs(folder, flags):
    with pytest.raises(DataError, match="pandas numbers"):
        folder.store(edges="0,1,2\n1,0,5\n", edge_layout="list", **flags)


def test_pandas_header_gives_vertex_0_no_values(folder, read):
    folder.file(RING, "edges.csv")
    folder.file("0,1\n2,0\n4,1\n", "some.csv")
    graph = read(None, "--edges edges.csv --labels some.csv", "pandas numbers", "--header labels")
    assert graph.labels.tolist() == [-1, -1, 0, -1, 1, -1]
    folder.file(table([(vertex, 0, 7) for vertex in range(1, 6)], [0, 1, 2]), "x.csv")
    flags = "--edges edges.csv --features x.csv --unknown-vertices keep"
    assert not read(None, f"{flags} --feature-layout long", "pandas numbers", "--header features").features[0].any()
    assert not read(None, f"{flags} --impute zero", "pandas numbers", "--header features").features[0].any()
    assert read(None, "--edges edges.csv --features x.csv").features[0].tolist() == [1, 2]


def test_rows_equal_to_the_header_are_kept(read):
    graph = read("rows-equal-to-header", "--edges edges.csv --features x.npy --labels y.csv --header edges,labels")
    assert_ring(graph)
    assert graph.labels.tolist() == [0, 1] * 3


def test_words_that_may_be_a_header(folder, read):
    flags = "--edges words.csv --labels labels.csv"
    assert_ring(read("header-misguessed", flags, "'tree' and 'neighbour' occur nowhere else", "--header edges"), TREES)
    assert size(read("header-misguessed", "--edges headerless.txt")) == (5, 8)
    folder.file("ash,elm\nelm,fir\n", "edges.csv")
    folder.file("tree,kind\nash,a\nelm,b\nfir,a\n", "labels.csv")
    graph = read(None, "--edges edges.csv --labels labels.csv", "'tree' occurs nowhere else", "--header labels")
    assert graph.classes == ["a", "b", "a"]


def test_years_above_rows_with_words_for_ids(folder, read):
    folder.file("ash,elm\nelm,fir\n", "edges.csv")
    folder.file("tree,2019,2020\nash,1,2\nelm,3,5\nfir,5,8\n", "x.csv")
    graph = read(None, "--edges edges.csv --features x.csv", "'tree' occurs nowhere else", "--header features")
    assert graph.ids == ["ash", "elm", "fir"]


def test_everyday_words_are_ids(folder):
    assert size(folder.graph(edges="ash elm\nelm oak\nkey end\noak ash\n")) == (5, 8)
    assert size(folder.graph(edges="from to\nelm oak\n")) == (2, 2)
    assert size(folder.graph(edges="root 0\n0 2\n", text_ids=True)) == (3, 4)


@pytest.mark.parametrize(
    ("header", "vertices"),
    [
        ("from,to", "to"),
        ("from,to", "from to"),
        ("source,target", "source target"),
        ("u,v", "v"),
        ("node1,node2", "node7"),
        ("left,right", "right"),
        ("name,friend", "friend"),
        ("parent,child", "parent child"),
    ],
)
@pytest.mark.parametrize("copies", [1, 2], ids=["once", "joined"])
def test_a_header_whose_words_are_vertices(folder, read, header, vertices, copies):
    names = [*vertices.split(), *TREES]
    rows = table((names[place], names[place - 1]) for place in range(len(names)))
    folder.file(f"{header}\n{rows}" * copies, "edges.csv")
    graph = read(None, "--edges edges.csv", "may be column names or data", "--header edges")
    assert_ring(graph, names)
    assert bool(graph.store.warnings) == (copies > 1 and " " in vertices)


def test_a_vertex_far_below_does_not_make_its_header_data(folder, read):
    names = ["".join(letters) for letters in itertools.product("qxz", repeat=5)] + ["right"]
    folder.file(table(itertools.pairwise(names), ["left", "right"]), "edges.csv")
    assert size(read(None, "--edges edges.csv", "'left' occurs nowhere else", "--header edges")) == (244, 486)


def test_a_usual_name_above_numbers_proves_a_header(folder):
    assert size(folder.graph(edges="from,to,weight\nto,ash,1\nash,from,2\n")) == (3, 4)


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        ("root,n1 n1,n2 n2,n3 n3,n4", ""),
        ("node,tree tree,leaf leaf,node", ""),
        ("node3,node6 node1,node2 node2,node8 node5,node7", ""),
        ("ash,elm elm,fir fir,n1 n1,n2 n2,n3 n3,n4", ""),
        ("ash,elm elm,fir node,id fir,oak", "--skip-lines edges=0"),
        ("ash,elm head,tail fir,oak elm,yew", "--skip-lines edges=0"),
        ("ash,elm fir,oak n1,n2 n2,n3 n3,n4", "--skip-lines edges=0 --no-header edges"),
        ("node1,node2 node2,node3", "--no-header edges"),
        ("ash,elm,unknown elm,fir,3 fir,ash,2 fir,oak,1", "--no-header edges"),
    ],
)
def test_a_list_of_words_keeps_its_first_rows(folder, read, rows, answer):
    folder.file(rows.replace(" ", "\n"), "edges.csv")
    graph = read(None, "--edges edges.csv", answer and "may be", answer)
    assert edges_of(graph) == {frozenset(row.split(",")[:2]) for row in rows.split()}


@pytest.mark.parametrize("first", ["Export of May", "Export,", "New York,Bonn,by air", "key door"])
def test_only_a_header_or_numbers_prove_a_title(folder, read, first):
    rows = (
        "ash elm 1\nelm fir 2\nfir ash 3\nfir oak 4\n"
        if first == "key door"
        else "ash,elm\nelm,fir\nfir,ash\nfir,oak\n"
    )
    folder.file(f"{first}\n{rows}", "edges.csv")
    assert size(read(None, "--edges edges.csv", "above line 2 .* a title or data", "--skip-lines edges=1")) == (4, 8)


@pytest.mark.parametrize("title", ["Export of May", "Export,", "Trees,2024"])
def test_a_title_above_a_header_and_words(folder, title):
    assert size(folder.graph(edges=f"{title}\nsource,target\nash,elm\nelm,fir\n")) == (3, 4)


def test_pandas_header_with_spaces_is_no_title(folder):
    graph = folder.graph(edges="source,target\nash,elm\n", labels=" kind\nash 1\nelm 2\n")
    assert graph.classes == ["1", "2"] and "column 'kind'" in graph.notes


def test_names_of_groups_above_the_header(folder):
    graph = folder.graph(edges="source,target\nash,elm\n", features="Details,Values,\nid,x,y\nash,1,2\nelm,3,4\n")
    assert graph.features.tolist() == [[1, 2], [3, 4]]


def test_a_comment_in_prose_names_no_end(folder):
    assert folder.graph(edges="# to do\n5 7\n", directed=True).adjacency.tolist() == [[0, 0], [1, 0]]
    assert folder.graph(edges="# to from\n5 7\n", directed=True).adjacency.tolist() == [[0, 1], [0, 0]]


def test_labels_of_words_keep_their_first_rows(folder, read):
    folder.file("source,target\nash,elm\nelm,fir\n", "edges.csv")
    flags = "--edges edges.csv --labels labels.csv --missing-label unknown"
    for text, answer, classes in (
        ("ash,1\nelm,unknown\nfir,2\n", "--skip-lines labels=0", ["1", None, "2"]),
        ("ash,\nelm,1\nfir,2\n", "--skip-lines labels=0", [None, "1", "2"]),
        ("Export,\ntree,kind\nelm,1\nfir,2\n", "", [None, "1", "2"]),
    ):
        folder.file(text, "labels.csv")
        assert read(None, flags, answer and "a title or data", answer).classes == classes


@pytest.mark.parametrize("part", ["0,1\nash,elm\n", ",0,1\n0,5,6\n", '"","0","1"\n"0","5","6"\n', "0,1,2\n5,6,near\n"])
def test_joined_parts_whose_header_is_no_edge(folder, part):
    graph = folder.graph(edges=part * 3, edge_layout="list")
    assert size(graph) == (2, 2) and "2 repeats of the header" in graph.notes


def test_joined_parts_whose_header_may_be_an_edge(folder, read):
    folder.file("0,1\n2,3\n0,10\n0,1\n3,4\n", "edges.csv")
    graph = read(None, "--edges edges.csv", "pandas numbers", "--header edges")
    assert size(graph) == (6, 8) and "1 rows of edges.csv equal its header" in graph.store.warnings[0]


def test_joined_parts_of_features_and_labels(folder):
    features, labels = "0,1\n0.5,1.5\n0,1\n2.5,3.5\n", "0\ncat\n0\ndog\n"
    graph = folder.graph(edges="1,0\n", features=features, labels=labels)
    assert graph.features.tolist() == [[0.5, 1.5], [2.5, 3.5]] and graph.classes == ["cat", "dog"]


def test_joined_parts_do_not_prove_their_header_an_edge(folder, read):
    folder.file("boss,report\nash,elm\nboss,report\nelm,fir\n", "edges.csv")
    graph = read(None, "--edges edges.csv", "occur nowhere else", "--header edges")
    assert size(graph) == (3, 4) and "1 repeats of the header" in graph.notes


def test_a_header_of_words_in_every_part_is_no_edge(folder, read):
    for number, rows in enumerate(("ash,elm\n", "elm,fir\n")):
        folder.file(f"left,right\n{rows}", f"parts/{number}.csv")
    assert size(read(None, "--edges parts", "occur nowhere else", "--header edges")) == (3, 4)


@pytest.mark.parametrize(("file", "layout"), [("adj.csv", "matrix"), ("edge_index.csv", "rows")])
def test_a_table_that_is_no_list(read, file, layout):
    flags, answer = f"--edges {file} --features x.npy --labels y.npy", f"--edge-layout edges={layout}"
    assert_ring(read("dense-adjacency-csv", flags, answer, answer))


@pytest.mark.parametrize(("file", "rivals"), [("provenance.csv", "'tree_a' and 'tree_b'"), ("triples.tsv", "0 and 2")])
def test_columns_that_may_be_the_ends(read, file, rivals):
    answer = f"--source-column 0 --target-column {1 if 'tree' in rivals else 2}"
    assert_ring(read("end-columns-misguessed", f"--edges {file} --labels labels.csv", f"or {rivals}", answer), TREES)


@pytest.mark.parametrize("start", [0, 1])
def test_row_numbers_without_a_header_may_be_no_end(folder, read, start):
    folder.file(table((start + row, 5 - row, (6 - row) % 6) for row in range(6)), "edges.csv")
    assert_ring(read(None, "--edges edges.csv", "or 1 and 2", "--source-column 1 --target-column 2"))


@pytest.mark.parametrize(
    ("file", "mark", "right"),
    [("mixed.csv", "none", (6, 16)), ("tokens.csv", "none", (7, 12)), ("commented.csv", "#", (4, 6))],
)
def test_lines_that_may_be_comments(read, file, mark, right):
    graph = read("comment-guess", f"--edges {file}", "may be a comment or a row", f"--comment edges={mark}")
    assert size(graph) == right and ("1 comment lines" in graph.notes) == (mark == "#")


def test_what_is_skipped_is_counted(folder):
    notes = folder.graph(edges="Export\n# today\nsrc,dst,\n1,2,\n#2,3,\n,,\nsrc,dst,\n2,4,\n").notes
    for count in ("2 lines of title", "1 comment lines", "1 rows of empty cells", "1 repeats of the header", "1 empty"):
        assert count in notes


@pytest.mark.parametrize(("file", "ones"), [("long.tsv", [3, 4, 9, 17]), ("short.tsv", [3, 17])])
def test_index_lists_are_no_decimal_commas(read, file, ones):
    graph = read("index-lists-as-decimal-commas", f"--edges edges.csv --features {file} --feature-lists indices")
    assert graph.features.shape == (6, 18) and np.flatnonzero(graph.features[0]).tolist() == ones
    assert np.flatnonzero(graph.features[2]).tolist() == [2, 9]


def test_a_comma_beside_decimal_points_or_lists(folder, read):
    folder.file("source,target\n0,1\n", "edges.csv")
    folder.file("id;a;b\n0;0.5;2,9\n1;1.5;3,1\n", "points.csv")
    graph = read(None, "--edges edges.csv --features points.csv", "'2,9' .* has a comma", "--decimal comma")
    assert graph.features[0].tolist() == pytest.approx([0.5, 2.9])
    folder.file("id;a;b\n0;0,5;0,1,2\n1;1,5;1,2\n", "lists.csv")
    graph = read(None, "--edges edges.csv --features lists.csv --feature-lists indices")
    assert graph.features.tolist() == [[0.5, 1, 1, 1], [1.5, 0, 1, 1]]


def test_encodings(read):
    sample = "encoding-fallback"
    assert "北京" in read(sample, "--edges gbk.csv", "is not text in UTF-8", "--encoding gbk").ids
    assert "ポート" in read(sample, "--edges sjis.csv", "is not text in UTF-8", "--encoding edges=shift_jis").ids
    assert sorted(read(sample, "--edges nbsp.csv").ids) == ["Lot 8", "Lot\xa07", "Lot\xa09"]
    warning = read(sample, "--edges stray.csv --labels labels.csv").store.warnings[0]
    assert "stray.csv" in warning and "cp1252" in warning and "--encoding" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(folder, encoding):
    edges = "".join(f"n{number},n{number + 1}{' ' * 400}\n" for number in range(200)) + "Köln,Zürich\n"
    assert "Köln" in folder.graph(edges=edges.encode(encoding)).ids


@pytest.mark.parametrize("rows", ["β→δ,İzmir\n北,İzmir\nİzmir,ä\n", "Ñandú,€uro\n"])
def test_utf_8_that_is_unlike_prose_is_not_taken_for_cp1252(folder, rows):
    graph = folder.graph(edges=f"source,target\n{rows}".encode())
    assert set(graph.ids) == set(rows.replace(",", " ").split()) and not graph.store.warnings


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32", "utf-8-sig", "cp1252"])
def test_encodings_that_need_no_flag(folder, encoding):
    graph = folder.graph(edges="source,target\nKöln,Bonn\nBonn,Málaga\n".encode(encoding))
    assert set(graph.ids) == {"Köln", "Bonn", "Málaga"}


def test_a_file_has_one_encoding(folder):
    with pytest.raises(DataError, match=r"not all utf-8, as in .*K\\xf6ln"):
        folder.store(edges=("Köln,Bonn\n" * 8000).encode() + "Köln,Ulm\n".encode("cp1252"))


def test_folders_that_hold_a_column(folder, read):
    graph = read("spark-partition-column", "--edges edges.csv --features nodes")
    assert graph.splits[:, 0].tolist() == [1] * 6 + [2] * 3 + [3] * 3 and graph.features.shape[1] == 1
    folder.file(RING, "edges.csv")
    for vertex in range(6):
        folder.file(f"id,a\n{vertex},0.5\n", f"nodes/label={'a%2Fb' if vertex % 2 else 'c'}/day={vertex}/part.csv")
    graph = read(None, "--edges edges.csv --features 'nodes/*/*/*.csv'")
    assert graph.classes == ["c", "a/b"] * 3 and graph.features.shape[1] == 1 and "folders day=" in graph.notes
    (folder.path / "nodes/label=c/day=0").rename(folder.path / "day=0")
    (folder.path / "nodes/label=__HIVE_DEFAULT_PARTITION__").mkdir()
    (folder.path / "day=0").rename(folder.path / "nodes/label=__HIVE_DEFAULT_PARTITION__/day=0")
    named = read(None, "--edges edges.csv --features nodes --feature-columns a,day")
    assert named.features[:, 1].tolist() == list(range(6)) and named.classes[:2] == [None, "a/b"]


def test_folders_of_splits(read):
    flags = "--edges e.parquet --features nodes --feature-columns feat --label-column label --splits splits"
    assert np.bincount(read("split-folders", flags).splits[:, 0]).tolist() == [0, 20, 10, 18]


def test_lists_of_splits_under_pandas_header(folder, read):
    folder.file(RING, "edges.csv")
    folder.file(table(enumerate("ababab"), ["id", "label"]), "labels.csv")
    for role, vertices in (("train", "1\n2\n"), ("test", "0\n5\n")):
        folder.file(f"0\n{vertices}", f"splits/{role}.csv")
    graph = read(None, "--edges edges.csv --labels labels.csv --splits splits", "another split", "--header splits")
    assert graph.splits[:, 0].tolist() == [3, 1, 1, 0, 0, 3]


def test_a_label_that_is_a_name(read):
    flags = "--edges edges.csv --features nodes.csv"
    graph = read("gephi-label-is-a-name", flags, "names and not classes", "--label-column modularity_class")
    assert (graph.store.facts.num_classes, graph.features.shape[1]) == (2, 1)
    assert read("gephi-label-is-a-name", f"{flags} --label-column none").store.facts.task == "unlabelled"


@pytest.mark.parametrize("column", ["row_id", "labels=row_id", "labels.csv=2"])
def test_an_id_column_beside_json(read, column):
    flags = f"--edges edges.csv --features features.json --labels labels.csv --label-column flag --id-column {column}"
    assert read("id-column-with-json", flags).classes == ["False", "True"] * 3


def test_words_for_a_missing_label(read):
    def classes(flags):
        return read("label-missing-words", f"--edges edges.csv --labels {flags}").classes

    assert classes("unknown.csv --missing-label unknown") == [None, "1", "2"] * 2
    assert classes("region.csv") == ["EU", None, "AS"] * 2
    assert classes("region.csv --missing-label ''") == classes("region.parquet") == ["EU", "NA", "AS"] * 2
    assert (
        "2 labels in region.csv are 'NA'" in read("label-missing-words", "--edges edges.csv --labels region.csv").notes
    )


def test_an_edge_without_an_end(read):
    flags = "--edges edges.csv --features nodes.csv"
    graph = read("edge-with-null-end", flags, "line 8: .* missing id", "--unknown-vertices drop")
    assert_ring(graph)
    assert "1 edges of edges.csv lack an end" in graph.notes


def test_sparks_json_and_vectors(folder, read):
    assert_ring(read("spark-json-and-vectors", "--edges edges"))
    graph = read("spark-json-and-vectors", "--edges edges.csv --features vectors.parquet")
    assert graph.features.shape[1] == 3 and graph.features[0].tolist() == [100.5, 101.5, 102.5]
    vectors = [
        {"type": 0, "size": 3, "indices": [0, 2], "values": [1.0, 2.0]},
        {"type": 1, "values": [3.0, 4.0, 5.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
    ]
    lines = "".join(json.dumps({"id": vertex, "features": vector}) + "\n" for vertex, vector in enumerate(vectors))
    graph = folder.graph(edges="src,dst\n0,1\n", features=folder.file(lines, "part-0.json"))
    assert graph.features.tolist() == [[1, 0, 2], [3, 4, 5], [0, 0, 0]]
    with pytest.raises(DataError, match="size, indices and values disagree"):
        folder.store(edges="src,dst\n0,1\n", features=folder.file(lines.replace("[0, 2]", "[0, 3]"), "bad.json"))


def test_each_file_may_have_its_own_flags(folder, read):
    folder.file("2024:5\n0:1\n1:2\n2:3\n", "a.csv")
    folder.file("0,1\n9,4,3\n9,5,4\n9,0,5\n".replace("0,1\n", "0,1,2\n"), "day/b.csv")
    folder.file(table([(vertex, "1,250") for vertex in range(6)], ["id", "a"], ";"), "nodes.csv")
    flags = """--edges a.csv day/b.csv --features nodes.csv --delimiter a.csv=: --skip-lines a.csv=1 --no-header edges
        --header b.csv --source-column day/b.csv=2 --target-column 1 --decimal point --decimal features=comma"""
    graph = read(None, flags)
    assert_ring(graph)
    assert graph.features[0].tolist() == [1.25]
    with pytest.raises(UsageError, match="'labels=tab' needs a table"):
        read(None, f"{flags} --delimiter labels=tab")
    with pytest.raises(DataError, match=r"a\.csv has none"):
        read(None, f"{flags} --weight-column b.csv=0")


@pytest.mark.parametrize(
    ("sample", "flags", "fingerprint"),
    [
        ("pandas-default-header", "--edges edges.csv --features x.csv --labels y.csv", "f093752a"),
        ("header-misguessed", "--edges words.csv --labels labels.csv", "cb781b48"),
        ("header-misguessed", "--edges headerless.txt", "91fb4544"),
        ("dense-adjacency-csv", "--edges adj.csv", "352a9206"),
        ("dense-adjacency-csv", "--edges edge_index.csv", "68d6402e"),
        ("end-columns-misguessed", "--edges triples.tsv", "205d3c4c"),
        ("end-columns-misguessed", "--edges provenance.csv", "0be44a22"),
        ("comment-guess", "--edges commented.csv", "0dfb20ef"),
        ("comment-guess", "--edges mixed.csv", "66c10fbc"),
        ("comment-guess", "--edges tokens.csv", "9463aaf4"),
        ("gephi-label-is-a-name", "--edges edges.csv --features nodes.csv", "c21e21ac"),
        ("spark-partition-column", "--edges edges.csv --features nodes", "cfd9a052"),
        ("label-missing-words", "--edges edges.csv --labels region.parquet", "43f6572f"),
        ("encoding-fallback", "--edges gbk.csv", "87819912"),
        ("encoding-fallback", "--edges nbsp.csv", "68d6402e"),
        ("encoding-fallback", "--edges stray.csv --labels labels.csv", "4bef22ac"),
        ("rows-equal-to-header", "--edges edges.csv --header", "b7ef2936"),
    ],
)
def test_a_run_of_format_1_is_asked_nothing_and_gets_the_graph_that_it_had(read, sample, flags, fingerprint):
    """The fingerprints are those that release 0.1.0 gives these files."""
    assert read(sample, f"{flags} --legacy").store.facts.fingerprint.startswith(fingerprint)


def test_a_dry_run_shows_the_first_rows_and_reads_no_others(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.path)
    folder.file("to;from;w\n" + "ash;elm;0,5\n" * 40_000 + "a line that a whole reading would refuse\n", "edges.csv")
    folder.file("id,a,b,label,split\nelm,1.5,2,x,test\nash,3,4,y,train\n", "nodes.csv")
    flags = ["--edges", "edges.csv", "--features", "nodes.csv", "--weight-column", "w", "--out", "store"]
    assert main([*flags, "--dry-run"]) == 0
    shown = capsys.readouterr().out
    for line in ("from 'elm' to 'ash', weight 0.5", "'elm': 1.5, 2", "'ash': 'y'", "'elm': test", "decimal commas"):
        assert line in shown
    assert not (folder.path / "store").exists()
    assert main(flags) == 1 and "line 40002" in capsys.readouterr().err


def test_ids_beside_pandas_row_numbers(folder, read):
    folder.file(RING, "edges.csv")
    folder.file(table([(row, 5 - row, row + 0.5) for row in range(6)], ["", "tree", "x"]), "nodes.csv")
    graph = read(None, "--edges edges.csv --features nodes.csv", "the unnamed column 0 or", "--id-column tree")
    assert graph.features[:, 0].tolist() == [5.5, 4.5, 3.5, 2.5, 1.5, 0.5]


def test_a_table_past_the_limit_is_refused_unparsed(folder, monkeypatch):
    monkeypatch.setattr("dgcn.partition.tables.dialect.split_rows", None)
    edges = folder.path / "edges.parquet"
    pyarrow.parquet.write_table(pa.table({"src": [0], "dst": [1]}), edges)
    with pytest.raises(DataError, match="1,048,577 columns; the limit is 1,048,576"):
        folder.store(edges=edges, features=("0," * MAX_WIDTH + "1\n") * 2)
