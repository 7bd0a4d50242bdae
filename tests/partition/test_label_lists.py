"""Several labels for each vertex: the same in every spelling and at any --memory, and never all in memory."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dgcn.errors import DataError
from tests.partition.helpers import table


def ring(count):
    return np.array([np.arange(count), np.roll(np.arange(count), -1)])


def saint(folder, classes, count):
    folder.file(np.ones((count, 1), np.float32), "saint/feats.npy")
    folder.file(classes if isinstance(classes, str) else json.dumps(classes), "saint/class_map.json")
    folder.file(json.dumps({"tr": [0, 1], "va": [2], "te": [3]}), "saint/role.json")
    scipy.sparse.save_npz(folder.path / "saint/adj_full.npz", scipy.sparse.eye(count, k=1).tocsr())
    return {"graph": folder.path / "saint"}


def spelt(folder, form, labels):
    """The flags that give a ring these labels."""
    order = np.random.default_rng(0).permutation(len(labels)).tolist()
    vectors = {vertex: labels[vertex].tolist() for vertex in order}
    lists = {vertex: np.flatnonzero(labels[vertex]).tolist() for vertex in order}
    if form == "saint":
        return saint(folder, vectors, len(labels))
    if form == "parquet":
        pd.DataFrame({"id": order, "labels": lists.values()}).to_parquet(given := folder.path / "labels.parquet")
    elif form.endswith("json"):
        content = json.dumps(vectors) if form == "json" else json.dumps(lists, indent=1)
        given = folder.file(content, "labels.json")
    elif form == "pairs":
        given = table(np.argwhere(labels), ("id", "label"))
    else:
        given = (
            labels if form == "npy" else table(((v, "|".join(map(str, own))) for v, own in lists.items()), ("id", "y"))
        )
    return {"edges": ring(len(labels)), "labels": given, "task": "multilabel", "random_features": 1}


@pytest.mark.parametrize("form", ["saint", "json", "indented json", "parquet", "pairs", "npy", "cells"])
def test_every_spelling_gives_the_same_labels_in_small_pieces(folder, form):
    labels = (np.random.default_rng(1).random((900, 11)) < 0.3).astype(np.int8)
    labels[labels.sum(axis=1) == 0, 10] = 1
    np.testing.assert_array_equal(folder.graph(**spelt(folder, form, labels), memory="64K").labels, labels)


def test_the_labels_are_never_all_in_memory(folder):
    labels = np.eye(3000, dtype=np.int8)
    flags = spelt(folder, "cells", labels)
    folder.store(**spelt(folder, "npy", labels[:9]))  # What is imported on the way does not count.
    tracemalloc.start()
    try:
        folder.store(**flags, memory="4M")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * labels.size / 2


def test_a_mark_in_a_list_is_no_label(folder):
    graph = folder.graph(edges=ring(4), labels="id,y\n0,3|7\n1,-100\n2,7|-1\n3,[]\n", task="multilabel")
    np.testing.assert_array_equal(graph.labels, [[1, 1], [np.nan, np.nan], [0, 1], [0, 0]])
    vectors = {0: [0, 1], 1: [1, 1], 2: [1, -100], 3: [0, 0]}
    for flags in (saint(folder, vectors, 4), {"edges": ring(4), "labels": folder.file(json.dumps(vectors), "y.json")}):
        np.testing.assert_array_equal(folder.graph(**flags).labels, [[0, 1], [1, 1], [1, np.nan], [0, 0]])


def test_lists_follow_a_trained_runs_labels(folder):
    schema = folder.store(edges=ring(3), labels="id,y\n0,a|b\n1,c\n2,a\n", task="multilabel").schema
    graph = folder.graph(edges=ring(3), labels="id,y\n0,c\n2,c|a\n", schema=schema)
    np.testing.assert_array_equal(graph.labels, [[0, 0, 1], [np.nan] * 3, [1, 0, 1]])
    with pytest.raises(DataError, match="the run was trained on"):
        folder.store(edges=ring(3), labels="id,y\n0,d\n2,c|a\n", schema=schema)


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ({0: 0, 1: 1, 2: 0}, "0 entries for vertex 3"),
        (dict.fromkeys(range(5), 0), "names vertex 4"),
        ({0: [0, 1], 1: [1, 1], 2: [0], 3: [1, 0]}, "a list of 0 and 1"),
        ('{"0": 0, "1": 1, "2": 0, "3": 1, "0": 1}', "2 entries for vertex 0"),
        ('{"0": 0, "1": 1, "2": 0, "3": 1', "truncated"),
    ],
)
def test_a_class_map_must_fit_the_graph(folder, classes, cause):
    with pytest.raises(DataError, match=cause):
        folder.store(**saint(folder, classes, 4))


def test_a_stored_run_reopens_a_class_map_with_further_keys(folder):
    graph = folder.graph(**saint(folder, {vertex: vertex % 2 for vertex in range(6)}, 4), legacy=True)
    assert graph.labels.tolist() == [0, 1, 0, 1]
