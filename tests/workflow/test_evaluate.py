"""`dgcn evaluate`, thresholds, and features that have moved."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.evaluate.job import evaluate
from dgcn.evaluate.options import parse_config
from dgcn.nn.ranking import best_threshold
from dgcn.runs.drift import moved_features, statistics_of
from tests.support.runs import common_ending, ending_of, predict_on, read_rows
from tests.support.tables import Tables
from tests.workflow.support import fit, stored_as_trained

TABLES = Tables.draw(600, shares=(0.2, 0.8), noise=5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on the first 400 vertices. The positive class, x, is the first."""
    folder = tmp_path_factory.mktemp("run")
    return fit(TABLES.store(folder, rows=range(400))[1], folder / "run", hidden=8, epochs=15)


def _evaluate(world, argv):
    return ending_of(evaluate, world, parse_config(argv))


def evaluate_on(ranks, size, run, *flags):
    return common_ending(ranks.run(size, _evaluate, ["--run", str(run.path), *map(str, flags)]))


def best_f1(labels, chances):
    return max(metrics.f1_score(labels, chances >= each) for each in np.unique(chances))


def test_a_grown_graph_is_scored_on_what_the_run_has_not_seen(ranks, run, tmp_path):
    before = run.predict(output="probabilities", with_labels=True).to_pandas()
    validation, threshold = before[before.split == "val"], run.summary["threshold"]
    truth, chances = validation.label == "x", validation.probability_x
    assert metrics.f1_score(truth, chances >= threshold) == best_f1(truth, chances) > 0 and threshold != 0.5

    grown = stored_as_trained(run.path, tmp_path / "store", **TABLES.write(tmp_path))
    after = run.predict(output="probabilities", with_labels=True, graph=grown).to_pandas()
    unseen = after[~after.id.isin(before.id[before.split != "test"])]
    truth, chances = unseen.label == "x", unseen.probability_x
    result = json.loads(evaluate_on(ranks, 3, run, "--graph", grown, "--json").output)
    assert result["vertices"] == {"all": 600, "labelled": 600, "seen": 600 - len(unseen), "scored": len(unseen)}
    assert result["scores"] == pytest.approx(
        {
            "roc_auc": metrics.roc_auc_score(truth, chances),
            "average_precision": metrics.average_precision_score(truth, chances),
            "accuracy": (unseen.label == unseen.prediction).mean(),
            "loss": metrics.log_loss(truth, chances.astype(float)),
        },
        abs=1e-4,
    )
    assert result["threshold"] == {
        "value": threshold,
        "chosen_on_validation": True,
        "positive_class": "x",
        "precision": pytest.approx(metrics.precision_score(truth, chances >= threshold)),
        "recall": pytest.approx(metrics.recall_score(truth, chances >= threshold)),
        "f1": pytest.approx(metrics.f1_score(truth, chances >= threshold)),
        "predicted_positive": (chances >= threshold).sum(),
    }
    assert result["moved_features"] == []
    for asked, value in (("validation", threshold), ("0.1", 0.1)):
        predict_on(ranks, 2, run.path, tmp_path / "out.csv", "--graph", grown, "--threshold", asked, "--overwrite")
        assert [row["prediction"] == "x" for row in read_rows(tmp_path / "out.csv")] == list(
            after.probability_x >= value
        )


@pytest.mark.parametrize("task", ["multiclass", "regression", "multilabel"])
def test_on_its_own_graph_a_run_has_its_test_scores(ranks, tmp_path, task):
    tables = Tables.draw()
    labels = {
        "multiclass": [name if row % 9 else "" for row, name in enumerate(np.array(list("xyz"))[tables.group])],
        "regression": 1e4 + 300 * tables.signal[:, 0],
        "multilabel": [f"t{group};t{row % 2 + 3}" for row, group in enumerate(tables.group)],
    }[task]
    store = tables.store(tmp_path, {"task": task, "split_fractions": "0.5,0.2,0.1"}, label=labels)[1]
    run = fit(store, tmp_path / "run", hidden=8)
    result = run.evaluate(test_only=True)
    assert {f"test_{name}": value for name, value in result["scores"].items()} == pytest.approx(
        {name: value for name, value in run.scores.items() if name.startswith("test_")}, rel=1e-5
    )
    counts = run.evaluate()["vertices"]
    assert counts["labelled"] - counts["seen"] == counts["scored"] > result["vertices"]["scored"]
    assert f"{counts['scored']} of {counts['labelled']} labelled" in evaluate_on(ranks, 2, run).output
    assert "two classes" in evaluate_on(ranks, 2, run, "--threshold", 0.3).error


def test_what_cannot_be_scored_is_refused(ranks, run, tmp_path):
    def stored(folder, **options):
        return stored_as_trained(run.path, tmp_path / folder / "store", **TABLES.write(tmp_path / folder, **options))

    own = run.predict(with_labels=True).to_pandas()
    seen = [int(name[1:]) for name in own.id[own.split != "test"]]
    renamed = stored("renamed", rows=seen, name="w{}".format)  # Its features give each vertex away.
    assert "no vertex is left" in evaluate_on(ranks, 2, run, "--graph", renamed).error
    assert "has no labels" in evaluate_on(ranks, 2, run, "--graph", stored("bare", label=None)).error
    assert "none of its own" in evaluate_on(ranks, 2, run, "--graph", stored("grown"), "--test-only").error

    unscored = fit(run.config["graph"], tmp_path / "unscored", hidden=4, eval_every=0)
    assert "precision and recall are at 0.5" in evaluate_on(ranks, 2, unscored).output
    with pytest.raises(dgcn.UsageError, match="has chosen no threshold"):
        unscored.predict(threshold="validation")
    (unscored.path / "summary.json").unlink()
    assert "has not finished" in evaluate_on(ranks, 2, unscored).error


def test_new_tables_are_scored_by_the_column_that_was_trained_on(tmp_path):
    topic = np.array(["x", "y"])[TABLES.group]
    columns = {"topic": topic, "label": topic[::-1]}
    files = TABLES.write(tmp_path / "then", rows=range(400), **columns)
    run = fit(None, tmp_path / "run", **files, label_column="topic", feature_columns="a,b", epochs=30)
    assert run.evaluate(**TABLES.write(tmp_path / "now", **columns))["scores"]["roc_auc"] > 0.7


def test_both_commands_name_the_features_that_have_moved(ranks, tmp_path):
    tables = Tables.draw()
    run = fit(tables.store(tmp_path / "then")[1], tmp_path / "run", hidden=4)
    files = tables.write(tmp_path / "now", a=100 * tables.signal[:, 0], c=np.zeros(240))
    moved = ["--graph", stored_as_trained(run.path, tmp_path / "store", **files), "--quiet"]
    for ending in predict_on(ranks, 2, run.path, tmp_path / "out.csv", *moved), evaluate_on(ranks, 3, run, *moved):
        warning = next(line for line in ending.output.splitlines() if "have moved" in line)
        assert "'a' from" in warning and "to 0 ± 0" in warning and "'b'" not in warning
    (first, last) = run.evaluate(graph=moved[1])["moved_features"]
    assert first["now"]["deviation"] == pytest.approx(100 * tables.signal[:, 0].std(), 1e-4) and last["feature"] == "c"
    assert "moved" not in predict_on(ranks, 3, run.path, tmp_path / "own.csv").output


@pytest.mark.parametrize("rows", [30, 300, 3000])
def test_another_sample_of_the_same_features_has_not_moved(rows):
    rng = np.random.default_rng(rows)

    def statistics(count, change=lambda x: x):
        shape = count, 100
        kinds = rng.normal(1e4, 1, shape), rng.lognormal(0, 1, shape), rng.random(shape) < 0.01, np.full(shape, 0.1)
        return statistics_of(LocalCommunicator(), change(np.hstack(kinds)).astype(np.float32))

    trained = statistics(3000)
    assert moved_features(trained, statistics(rows), None) == []
    moved = {each["feature"] for each in moved_features(trained, statistics(rows, lambda x: 100 * x), None)}
    assert moved >= {*range(200), *range(300, 400)}


def _threshold(world, chances, labels):
    chances, labels = (each[world.rank :: world.size] for each in (torch.tensor(chances), torch.tensor(labels)))
    return best_threshold(chances[labels], chances[~labels], world)


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1, max_size=30))
def test_the_threshold_has_the_best_f1_on_any_number_of_ranks(ranks, pairs):
    chances, labels = [chance / 8 for chance, _ in pairs], [label for _, label in pairs]
    threshold = _threshold(LocalCommunicator(), chances, labels)
    assert ranks.run(3, _threshold, chances, labels) == [threshold] * 3
    if len(set(labels)) == 1:
        assert threshold is None
    else:
        assert metrics.f1_score(labels, np.array(chances) >= threshold) == best_f1(labels, np.array(chances))
