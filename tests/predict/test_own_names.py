"""A user's own tables: ids, class names, feature columns and transforms, from training to a new graph."""

import csv
import shutil

import numpy as np
import pyarrow.parquet
import pytest

from tests.support.commands import train_on
from tests.support.graphs import Case
from tests.support.runs import attempt, predict_on, read_rows, read_summary

WHOLE = Case(vertices=40, edges=160, features=3).build()
ODD_IDS = ["=1+1", "@SUM(A1)", "007", "MAR1", 'say "hi", twice', "Zoë", "-2+3", "1e5"]
IDS = [*ODD_IDS, *(f"user-{number}" for number in range(40 - len(ODD_IDS)))]
CLASSES = ["=cmd()", "cat, large", "dog"]
FEATURES = {name: (WHOLE.x[:, column] * 10 + 50).tolist() for column, name in enumerate(["age", "height", "score"])}


def write_table(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def write_edges(path, ids=IDS):
    source, target = ([ids[vertex] for vertex in ends] for ends in WHOLE.edge_index.tolist())
    return write_table(path, {"source": source, "target": target})


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    labels = {"id": IDS, "label": [CLASSES[label] for label in WHOLE.x.argmax(1)]}
    files = [
        *("--edges", write_edges(folder / "edges.csv")),
        *("--features", write_table(folder / "features.csv", {"id": IDS, **FEATURES})),
        *("--labels", write_table(folder / "labels.csv", labels)),
    ]
    train_on(ranks, 2, folder / "run", *files, "--directed", "--standardize", "--hidden", 8, "--epochs", 30)
    predict_on(ranks, 3, folder / "run", folder / "own.parquet", "--output", "probabilities", "--with-labels")
    return folder


def by_id(path):
    return {row["id"]: row for row in pyarrow.parquet.read_table(path).to_pylist()}


def probabilities(rows, ids):
    return np.array([[rows[name][f"probability_{label}"] for label in CLASSES] for name in ids])


def test_ids_and_classes_come_back_as_they_were_given(ranks, folder, tmp_path):
    rows, truth = by_id(folder / "own.parquet"), {row["id"]: row["label"] for row in read_rows(folder / "labels.csv")}
    assert {name: row["label"] for name, row in rows.items()} == truth
    tested = [row["prediction"] == truth[name] for name, row in rows.items() if row["split"] == "test"]
    assert np.mean(tested) == read_summary(folder / "run")["test_accuracy"]

    expected = [(name, row["prediction"]) for name, row in rows.items()]
    predict_on(ranks, 2, folder / "run", tmp_path / "out.npy", piece_bytes=500)
    assert list(zip(np.load(tmp_path / "out.ids.npy"), np.load(tmp_path / "out.npy"), strict=True)) == expected
    predict_on(ranks, 2, folder / "run", tmp_path / "out.csv", "--csv-text", "exact")
    assert [(row["id"], row["prediction"]) for row in read_rows(tmp_path / "out.csv")] == expected


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        ([], ["'=1+1", "'@SUM(A1)", "007", "MAR1", 'say "hi", twice', "Zoë", "'-2+3", "1e5"]),
        (["--csv-text", "spreadsheet"], ["'=1+1", "'@SUM(A1)", '="007"', '="MAR1"', "Zoë", '="-2+3"', '="1e5"']),
    ],
)
def test_text_stays_text_in_a_spreadsheet(ranks, folder, tmp_path, flags, written):
    output = predict_on(ranks, 2, folder / "run", tmp_path / "out.csv", "--with-labels", *flags).output
    rows = read_rows(tmp_path / "out.csv")
    assert set(written) <= {row["id"] for row in rows}
    assert {row["label"] for row in rows} == {"'=cmd()", "cat, large", "dog"}
    assert "has an apostrophe before it" in output
    assert ("--csv-text spreadsheet keeps it text" in output) == (not flags)


def test_a_new_graph_gets_the_run_s_columns_transforms_and_direction(ranks, folder, tmp_path):
    # The same graph under other names, with its columns shuffled and a vertex whose values would shift any statistics.
    ids = [f"new-{number}" for number in range(41)]
    columns = {"id": ids, **{name: [*FEATURES[name], 1e4] for name in ("score", "age", "height")}}
    files = ["--edges", write_edges(tmp_path / "e.csv", ids), "--features", write_table(tmp_path / "f.csv", columns)]
    ending = predict_on(ranks, 2, folder / "run", tmp_path / "new.parquet", *files, "--output", "probabilities")
    assert ending.error is None
    new, own = by_id(tmp_path / "new.parquet"), by_id(folder / "own.parquet")
    assert set(new) == set(ids)
    np.testing.assert_allclose(probabilities(new, ids[:40]), probabilities(own, IDS), atol=1e-5)


def test_new_features_alone_keep_the_run_s_edges(ranks, folder, tmp_path):
    features = write_table(tmp_path / "f.csv", {"id": IDS, **FEATURES, "age": [*FEATURES["age"][:-1], 500]})
    predict_on(ranks, 1, folder / "run", tmp_path / "new.parquet", "--features", features, "--output", "probabilities")
    new, own = (probabilities(by_id(path), IDS) for path in (tmp_path / "new.parquet", folder / "own.parquet"))
    changed = np.abs(new - own).max(1) > 1e-5
    assert changed[-1]
    assert not changed.all()


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [(["age", "height"], [], "score"), (FEATURES, ["--no-directed"], "directed"), (None, [], "features")],
)
def test_a_graph_that_does_not_fit_the_run_is_refused(ranks, folder, tmp_path, names, flags, cause):
    files = ["--edges", folder / "edges.csv"]
    if names is not None:
        files += [
            "--features",
            write_table(tmp_path / "f.csv", {"id": IDS, **{name: FEATURES[name] for name in names}}),
        ]
    assert cause in predict_on(ranks, 2, folder / "run", tmp_path / "out.csv", *files, *flags).error
    assert not (tmp_path / "out.csv").exists()


def test_init_from_keeps_the_columns_and_classes_even_after_its_origin_has_gone(ranks, folder, tmp_path):
    origin = shutil.copytree(folder / "run", tmp_path / "origin")
    features = write_table(tmp_path / "f.csv", {"id": IDS, **dict(reversed(FEATURES.items()))})
    labels = write_table(tmp_path / "l.csv", {"id": IDS, "label": CLASSES[1:] * 20})
    flags = ["--edges", folder / "edges.csv", "--features", features, "--labels", labels, "--hidden", 8, "--lr", 0]
    train_on(ranks, 2, tmp_path / "run", *flags, "--init-from", origin, "--resume", "--epochs", 1)
    shutil.rmtree(origin)
    assert attempt(ranks, 2, tmp_path / "run", *flags, "--init-from", origin, "--resume", "--epochs", 2).error is None
    predict_on(ranks, 1, tmp_path / "run", tmp_path / "new.parquet", "--output", "probabilities")
    new, own = (probabilities(by_id(path), IDS) for path in (tmp_path / "new.parquet", folder / "own.parquet"))
    np.testing.assert_allclose(new, own, atol=1e-5)
