"""Who may write to a run's folder, and what is in it."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from dgcn.comm import LocalCommunicator
from dgcn.runs import held_folder
from dgcn.runs.record import FORMAT_VERSION, SEEN
from tests.support.commands import read_metrics, train_on
from tests.support.graphs import Case
from tests.support.runs import attempt, attempt_here, crash, save_store, saved_epochs, snapshot


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    graph = save_store(Case().build().as_pyg(), tmp_path_factory.mktemp("graph") / "my graph")
    return ["--graph", str(graph), "--hidden", "8", "--epochs", "4"]


def attempt_alone(*argv, after=None):
    return attempt_here(LocalCommunicator(), list(map(str, argv)), after or {})


def test_a_finished_run_holds_the_documented_files(usual, tmp_path):
    attempt_alone(*usual, "--out", tmp_path)
    names = {"checkpoints/epoch-000000004.safetensors", "metrics.jsonl", "model.safetensors"}
    assert set(snapshot(tmp_path)) == {*names, SEEN, "config.json", "run.json", "summary.json"}
    summary, record = (json.loads((tmp_path / name).read_text()) for name in ("summary.json", "run.json"))
    assert summary["format_version"] == record["format_version"] == FORMAT_VERSION
    assert summary["model_sha256"] == snapshot(tmp_path)["model.safetensors"]


@pytest.mark.parametrize("after", [{}, {2: crash}], ids=["finished", "unfinished"])
def test_a_run_is_replaced_only_on_request(ranks, usual, tmp_path, after):
    attempt(ranks, 1, tmp_path, *usual, after=after)
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    assert "already holds a run; add --resume" in attempt(ranks, 2, tmp_path, *usual).error
    assert attempt(ranks, 2, tmp_path, *usual, "--overwrite", "--graph", tmp_path / "absent.npz").error
    assert attempt(ranks, 2, tmp_path, *usual, "--overwrite", "--split", 5).error
    assert snapshot(tmp_path) == before

    train_on(ranks, 2, tmp_path, *usual, "--overwrite", "--epochs", 1, "--hidden", 3)
    assert (saved_epochs(tmp_path), len(read_metrics(tmp_path))) == ([1], 1)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite"]])
@pytest.mark.parametrize(
    "name", ["checkpoints/last.ckpt", "checkpoints/epoch-3.safetensors", "config.json", "run.json"]
)
def test_another_program_s_files_are_never_touched(usual, tmp_path, name, flags):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"format_version": 1}')
    assert "is not a run folder" in attempt_alone(*usual, "--out", tmp_path, *flags).error
    assert list(snapshot(tmp_path)) == [name]


def test_a_second_job_is_turned_away_while_the_first_runs(ranks, usual, tmp_path):
    refusals = []

    def start_another(world, state):
        refusals.extend(ranks.run(2, _attempt_without_waiting, [*usual, "--out", str(tmp_path), "--overwrite"]))

    assert attempt_alone(*usual, "--out", tmp_path, after={2: start_another}).error is None
    assert [f"another job is writing to {tmp_path} (process " in refusal for refusal in refusals] == [True, True]
    assert len(read_metrics(tmp_path)) == 4
    assert train_on(ranks, 2, tmp_path, *usual, "--resume", "--epochs", 5)["epochs"] == 5


def _attempt_without_waiting(world, argv):
    with mock.patch.object(held_folder, "PATIENCE", 0):
        return attempt_here(world, argv, {}).error


def test_runs_without_a_name_get_fresh_ones(usual, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = [attempt_alone(*usual).output for _ in range(2)]
    assert attempt_alone(*usual, "--graph", "absent.npz").error
    folders = sorted(Path("runs").iterdir())
    assert [folder.name.startswith("my-graph-") for folder in folders] == [True, True]
    assert all(f"{folder}\n" in output for folder, output in zip(folders, outputs, strict=True))


def test_an_out_that_cannot_be_a_folder_is_named(ranks, usual, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "is a file, not a folder" in attempt(ranks, 2, tmp_path / "file", *usual).error
    assert str(tmp_path / "file") in attempt(ranks, 2, tmp_path / "file" / "run", *usual).error


def test_what_a_kill_left_half_written_is_cleared_away(usual, tmp_path):
    attempt_alone(*usual, "--out", tmp_path, "--checkpoint-every", 1, after={2: crash})
    theirs = {"download", "summary.json.mine", "notes.txt.0a1b2c3d", "checkpoints/epoch-best.pt.0a1b2c3d"}
    for name in ("checkpoints/epoch-000000003.safetensors.0a1b2c3d", "summary.json.0a1b2c3d", *theirs):
        (tmp_path / f"{name}.partial").write_text("half")
    assert "warning" not in attempt_alone(*usual, "--out", tmp_path, "--resume").output.partition("trained")[0]
    assert {name.removesuffix(".partial") for name in snapshot(tmp_path) if name.endswith(".partial")} == theirs


def test_a_run_from_a_later_release_is_refused(usual, tmp_path):
    attempt_alone(*usual, "--out", tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert "has format 99, and this dgcn reads up to" in attempt_alone(*usual, "--out", tmp_path, "--resume").error


def test_tensorboard_shows_each_epoch_once_after_a_resume(usual, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = [*usual, "--out", tmp_path, "--tensorboard", "--checkpoint-every", 2, "--resume"]
    attempt_alone(*flags, after={3: crash})
    attempt_alone(*flags)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_accuracy"):
        logged = [(event.step, event.value) for event in board.Scalars(name)]
        assert logged == [(line["epoch"], pytest.approx(line[name])) for line in read_metrics(tmp_path)]
    assert "bytes/gradients" in board.Tags()["scalars"]


def test_a_missing_tensorboard_is_named_before_anything_is_written(usual, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in attempt_alone(*usual, "--out", tmp_path / "run", "--tensorboard").error
    assert not (tmp_path / "run").exists()
