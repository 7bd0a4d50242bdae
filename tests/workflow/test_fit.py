"""`dgcn.fit` and `dgcn.load`."""

import json
import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Data

import dgcn
from dgcn.__main__ import main
from dgcn.grid import Grid
from tests.support.commands import train_on
from tests.support.docs import CHECKOUT
from tests.support.runs import learned, read_rows, saved_epochs, snapshot
from tests.support.tables import Tables
from tests.workflow.support import fit, tensors

SETTINGS = {"model": "sage", "hidden": 8, "residual": True, "bias": False, "weight_decay": 1e-3, "epochs": 6, "seed": 3}
FLAGS = "--model sage --hidden 8 --residual --no-bias --weight-decay 1e-3 --epochs 6 --seed 3".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return Tables.draw(noise=2).store(tmp_path_factory.mktemp("graph"))[1]


def files_that_repeat(run):
    """All but those that hold times."""
    return {name: digest for name, digest in snapshot(run).items() if name not in ("metrics.jsonl", "summary.json")}


def test_fit_and_the_command_give_the_same_run(graph, tmp_path):
    threads = torch.get_num_threads()
    run = dgcn.fit(graph, out=tmp_path / "fit", threads=2, patience=None, **SETTINGS)
    assert torch.get_num_threads() == threads
    try:
        assert main(["train", "--graph", str(graph), "--out", str(tmp_path / "command"), "--threads", "2", *FLAGS]) == 0
    finally:
        torch.set_num_threads(threads)
    assert learned(run.path) == learned(tmp_path / "command")
    assert files_that_repeat(run.path) == files_that_repeat(tmp_path / "command")

    loaded = dgcn.load(tmp_path / "command")
    assert loaded.scores == run.scores == {name: run.summary[name] for name in run.scores} and len(run.scores) == 6
    assert loaded.config["residual"] and [line["epoch"] for line in loaded.metrics] == [1, 2, 3, 4, 5, 6]
    x, edges, dense = tensors(graph)
    chosen = [loaded.model.class_names[index] for index in loaded.model(x, edges).argmax(1)]
    assert loaded.predictions.to_pydict() == {"id": list(dense.ids), "prediction": chosen}
    loaded.predict(tmp_path / "out.csv", output="probabilities", quiet=True)
    assert [row["prediction"] for row in read_rows(tmp_path / "out.csv")] == chosen


def _fit_on_a_grid(world, graph, out, settings):
    return dgcn.fit(graph, out=out, grid=Grid(world, "2x2"), quiet=True, **settings).scores


def test_fit_on_a_grid_is_the_command_on_it(ranks, graph, tmp_path):
    scores = ranks.run(4, _fit_on_a_grid, graph, tmp_path / "fit", SETTINGS)
    train_on(ranks, 4, tmp_path / "command", "--graph", graph, "--grid", "2x2", *FLAGS)
    assert learned(tmp_path / "fit") == learned(tmp_path / "command")
    assert files_that_repeat(tmp_path / "fit") == files_that_repeat(tmp_path / "command")
    assert scores == [dgcn.load(tmp_path / "command").scores] * 4


def test_a_callback_sees_each_evaluation_and_ends_the_run(graph, tmp_path):
    lines = []
    options = {"hidden": 8, "epochs": 20, "eval_every": 2}
    run = fit(graph, tmp_path / "run", callback=lambda line: lines.append(line) or line["epoch"] == 6, **options)
    assert lines == run.metrics[1::2] and len(lines) == 3 and "val_accuracy" in lines[0]
    assert (run.summary["epochs"], run.summary["stopped_early"], saved_epochs(run.path)) == (6, True, [6])
    fit(graph, run.path, resume=True, **options)
    assert learned(run.path) == learned(fit(graph, tmp_path / "whole", **options).path)


class Pruned(Exception):
    pass


def _fit_with_a_callback_on_rank_1(world, graph, out, fails):
    def callback(line):
        if line["epoch"] == 2 and fails:
            raise Pruned("hopeless")
        return line["epoch"] == 2

    options = {"grid": Grid(world), "quiet": True, "callback": callback if world.rank == 1 else None}
    try:
        return dgcn.fit(graph, out=out, hidden=8, **options).summary["epochs"]
    except (Pruned, dgcn.DgcnError) as error:
        return repr(error)


def test_one_ranks_callback_stops_them_all(ranks, graph, tmp_path):
    assert ranks.run(2, _fit_with_a_callback_on_rank_1, graph, tmp_path / "stopped", False) == [2, 2]
    assert ranks.run(2, _fit_with_a_callback_on_rank_1, graph, tmp_path / "failed", True) == [
        "DgcnError('the callback of rank 1 raised Pruned: hopeless')",
        "Pruned('hopeless')",
    ]
    failed = dgcn.load(tmp_path / "failed")
    assert (failed.summary, len(failed.metrics), saved_epochs(failed.path)) == ({}, 2, [2])


def _interrupted(world, graph, out, number):
    with pytest.raises((KeyboardInterrupt, SystemExit)) as ending:
        fit(graph, out, hidden=8, callback=lambda line: line["epoch"] == 1 and os.kill(os.getpid(), number))
    return repr(ending.value)


def test_a_signal_saves_the_run_and_ends_the_script(ranks, graph, tmp_path):
    assert ranks.run(1, _interrupted, graph, tmp_path / "a", signal.SIGINT) == ["KeyboardInterrupt()"]
    assert ranks.run(1, _interrupted, graph, tmp_path / "b", signal.SIGTERM) == ["SystemExit(143)"]
    assert saved_epochs(tmp_path / "a") == saved_epochs(tmp_path / "b") == [2]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hiden": 3}, "did you mean 'hidden'"),
        ({"layers": 0}, "layers takes a whole number of at least 1"),
        ({"graph": Data()}, "save a PyG Data with torch.save"),
        ({"callback": 3}, "a callback is a function"),
        ({"callback": print, "eval_every": 0}, "--eval-every 0 turns off"),
        ({"callback": print, "nproc": 2}, "cannot be given a module or a callback"),
        ({"model": torch.nn.Linear(3, 3), "hidden": 4}, "has been built already"),
        ({"model": "Linear()"}, "only dgcn.fit"),
        ({"model": "mlp", "edge_dropout": 0.5}, "reads no edges"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(graph, tmp_path, settings, cause):
    with pytest.raises(dgcn.UsageError, match=cause):
        fit(**{"graph": graph, "out": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


def test_divergence_has_its_own_error_and_a_folder_must_be_a_run(graph, tmp_path):
    with pytest.raises(dgcn.DivergenceError, match="lower --lr"):
        fit(graph, tmp_path / "run", optimizer="sgd", lr=1e30, epochs=9)
    with pytest.raises(dgcn.DataError, match="not a run folder"):
        dgcn.load(tmp_path)


def test_the_baseline_ignores_the_edges_and_sends_no_activations(ranks, tmp_path):
    tables = Tables.draw()
    flags = ["--model", "mlp", "--hidden", 8, "--epochs", 5, "--norm", "layer"]
    summary = train_on(ranks, 2, tmp_path / "a", *tables.store(tmp_path / "real", {"weight_column": "weight"}), *flags)
    other = Tables(tables.group, tables.signal, [(0, 1)]).store(tmp_path / "bare")
    assert train_on(ranks, 1, tmp_path / "b", *other, *flags)["test_loss"] == pytest.approx(summary["test_loss"], 1e-4)
    assert summary["epoch_bytes"]["activations"] == 0 < summary["epoch_bytes"]["gradients"]


def test_the_optuna_example_prunes(graph, tmp_path, monkeypatch):
    optuna = pytest.importorskip("optuna")
    example = runpy.run_path(str(CHECKOUT / "examples/tune.py"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    study = example["main"]([str(graph), "--trials", "8", "--epochs", "20", "--out", str(tmp_path)])
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert pruned and all(len(dgcn.load(tmp_path / str(each.number)).metrics) == each.last_step for each in pruned)
    assert min(each.last_step for each in pruned) < 20
    assert study.best_value == dgcn.load(tmp_path / str(study.best_trial.number)).scores["val_accuracy"]


@pytest.mark.cluster
def test_nproc_gives_the_commands_run_or_its_error(ranks, graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = dgcn.fit(graph, nproc=2, quiet=True, threads=1, **SETTINGS)
    train_on(ranks, 2, tmp_path / "command", "--graph", graph, *FLAGS)
    assert run.path.parent == tmp_path / "runs" and learned(run.path) == learned(tmp_path / "command")
    with pytest.raises(dgcn.DataError, match="is for another model|cannot read"):  # noqa: RUF043
        dgcn.fit(graph, nproc=2, init_from=tmp_path / "absent.safetensors")


SCRIPT = """
import json, sys, dgcn
runs = [dgcn.fit(sys.argv[1], out=name, hidden=8, epochs=3, quiet=True) for name in "ab"]
with dgcn.start() as grid:
    scores = runs[0].evaluate(grid=grid)["scores"]
    if grid.rank == 1:
        print(json.dumps([[run.summary["world_size"] for run in runs], scores, len(runs[1].predictions)]))
"""


@pytest.mark.cluster
def test_a_script_under_a_launcher_fits_twice(graph, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "script.py", graph]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    sizes, scores, rows = json.loads(done.stdout)
    assert (sizes, rows) == ([2, 2], 240) and learned(tmp_path / "a") == learned(tmp_path / "b")
    assert scores["accuracy"] == dgcn.load(tmp_path / "a").scores["test_accuracy"]
