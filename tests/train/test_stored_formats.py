"""Runs and stores that releases wrote. Every later release must open them: never write these files again.

Those of format 1 come from a seeded random graph, with text ids and class names:

    dgcn partition --edges edges.csv --features features.csv --labels labels.csv --directed --standardize --out store
    dgcn train --graph store --hidden 4 --epochs 4 --reducer topk --pack-kib 0 --nproc 2 --timing --out run
    dgcn predict --run run --out predictions.csv --output probabilities

Two more runs read the files themselves, with --edges edges.csv --hidden 4 --epochs 4, and had their splits drawn:

    table-run         --features features.csv --labels fraud.csv --metric average_precision --reverse
    featureless-run   --labels labels.csv --random-features 6 --data-seed 2

Those of format 2 come from the same files:

    dgcn partition --edges edges.csv --features features.csv --labels fraud.csv --out store
    dgcn train --graph store --hidden 4 --epochs 4 --reducer topk:k=2 --nproc 2 --out run
    dgcn predict --run run --out predictions.csv --output probabilities --with-labels
    dgcn sweep --graph store --hidden 4 --epochs 3 --vary seed 0 --out sweep    # kept without its report

So do those in format-2/links, from the purchases beside them:

    dgcn partition --edges purchases.csv --bipartite --task link --random-features 1 --out store
    dgcn train --graph store --embedding-dim 3 --hidden 4 --decoder mlp --epochs 4 --nproc 2 --out run
    dgcn predict --run run --top-k 2 --out predictions.csv

Each later.jsonl has the metrics of the same run with --epochs 8.
"""

import json
import shutil
from pathlib import Path

import pytest

import dgcn
from dgcn.export.__main__ import main as export
from dgcn.partition import open_store
from dgcn.report.cli import main as report
from dgcn.sweep.__main__ import main as sweep
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.runs import attempt, predict_on, read_rows, read_summary, snapshot

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def stored(tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "format-1")
    for config in copy.glob("*-run/config.json"):
        config.write_text(config.read_text().replace("/tmp/format-1", str(copy)))
    for record in copy.glob("*-run/run.json"):  # Their cache has gone.
        record.write_text(record.read_text().replace("/tmp/format-1", str(copy)))
    return copy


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


@pytest.mark.parametrize("name", ["run", "table-run", "featureless-run"])
def test_it_is_evaluated_and_exported(stored, name):
    run = dgcn.load(stored / name)
    result = run.evaluate(test_only=True, threads=1, **({"graph": stored / "store"} if name == "run" else {}))
    assert result["scores"][result["metric"]] == pytest.approx(run.scores[f"test_{result['metric']}"])
    assert result["moved_features"] is None
    assert export(["--run", str(run.path), "--out", str(stored / "export")]) == 0  # which checks it against dgcn


def test_the_report_reads_it(stored):
    assert report([str(stored / "run"), "--out", str(stored / "report.html")]) == 0
    (row,) = read_rows(stored / "report.csv")
    assert (row["status"], row["ranks"], row["epochs"]) == ("finished", "2", "4")
    assert float(row["test_accuracy"]) == read_summary(stored / "run")["test_accuracy"]


def assert_same_metrics(lines, file):
    for now, then in zip(lines, map(json.loads, file.read_text().splitlines()), strict=True):
        names = [name for name in then if name not in ("seconds", "bytes")]
        assert [now[name] for name in names] == pytest.approx([then[name] for name in names], rel=1e-4)


def assert_same_predictions(ranks, run, file, *flags):
    out = run.with_suffix(".csv")
    assert predict_on(ranks, 2, run, out, "--output", "probabilities", "--with-labels", *flags).error is None
    for now, then in zip(read_rows(out), read_rows(file), strict=True):
        assert list(now.values())[:4] == list(then.values())[:4]
        assert float(list(now.values())[4]) == pytest.approx(float(list(then.values())[4]), abs=1e-5)


@pytest.mark.parametrize("name", ["table-run", "featureless-run"])
def test_a_run_keeps_its_draws_units_and_positive_class(ranks, stored, name):
    run = stored / name
    train_on(ranks, 2, stored / "again", "--config", run, "--epochs", 8)
    assert_same_metrics(read_metrics(stored / "again"), run / "later.jsonl")

    assert_same_predictions(ranks, run, run / "predictions.csv")
    for epochs in (6, 8):  # The second job finds the folder in format 2.
        train_on(ranks, 2, run, "--resume", "--epochs", epochs)
    assert_same_metrics(read_metrics(run), run / "later.jsonl")


def test_its_training_vertices_never_score_a_run_that_starts_from_it(ranks, stored):
    files = ["--edges", stored / "edges.csv", "--features", stored / "features.csv", "--labels", stored / "fraud.csv"]
    flags = [*files, "--hidden", 4, "--epochs", 1, "--init-from", stored / "table-run"]
    assert sum(train_on(ranks, 2, stored / "new", *flags, "--split-fractions", "0.3,0.2,0.5")["withheld"].values())
    predict_on(ranks, 1, stored / "new", stored / "new.csv", "--with-labels")
    pairs = zip(read_rows(stored / "table-run/predictions.csv"), read_rows(stored / "new.csv"), strict=True)
    assert {then["split"] for then, now in pairs if now["split"] == "test"} == {"test"}
    with open(stored / "edges.csv", "a") as edges:
        edges.write("v00,v23\n")
    assert "cannot tell which vertices trained" in attempt(ranks, 2, stored / "newer", *flags).error


def test_its_random_features_serve_only_vertices_that_keep_their_rows(ranks, stored):
    for added, refused in (("v00,v99", False), ("v00,a", True)):
        (stored / "more.csv").write_text(f"{(stored / 'edges.csv').read_text()}{added}\n")
        flags = ["--edges", stored / "more.csv", "--labels", stored / "labels.csv"]
        error = predict_on(ranks, 2, stored / "featureless-run", stored / "now.csv", *flags).error
        assert "24 of its vertices now have another row" in error if refused else error is None


def test_a_store_and_a_run_of_format_2_open_whole(ranks, tmp_path):
    stored = shutil.copytree(FIXTURE.with_name("format-2"), tmp_path / "format-2")
    open_store(stored / "store").verify()
    graph, run = ["--graph", stored / "store"], stored / "run"
    files = {"--edges": "edges.csv", "--features": "features.csv", "--labels": "fraud.csv"}
    for flags in (graph, [word for flag, name in files.items() for word in (flag, FIXTURE / name)]):
        assert_same_predictions(ranks, run, stored / "predictions.csv", *flags)
    again = [*graph, "--hidden", 4, "--epochs", 1, "--split-fractions", "0.4,0,0.6", "--init-from", run]
    assert train_on(ranks, 1, stored / "new", *again)["withheld"]["test"] > 0
    train_on(ranks, 2, run, *graph, "--resume", "--epochs", 8)
    assert_same_metrics(read_metrics(run), stored / "later.jsonl")


def test_a_stored_sweep_takes_more_trials_and_refuses_other_settings(tmp_path, capsys):
    stored = shutil.copytree(FIXTURE.with_name("format-2"), tmp_path / "format-2")
    ledger, before = stored / "sweep/sweep.json", snapshot(stored / "sweep/seed-0")
    ledger.write_text(ledger.read_text().replace("/tmp/format-2", str(stored)))  # it knows its graph by the path
    earlier = json.loads(ledger.read_text())
    flags = ["--graph", str(stored / "store"), "--epochs", "3", "--vary", "seed", "0", "1", "--out", str(ledger.parent)]
    assert sweep([*flags, "--hidden", "5"]) != 0 and "--hidden was 4 and is now 5" in capsys.readouterr().err
    assert sweep([*flags, "--hidden", "4"]) == 0
    trials = json.loads(ledger.read_text())["trials"]
    assert trials["seed-0"] == earlier["trials"]["seed-0"] and trials["seed-1"]["status"] == "finished"
    assert snapshot(stored / "sweep/seed-0") == before


def test_a_store_and_a_run_for_links_open_whole(ranks, tmp_path):
    stored = shutil.copytree(FIXTURE.with_name("format-2") / "links", tmp_path / "links")
    open_store(stored / "store").verify()
    run, graph = stored / "run", ["--graph", stored / "store"]
    train_on(ranks, 2, later := shutil.copytree(run, stored / "later"), *graph, "--resume", "--epochs", 8)
    assert_same_metrics(read_metrics(later), stored / "later.jsonl")
    assert predict_on(ranks, 2, run, stored / "now.csv", *graph, "--top-k", 2).error is None
    now, then = (
        [float(cell) for row in read_rows(stored / name) for cell in row.values()]
        for name in ("now.csv", "predictions.csv")
    )
    assert now == pytest.approx(then, abs=1e-5)
