"""What is wrong or ambiguous gets a message with the file, the line or id, and the flag that settles it."""

import gzip
import io
import os
import pickle

import numpy as np
import pytest

from dgcn.errors import DgcnError
from tests.partition.helpers import table

PATH = "1,0\n1,2\n2,3\n"
LONG = table((vertex + 1, vertex) for vertex in range(3000))
FEATURES = "id,a,b\n0,1.5,2\n1,3,4\n2,5,6\n3,7,8\n"


def npy_bytes(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


CASES = {
    "edge to a vertex without features": (
        {"edges": "# c\n0,2\n\n1,9\n", "features": FEATURES},
        r"line 4: vertex 9 has no features in .*--unknown-vertices",
        {"unknown_vertices": "drop"},
    ),
    "edge past the rows of an array": (
        {"edges": "0,2\n1,1000000000000\n", "features": np.ones((4, 2))},
        r"line 2: vertex 1000000000000 is not among the 4 rows",
        {"unknown_vertices": "drop"},
    ),
    "label of an unknown vertex": (
        {"edges": PATH, "features": FEATURES, "labels": "0,a\n1,b\n7,a\n"},
        r"vertex 7 has no features",
        {"unknown_vertices": "keep", "impute": "zero"},
    ),
    "ids that fit either base": ({"edges": "1,2\n2,3\n", "features": np.ones((4, 2))}, "--id-base", {"id_base": 1}),
    "nan feature": (
        {"edges": PATH, "features": FEATURES.replace("5,6", "5,NaN")},
        r"feature 'b' of vertex 2 is missing or NaN.*--impute",
        {"impute": "mean"},
    ),
    "feature past float32": ({"edges": "1,0\n", "features": np.array([[1], [1e300]])}, "vertex 1 is infinite", None),
    "text feature": (
        {"edges": PATH, "features": FEATURES.replace("5,6", "5,red")},
        r"line 4: 'red' in column 'b' is not a number.*--categorical",
        {"categorical": "b"},
    ),
    "negative number in brackets": ({"edges": "0,2\n", "features": "id,a\n0,(1.5)\n2,(2)\n"}, "not a number", None),
    "stray zero byte": ({"edges": "source,target\nash,elm\nelm,f\0ir\n"}, "zero bytes", None),
    "two rows for a vertex": ({"edges": PATH, "features": FEATURES + "2,0,0\n"}, "2 rows for vertex 2", None),
    "comma that may group thousands": (
        {"edges": "1,0\n", "features": "id;a\n0;1,250\n1;3\n"},
        r"line 2: '1,250'.*--decimal",
        {"decimal": "comma"},
    ),
    "lists that may be indices": (
        {"edges": "1,0\n", "features": 'id,x\n0,"[1,2]"\n1,"[0,2]"\n'},
        "--feature-lists",
        {"feature_lists": "indices"},
    ),
    "list of another length": (
        {"edges": "1,0\n", "features": 'id,x\n0,"[1.5,2]"\n1,"[0.5]"\n'},
        "line 3: .* has 1 values, not 2",
        None,
    ),
    "huge feature index": ({"edges": "1,0\n", "features": 'id,x\n0,"[1,2]"\n1,[1000000000000]\n'}, "limit", None),
    "negative weight": (
        {"edges": "1,0,2\n1,2,-3\n2,3,1\n", "weight_column": "2"},
        r"line 2: '-3' in column 2 is negative",
        {"weight_column": None, "edge_layout": "list"},
    ),
    "weights that disagree": (
        {"edges": "a1,b1,2\nb1,a1,3\n", "weight_column": "2"},
        r"between '[ab]1' and '[ab]1' is listed with the weights 2 and 3.*--duplicates",
        {"duplicates": "mean"},
    ),
    "weights in the first column": (
        {"edges": "0.5,1,2\n1.5,2,3\n"},
        "fractions",
        {"source_column": "1", "target_column": "2"},
    ),
    "edge numbers": (
        {"edges": "id,a,b\n0,5,6\n1,6,7\n"},
        "--source-column",
        {"source_column": "a", "target_column": "b"},
    ),
    "header of unknown words": ({"edges": "boss,report\nann,bob\nbob,eve\n"}, "--header edges", {"header": "edges"}),
    "misspelt column": ({"edges": "a,b,weight\n0,1,2\n", "weight_column": "wieght"}, "did you mean 'weight'", None),
    "overlapping splits": (
        {"edges": PATH, "labels": np.arange(4), "splits": {"train": np.array([0, 2]), "test": np.array([2, 3])}},
        "vertex 2 is in both train and test",
        None,
    ),
    "vertex in two splits of a table": (
        {"edges": PATH, "labels": np.arange(4), "splits": "id,split\n0,train\n1,val\n0,test\n"},
        "vertex 0 is in both train and test",
        None,
    ),
    "splits counted from 0": ({"edges": PATH, "labels": np.arange(4), "splits": np.array([0, 0, 1, 2])}, "0 may", None),
    "misspelt split": ({"edges": PATH, "splits": "id,split\n0,train\n1,tset\n"}, "line 3: 'tset'", None),
    "nothing to train on": (
        {"edges": PATH, "labels": np.arange(4), "splits": np.full(4, 3)},
        "no labelled training",
        None,
    ),
    "one class": ({"edges": PATH, "labels": "0,a\n1,a\n2,\n"}, "only one class, 'a'.*--label-column", None),
    "hundreds of values": (
        {"edges": LONG, "labels": np.arange(3001) % 300},
        "300 different.*--task",
        {"task": "regression"},
    ),
    "fractional labels": (
        {"edges": PATH, "labels": "0,0\n1,2.5\n2,1\n"},
        "vertex 1 has the label 2.5",
        {"task": "regression"},
    ),
    "text among numeric labels": (
        {"edges": PATH, "labels": "0,0\n1,2\n2,tbd\n3,0\n"},
        "line 3: 'tbd'",
        {"task": "multiclass"},
    ),
    "classes that differ in case": (
        {"edges": PATH, "labels": "0,Cat\n1,cat\n2,dog\n"},
        "'Cat' and 'cat'",
        {"task": "multiclass"},
    ),
    "classes that differ in spaces": (
        {"edges": PATH, "labels": np.array(["big cat", " big  cat ", "dog", "dog"])},
        "' big  cat '",
        {"task": "multiclass"},
    ),
    "edges in another Unicode form": (
        {"edges": "Zoe\u0308,a1\n", "features": "id,x\nZo\xeb,1\na1,2\n"},
        "line 1: .* two Unicode forms",
        None,
    ),
    "labels in another Unicode form": (
        {"edges": "Zoe\u0308,a1\n", "features": "id,x\nZoe\u0308,1\na1,2\n", "labels": "a1,b\nZo\xeb,a\n"},
        "two Unicode forms",
        None,
    ),
    "two labels for a vertex": (
        {"edges": PATH, "labels": "0,a\n1,b\n2,b\n0,b\n"},
        "vertex 0 different",
        {"task": "multilabel"},
    ),
    "too few labels": (
        {"edges": PATH, "features": FEATURES, "labels": np.arange(3)},
        "3 rows, but the graph has 4",
        None,
    ),
    "cut line": ({"edges": LONG + "17", "memory": "64K"}, "line 3001: 1 columns", None),
    "cut quotation": ({"edges": 'a1,b1\nb1,"c'}, "line 2: a quotation is never closed", None),
    "cut gzip": ({"edges": gzip.compress(LONG.encode())[:-200]}, "truncated", None),
    "cut array": ({"edges": npy_bytes(np.ones((2, 50), np.int64))[:-8]}, "truncated", None),
    "cut parquet": ({"edges": b"PAR1" + bytes(40)}, "truncated", None),
    "empty file": ({"edges": ""}, "is empty", None),
    "only a header": ({"edges": "source,target\n"}, "has no edges", None),
    "empty id": ({"edges": "0,2\n1,\n"}, "line 2: .* id", None),
    "word among ids": ({"edges": "about 7,1\n" + PATH}, "'about 7' .* word among numbers", {"text_ids": True}),
    "spreadsheet error": ({"edges": PATH + "#REF!,1\n"}, "'#REF!' .* word among numbers", None),
    "row of totals": ({"edges": "a1,b1\n", "labels": "a1,1\nb1,2\nTotal,3\n"}, "row of totals", {"text_ids": True}),
    "id in two Unicode forms": ({"edges": "Zoe\u0308,a1\na1,Zo\xeb\n"}, "two Unicode forms", {"text_ids": True}),
    "infinite label": ({"edges": PATH, "labels": "0,0\n1,inf\n2,0\n"}, "vertex 1 has an infinite label", None),
    "nan id": ({"edges": "0,2\n1,NaN\n"}, "line 2: 'NaN' .* missing id", None),
    "id rounded by a spreadsheet": ({"edges": "1,2\n2,1.23457E+17\n"}, "line 2: .* rounded", None),
    "inexact id": ({"edges": np.array([[0, 1, 2], [1, 2, 2**30]], np.float32)}, "not an exact integer", None),
    "wrong shape": ({"edges": np.ones((3, 3), np.int64)}, "2×E or E×2", None),
    "huge count": ({"edges": PATH, "num_vertices": 10**12}, "1 to 2,147,483,647", None),
    "huge matrix": (
        {"edges": "%%MatrixMarket matrix coordinate pattern general\n1000000000000 1000000000000 1\n1 2\n"},
        "1 to 2,147,483,647",
        None,
    ),
    "cut matrix": (
        {"edges": "%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n"},
        "declares 2 entries",
        None,
    ),
    "entry outside a matrix": (
        {"edges": "%%MatrixMarket matrix coordinate pattern general\n3 3 1\n1 4\n"},
        "line 3: '4'",
        None,
    ),
    "binary": ({"edges": bytes(range(256))}, "not text|damaged", None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_message_names_the_cause_and_its_flag_settles_it(folder, case):
    flags, message, cure = CASES[case]
    with pytest.raises(DgcnError, match=message) as caught:
        folder.store(**flags)
    assert "\n" not in str(caught.value)
    assert not [path for path in folder.path.iterdir() if "store" in path.name]
    if cure:
        assert folder.store(**{**flags, **cure}).facts.num_edges


@pytest.mark.parametrize("edges", ["5,1000000000000\n", np.array([[5, 5, 5], [10**12] * 3])], ids=["text", "array"])
def test_one_huge_id_makes_one_vertex(folder, edges):
    assert folder.graph(edges=edges).ids == [5, 10**12]


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_file_runs_code(folder):
    import torch

    marker = folder.path / "ran"
    objects = np.array([_MakesFolder(marker)], dtype=object)
    torch.save(_MakesFolder(marker), folder.path / "edges.pt")
    for part in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        folder.file(pickle.dumps(_MakesFolder(marker)), f"Cora/raw/ind.cora.{part}")
    for flags in (
        {"edges": objects},
        {"edges": {"edge_index": objects, "x": objects}},
        {"edges": pickle.dumps(_MakesFolder(marker))},
        {"edges": folder.file(pickle.dumps(_MakesFolder(marker), 2), "plain.pt")},
        {"edges": folder.path / "edges.pt"},
        {"graph": "Cora", "root": folder.path},
    ):
        with pytest.raises(DgcnError, match=r"run code|safe to load"):
            folder.store(**flags)
    assert not marker.exists()
