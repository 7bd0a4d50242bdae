"""The marks for a missing label mean the same in every format."""

import json

import numpy as np
import pytest
import torch

from dgcn.errors import DgcnError
from tests.partition.helpers import table

RING = np.array([np.arange(6), np.roll(np.arange(6), -1)])


def in_format(folder, form, labels):
    """The flags that give the ring these labels."""
    if form == "npz":
        return {"graph": folder.file({"edge_index": RING, "y": np.array(labels)})}
    if form == "pt":
        torch.save({"edge_index": torch.tensor(RING), "y": torch.tensor(labels)}, folder.path / "data.pt")
        return {"graph": folder.path / "data.pt"}
    if form == "json":
        return {"edges": RING, "labels": folder.file(json.dumps(dict(enumerate(labels))), "labels.json")}
    return {"edges": RING, "labels": np.array(labels) if form == "npy" else table(enumerate(labels), ("id", "label"))}


FORMS = pytest.mark.parametrize("form", ["npz", "pt", "npy", "csv", "json"])


@FORMS
@pytest.mark.parametrize("mark", [-100, -1, -(2**63), -(2**31), 2**32 - 1])
def test_what_torch_and_numpy_leave_is_missing(folder, form, mark):
    graph = folder.graph(**in_format(folder, form, [0, 1, 0, 1, mark, mark]))
    assert graph.classes == ["0", "1", "0", "1", None, None] and graph.store.facts.num_classes == 2


@FORMS
def test_the_flag_replaces_the_marks(folder, form):
    files = in_format(folder, form, [0, 1, 255, 1, -100, -1])
    graph = folder.graph(**files, missing_label=[255, -1], task="multiclass")
    assert graph.classes == ["0", "1", None, "1", "-100", None]


def test_among_quantities_only_the_flag_makes_a_number_missing(folder):
    files = {"edges": RING, "labels": np.array([0.5, -1, -100, -999.9, 2, 3], np.float32), "task": "regression"}
    assert not np.isnan(folder.graph(**files).labels).any()
    assert np.flatnonzero(np.isnan(folder.graph(**files, missing_label="-999.9").labels)).tolist() == [3]


def test_a_mark_does_not_turn_label_columns_into_quantities(folder):
    graph = folder.graph(**in_format(folder, "npz", [[1, 1], [0, 1], [1, 0], [0, 0], [1, -100], [-100, -100]]))
    assert graph.store.facts.task == "multilabel" and np.isnan(graph.labels).sum(axis=1).tolist() == [0, 0, 0, 0, 1, 2]


def test_signs_stay_two_classes_beside_a_mark(folder):
    assert folder.graph(edges=RING, labels=np.array([-1, 1, -1, 1, 1, -100])).classes[3:] == ["1", "1", None]


def test_words_in_an_array(folder):
    files = {"edges": RING, "labels": np.array(["EU", "NA", "unknown", "EU", "", "NA"])}
    assert folder.graph(**files).classes == ["EU", None, "unknown", "EU", None, None]
    assert folder.graph(**files, missing_label="unknown").classes == ["EU", "NA", None, "EU", None, "NA"]


def test_a_class_that_a_run_was_trained_on_stays_one(folder):
    files = in_format(folder, "npz", [0, 1, 0, 1, -100, -100])
    first_release = folder.graph(**files, legacy=True)
    assert first_release.classes[-1] == "-100"
    assert folder.graph(**files, schema=first_release.store.schema).classes[-1] == "-100"


def test_the_flag_is_refused_without_labels_to_read(folder):
    store = folder.store(**in_format(folder, "npy", [0, 1, 0, 1, 2, 2]))
    for files in ({"edges": RING}, {"graph": store.path}):
        with pytest.raises(DgcnError, match="--missing-label would change nothing"):
            folder.store(**files, missing_label="2")
