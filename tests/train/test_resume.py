"""A run that was broken off and resumed, held against one that never was."""

import os
import shutil
import signal
from functools import partial
from unittest import mock

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from dgcn.reducers.presets import PRESETS
from dgcn.train.config import parse_config
from dgcn.train.state import TrainingState
from tests.reducers.support import SPECS
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.graphs import Case, assert_matches
from tests.support.runs import (
    attempt,
    attempt_by_rank,
    attempt_here,
    checkpoint_files,
    crash,
    learned,
    read_summary,
    save_store,
    saved_epochs,
    snapshot,
)

CASE = Case(vertices=120, edges=500, features=9, classes=4, weighted=True)
COMPRESS_ALL = ["--pack-kib", 0]
ON_EDGES = "--attention-dropout 0.3 --edge-dropout 0.3"
SGD = ["--optimizer", "sgd", "--lr", 0.2, "--momentum", 0.9]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    graph = save_store(CASE.build().as_pyg(), tmp_path_factory.mktemp("graph") / "graph")
    return ["--graph", graph, "--hidden", 12, "--epochs", 8, "--checkpoint-every", 3, "--input-dropout", 0.1]


@pytest.fixture(scope="module")
def unbroken(ranks, usual, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train_on(ranks, 2, run, *usual)
    return run


def last_state(run):
    """The checksum of all that the newest checkpoint holds."""
    with safe_open(checkpoint_files(run)[-1], "pt") as file:
        return file.metadata()["sha256"]


def _with_and_without_a_crash(world, folder, flags):
    for name, after in (("whole", {}), ("broken", {5: crash}), ("broken", {})):
        every = "100" if name == "whole" else "3"  # saving must not change the run either
        argv = [*map(str, flags), "--checkpoint-every", every, "--resume", "--out", str(folder / name)]
        ending = attempt_here(world, argv, after)
        assert ending.error == ("crash" if after else None)
    return ending.output


def assert_resumes_bitwise(ranks, size, folder, *flags):
    assert "after epoch 3" in ranks.run(size, _with_and_without_a_crash, folder, flags)[0]
    assert learned(folder / "broken") == learned(folder / "whole")
    assert last_state(folder / "broken") == last_state(folder / "whole")


@pytest.mark.parametrize("reducer", [preset.name for preset in PRESETS])
def test_every_reducer_resumes_bitwise(ranks, usual, tmp_path, reducer):
    assert_resumes_bitwise(ranks, 2, tmp_path, *usual, *SGD, *COMPRESS_ALL, "--epochs", 6, "--reducer", SPECS[reducer])


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (1, "--lr-schedule cosine --lr-warmup 2 --eval-every 2"),
        (4, f"--grid 2x2 --activation-bits 4 --reducer {SPECS['powersgd']} --pack-kib 0"),
        (3, f"--activation-bits 2 --reducer {SPECS['topk']} --pack-kib 0 --dense-warmup 4"),
        (4, f"--schedule classic --reducer {SPECS['qsgd-trunc-ef']} --pack-kib 0"),
        (2, f"--double-buffer --reducer {SPECS['topk']} --pack-kib 0"),
        (
            2,
            f"--optimizer sgd --momentum 0.9 --reducer {SPECS['sketch']} --aggregate-every 2 --flush-every 4",
        ),
        (2, "--dtype bf16 --eval-every 0"),
        (2, "--model sage --norm batch --residual --layers 3"),
        (4, f"--grid 2x2 --model gat {ON_EDGES} --activation-bits 4 --reducer {SPECS['powersgd']} --pack-kib 0"),
    ],
)
def test_other_settings_resume_bitwise(ranks, usual, tmp_path, size, flags):
    assert_resumes_bitwise(ranks, size, tmp_path, *usual, *flags.split())


@pytest.mark.parametrize(
    "model", ["gat", "gatv2 --residual --recompute --optimizer sgd --lr 0.2", "transformer --norm layer"]
)
def test_with_dropout_on_the_edges_there_is_one_curve_on_every_grid_and_it_resumes_bitwise(
    ranks, usual, tmp_path, model
):
    """Some of GATv2's gradients are exactly zero, and Adam would turn their rounding errors into steps."""
    flags = [*usual, *f"--epochs 6 --eval-every 0 --model {model} {ON_EDGES}".split()]
    assert_resumes_bitwise(ranks, 1, tmp_path, *flags)
    for size, grid in ((3, "1x3"), (3, "3x1"), (4, "2x2"), (6, "2x3")):
        train_on(ranks, size, tmp_path / grid, *flags, "--grid", grid, "--checkpoint-every", 100)
        assert read_losses(tmp_path / grid) == pytest.approx(read_losses(tmp_path / "whole"), abs=1e-5)


@pytest.mark.parametrize(("size", "flags"), [(1, []), (3, ["--order", "random"]), (4, ["--schedule", "classic"])])
def test_a_run_continues_on_another_grid(ranks, usual, unbroken, tmp_path, size, flags):
    attempt(ranks, 2, tmp_path, *usual, after={4: crash})
    assert "after epoch 3" in attempt(ranks, size, tmp_path, *usual, *flags, "--resume").output
    assert read_losses(tmp_path) == pytest.approx(read_losses(unbroken), abs=1e-5)
    ours, theirs = (load_file(checkpoint_files(run)[-1]) for run in (tmp_path, unbroken))
    for name in (name for name in theirs if name.startswith(("model/", "best/"))):
        assert_matches(ours[name], theirs[name], name, 1e-4)


def residual_sums(*states):
    sums = {}
    for key, tensor in (item for state in states for item in state.items()):
        if name := key.partition("memory/residual/")[2]:
            sums[name] = tensor + sums.get(name, 0)
    return sums


def _state_on_resuming(world, argv):
    restore, restored = TrainingState.restore, {}

    def watched(state, *args):
        restore(state, *args)
        restored.update(state.updater.rank_state())

    with mock.patch.object(TrainingState, "restore", watched):
        assert attempt_here(world, argv, {}).error is None
    return restored


@pytest.mark.parametrize("size", [1, 2, 4])
def test_residuals_keep_their_sum_on_another_rank_count(ranks, usual, tmp_path, size):
    flags = [*usual, *COMPRESS_ALL, "--reducer", SPECS["topk"], "--resume", "--epochs", 4]
    attempt(ranks, 3, tmp_path, *flags, after={3: crash})
    before = residual_sums(load_file(checkpoint_files(tmp_path)[-1]))
    assert before and all(total.abs().sum() > 0 for total in before.values())
    after = residual_sums(*ranks.run(size, _state_on_resuming, [*map(str, flags), "--out", str(tmp_path)]))
    for name, total in before.items():
        assert_matches(after[name], total, name)


def signal_last_rank(number, world, state):
    if world.rank == world.size - 1:
        os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_all_at_one_epoch(ranks, usual, unbroken, tmp_path, number):
    endings = attempt_by_rank(ranks, 2, tmp_path, *usual, after={4: partial(signal_last_rank, number)})
    assert [ending.result.signal for ending in endings] == [number, number]
    assert f"{number.name} stopped the run, which is saved at epoch 5" in endings[0].output
    assert saved_epochs(tmp_path) == [3, 5]
    assert not (tmp_path / "summary.json").exists()
    train_on(ranks, 2, tmp_path, *usual, "--resume")
    assert learned(tmp_path) == learned(unbroken)


def test_one_command_serves_the_first_job_and_every_requeue(ranks, usual, unbroken, tmp_path):
    run = tmp_path / "new" / "run"
    for epoch in (2, 4, 5, 6, 8):  # before any checkpoint, twice after one, right on one, and just short of the summary
        assert attempt(ranks, 2, run, *usual, "--resume", after={epoch: crash}).error == "crash"
        with (run / "metrics.jsonl").open("a") as metrics:
            metrics.write('{"epoch": 9, "los')
    summary = train_on(ranks, 2, run, *usual, "--resume")
    assert [line["epoch"] for line in read_metrics(run)] == list(range(1, 9))
    assert learned(run) == learned(unbroken)

    before = snapshot(run)
    again = attempt(ranks, 1, run, *usual, "--resume")
    assert again.result.summary == summary
    assert "nothing is left to do" in again.output
    assert snapshot(run) == before


def test_a_finished_run_takes_more_epochs_but_not_fewer(ranks, usual, unbroken, tmp_path):
    train_on(ranks, 2, tmp_path, *usual, "--epochs", 4)
    assert "warning" not in attempt(ranks, 2, tmp_path, *usual, "--resume").output
    assert learned(tmp_path) == learned(unbroken)
    refusal = attempt(ranks, 2, tmp_path, *usual, "--resume", "--epochs", 7).error
    assert "has already done 8 epochs, more than --epochs 7" in refusal


def test_a_finished_run_without_checkpoints_is_not_trained_again(ranks, usual, tmp_path):
    flags = [*usual, "--checkpoint-every", 0, "--resume"]
    train_on(ranks, 1, tmp_path, *flags)
    before = snapshot(tmp_path)
    assert saved_epochs(tmp_path) == []
    assert "nothing is left to do" in attempt(ranks, 1, tmp_path, *flags).output
    assert "finished without a checkpoint" in attempt(ranks, 1, tmp_path, *flags, "--epochs", 9).error
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--hidden", 13, "--layers", 3], "--layers was 2 and is now 3; --hidden was 12 and is now 13"),
        (["--model", "sage"], "--model was gcn and is now sage"),
        (["--optimizer", "sgd"], "--optimizer was adam and is now sgd"),
        (["--reducer", "topk"], "--reducer was dense and is now topk"),
        (["--seed", 1], "--seed was 0 and is now 1"),
        (["--reverse"], "the fingerprint of the edges, features, labels and splits was"),
        (["--random-features", 4], "the number of features was 9 and is now 4"),
    ],
)
def test_another_graph_or_model_is_refused_with_the_difference(ranks, usual, unbroken, flags, difference):
    before = snapshot(unbroken)
    assert difference in attempt(ranks, 2, unbroken, *usual, "--epochs", 9, "--resume", *flags).error
    assert snapshot(unbroken) == before


def test_a_checkpoint_copied_from_another_run_is_refused(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 1, tmp_path, *usual, "--hidden", 5, after={1: crash})
    shutil.copytree(unbroken / "checkpoints", tmp_path / "checkpoints")
    refusal = attempt(ranks, 2, tmp_path, *usual, "--hidden", 5, "--resume").error
    assert "the checkpoint of epoch 8" in refusal
    assert "--hidden was 12 and is now 5" in refusal


def test_a_checkpoint_alone_is_enough_to_resume(ranks, usual, unbroken, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(checkpoint_files(unbroken)[0], tmp_path / "checkpoints")
    train_on(ranks, 2, tmp_path, *usual, "--resume")
    assert last_state(tmp_path) == last_state(unbroken)
    assert read_losses(tmp_path) == read_losses(unbroken)[6:]


def test_a_changed_rate_takes_effect_and_is_pointed_out(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={3: crash})
    assert "--lr was 0.01 and is now 0.0" in attempt(ranks, 2, tmp_path, *usual, "--resume", "--lr", 0).output
    assert len({line["val_loss"] for line in read_metrics(tmp_path)[2:]}) == 1


@pytest.mark.parametrize("every", [1, 3])
def test_patience_stops_after_the_best_epoch_and_survives_a_resume(ranks, usual, tmp_path, every):
    flags = [*usual, "--epochs", 100, "--patience", 5, "--eval-every", every, "--checkpoint-every", 1, "--resume"]
    summary = train_on(ranks, 2, tmp_path / "whole", *flags)
    scores = {
        line["epoch"]: line["val_accuracy"] for line in read_metrics(tmp_path / "whole") if "val_accuracy" in line
    }
    best = max(scores, key=scores.get)
    assert (summary["best_epoch"], summary["val_accuracy"]) == (best, scores[best])
    assert summary["epochs"] == best + {1: 5, 3: 6}[every]
    assert summary["stopped_early"]

    attempt(ranks, 2, tmp_path / "broken", *flags, after={best + 2: crash})
    train_on(ranks, 2, tmp_path / "broken", *flags)
    assert learned(tmp_path / "broken") == learned(tmp_path / "whole")
    assert "nothing is left to do" in attempt(ranks, 2, tmp_path / "broken", *flags).output
    assert train_on(ranks, 2, tmp_path / "broken", *flags, "--patience", 9)["epochs"] >= best + 9


def test_patience_without_validation_vertices_is_refused(ranks, tmp_path):
    data = CASE.build().as_pyg()
    data.val_mask[:] = False
    refusal = attempt(
        ranks, 2, tmp_path / "run", "--graph", save_store(data, tmp_path / "graph"), "--patience", 3
    ).error
    assert "--patience needs validation vertices" in refusal
    assert not (tmp_path / "run").exists()


def test_init_from_starts_a_new_run_on_a_new_graph(ranks, usual, unbroken, tmp_path):
    other = save_store(Case(vertices=50, features=9, classes=4, seed=5).build().as_pyg(), tmp_path / "other")
    flags = [*usual, "--graph", other, "--seed", 7, "--init-from", unbroken, "--resume"]
    train_on(ranks, 3, tmp_path / "copy", *flags, "--epochs", 0)
    assert snapshot(tmp_path / "copy")["model.safetensors"] == snapshot(unbroken)["model.safetensors"]
    assert_resumes_bitwise(ranks, 2, tmp_path, *flags)
    assert read_metrics(tmp_path / "whole")[0]["epoch"] == 1


def test_init_from_takes_a_file_or_an_unfinished_run(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 2, tmp_path / "unfinished", *usual, after={8: crash})
    for name, origin in (("a", unbroken / "model.safetensors"), ("b", tmp_path / "unfinished")):
        ending = attempt(ranks, 1, tmp_path / name, *usual, "--init-from", origin, "--epochs", 0)
        assert snapshot(tmp_path / name)["model.safetensors"] == snapshot(unbroken)["model.safetensors"]
        assert read_summary(tmp_path / name)["test_accuracy"] == read_summary(unbroken)["test_accuracy"]
        assert ("has not finished" in ending.output) == (name == "b")


@pytest.mark.parametrize(
    ("origin", "flags", "cause"),
    [
        ("", ["--hidden", 5], "--hidden was 12 and is now 5"),
        ("", ["--graph", "synthetic"], "the run was"),
        ("model.safetensors", ["--hidden", 5], "convs.0.bias is [12] there and [5] here"),
        ("config.json", [], "is not a safetensors file"),
        ("absent", [], "is not a run folder"),
        ("absent.safetensors", [], "No such file"),
    ],
)
def test_init_from_refuses_weights_that_do_not_fit(ranks, usual, unbroken, tmp_path, origin, flags, cause):
    assert cause in attempt(ranks, 2, tmp_path / "run", *usual, "--init-from", unbroken / origin, *flags).error
    assert not (tmp_path / "run").exists()


def test_a_saved_configuration_resumes_its_run(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={4: crash})
    assert parse_config(["--config", str(tmp_path)]).model.hidden == 12
    train_on(ranks, 2, tmp_path, "--config", tmp_path, "--resume")
    assert learned(tmp_path) == learned(unbroken)
