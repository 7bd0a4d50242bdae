"""A run and a store that release 0.1 wrote. Every later release must open them: never write these files again.

They come from a seeded random graph, with text ids and class names:

    dgcn partition --edges edges.csv --features features.csv --labels labels.csv --directed --standardize --out store
    dgcn train --graph store --hidden 4 --epochs 4 --reducer topk --pack-kib 0 --nproc 2 --timing --out run
    dgcn predict --run run --out predictions.csv --output probabilities

later.jsonl has the metrics of the same run with --epochs 8.
"""

import json
import shutil
from pathlib import Path

import pytest

from dgcn.partition import open_store
from dgcn.report.cli import main as report
from tests.support.commands import read_losses, train_on
from tests.support.runs import attempt, predict_on, read_rows, read_summary

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "format-1")


def test_the_store_opens_whole():
    store = open_store(FIXTURE / "store")
    store.verify()
    assert sorted(store.read_ids(0, store.facts.num_vertices)) == [f"v{number:02}" for number in range(24)]
    assert store.schema["class_names"] == ["blue", "green", "red"]


@pytest.mark.parametrize("graph", [["--graph", "store"], ["--edges", "edges.csv", "--features", "features.csv"]])
def test_the_run_predicts_what_it_did(ranks, stored, graph):
    files = [name if name.startswith("--") else stored / name for name in graph]
    ending = predict_on(ranks, 2, stored / "run", stored / "now.csv", *files, "--output", "probabilities")
    assert ending.error is None
    assert "warning" not in ending.output
    for now, then in zip(read_rows(stored / "now.csv"), read_rows(stored / "predictions.csv"), strict=True):
        assert [now.pop(name) for name in ("id", "prediction")] == [then.pop(name) for name in ("id", "prediction")]
        assert list(now) == list(then)
        assert list(map(float, now.values())) == pytest.approx(list(map(float, then.values())), abs=1e-5)


def test_the_run_resumes_along_its_curve(ranks, stored):
    flags = ["--config", stored / "run", "--graph", stored / "store", "--epochs", 8, "--resume"]
    assert "after epoch 4" in attempt(ranks, 2, stored / "run", *flags).output
    later = [json.loads(line)["loss"] for line in (stored / "later.jsonl").read_text().splitlines()]
    assert read_losses(stored / "run") == pytest.approx(later, abs=1e-5)


def test_a_new_run_starts_from_it(ranks, stored):
    flags = ["--graph", stored / "store", "--hidden", 4, "--epochs", 0, "--init-from", stored / "run"]
    loss = train_on(ranks, 1, stored / "new", *flags)["test_loss"]
    assert loss == pytest.approx(read_summary(stored / "run")["test_loss"], abs=1e-5)


def test_the_report_reads_it(stored):
    assert report([str(stored / "run"), "--out", str(stored / "report.html")]) == 0
    (row,) = read_rows(stored / "report.csv")
    assert (row["status"], row["ranks"], row["epochs"]) == ("finished", "2", "4")
    assert float(row["test_accuracy"]) == read_summary(stored / "run")["test_accuracy"]
