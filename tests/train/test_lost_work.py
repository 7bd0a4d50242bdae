"""What a run must not cost: the user's files, an earlier run, another job's run, or a file's privacy."""

import os
import shutil
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from dgcn.config.run import OutputOptions
from dgcn.errors import DgcnError
from dgcn.runs.folder import RunFolder
from tests.support.commands import read_metrics, train_on
from tests.support.files import mode_of
from tests.support.graphs import Case
from tests.support.runs import attempt, checkpoint_files, crash, learned, save_store, saved_epochs, snapshot


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    graph = save_store(Case().build().as_pyg(), tmp_path_factory.mktemp("graph") / "graph")
    return ["--graph", graph, "--hidden", 8, "--epochs", 8, "--checkpoint-every", 2]


@pytest.fixture(scope="module")
def logged(usual):
    pytest.importorskip("tensorboard")
    return [*usual, "--tensorboard"]


@pytest.fixture(scope="module")
def unbroken(ranks, usual, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train_on(ranks, 2, run, *usual)
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def _on_first_rank(action, args, world, state):
    if world.rank == 0:
        action(*args)


def doing(action, *args):
    return partial(_on_first_rank, action, args)


def test_overwrite_and_pruning_remove_only_what_dgcn_wrote(ranks, logged, run):
    from torch.utils.tensorboard import SummaryWriter

    train_on(ranks, 1, run, *logged, "--overwrite")
    with SummaryWriter(run / "tensorboard") as as_release_0_1_did:
        as_release_0_1_did.add_scalar("bytes/adjacency", 0, 1)
    (run / "checkpoints/epoch-000000009.2.damaged").write_text("ours")
    ours = set(snapshot(run))
    with SummaryWriter(run / "tensorboard") as another_program:
        another_program.add_scalar("loss", 0, 1)
    for name in (
        "checkpoints/epoch-000000001.keep.safetensors",
        "checkpoints/epoch-000000000.safetensors/inside",
        "checkpoints/best.damaged",
        "tensorboard/notes.txt",
        "tensorboard/old/events.out.tfevents.1.1.dgcn",
    ):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    theirs = {name: digest for name, digest in snapshot(run).items() if name not in ours}

    train_on(ranks, 2, run, *logged, "--overwrite", "--epochs", 5)
    after = snapshot(run)
    assert theirs.items() <= after.items()
    assert not [name for name in ours if "/" in name and name in after]


def test_overwrite_changes_nothing_through_a_link(ranks, usual, run, tmp_path):
    before = snapshot(run)
    mirror = shutil.copytree(run, tmp_path / "mirror", copy_function=os.symlink)
    train_on(ranks, 2, mirror, *usual, "--overwrite", "--seed", 1)
    shutil.rmtree(mirror / "checkpoints")
    (mirror / "checkpoints").symlink_to(run / "checkpoints")
    assert "checkpoints is a link to files" in attempt(ranks, 2, mirror, *usual, "--overwrite").error
    assert snapshot(run) == before

    for path in checkpoint_files(run):
        path.unlink()
    train_on(ranks, 2, mirror, *usual, "--overwrite", "--epochs", 1)
    assert saved_epochs(run) == [1]


def test_a_folder_under_one_of_the_run_s_names_is_kept(ranks, usual, run):
    (run / "model.safetensors").unlink()
    (run / "model.safetensors").mkdir()
    before = snapshot(run)
    assert "model.safetensors is in the way" in attempt(ranks, 2, run, *usual, "--overwrite").error
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "origin", ["run", "run/checkpoints/..", "link", "mirror", "link/model.safetensors", "mirror/model.safetensors"]
)
def test_overwrite_refuses_to_destroy_the_starting_weights(ranks, usual, run, tmp_path, origin):
    (tmp_path / "link").symlink_to(run)
    shutil.copytree(run, tmp_path / "mirror", copy_function=os.symlink)
    before = snapshot(run)
    error = attempt(ranks, 2, run, *usual, "--overwrite", "--init-from", tmp_path / origin).error
    assert error == f"--overwrite would destroy {tmp_path / origin}, which --init-from reads; choose another --out"
    assert snapshot(run) == before


def test_overwrite_may_start_from_a_copy_of_the_weights(ranks, usual, run):
    copy = shutil.copy(run / "model.safetensors", run / "checkpoints" / "mine.safetensors")
    train_on(ranks, 2, run, *usual, "--overwrite", "--init-from", copy, "--epochs", 0)
    assert snapshot(run)["model.safetensors"] == snapshot(run)["checkpoints/mine.safetensors"]


def test_the_earlier_run_stays_until_the_new_one_has_an_epoch_to_write(ranks, usual, run):
    before = snapshot(run)
    diverging = ["--optimizer", "sgd", "--lr", 1e30, "--runs", 2]
    assert "so training stops" in attempt(ranks, 2, run, *usual, "--overwrite", *diverging).error
    assert snapshot(run) == before


def take_the_name(run, how, other):
    """Leaves what another job with the same --out would have left."""
    if how == "renamed":
        run.rename(run.with_name("renamed"))
    elif how == "removed":
        shutil.rmtree(run)
    else:
        for path in run.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(other, run, dirs_exist_ok=True)
    (run / "tensorboard").mkdir()


@pytest.mark.parametrize("how", ["removed", "emptied", "renamed"])
@pytest.mark.parametrize("epoch", [3, 7, 8])
def test_a_job_never_touches_the_run_that_took_its_folder_s_name(ranks, logged, unbroken, tmp_path, how, epoch):
    run = tmp_path / "run"
    ending = attempt(ranks, 2, run, *logged, "--seed", 1, after={epoch: doing(take_the_name, run, how, unbroken)})
    assert snapshot(run) == snapshot(unbroken)
    if how == "renamed":
        assert ending.error is None
        assert (len(read_metrics(tmp_path / "renamed")), saved_epochs(tmp_path / "renamed")) == (8, [6, 8])
        assert (tmp_path / "renamed" / "summary.json").exists()
    else:
        assert ending.error.startswith(f"{run} or its .dgcn-lock was removed during the run, so this job stops")
        assert "warning" not in ending.output


def test_a_stopped_job_names_its_renamed_folder(ranks, usual, tmp_path):
    steps = {1: doing(os.rename, tmp_path / "a", tmp_path / "b"), 2: doing(signal.raise_signal, signal.SIGHUP)}
    output = attempt(ranks, 2, tmp_path / "a", *usual, after=steps).output
    assert "SIGHUP stopped the run, which is saved at epoch 3" in output
    assert f"--out {tmp_path / 'b'}" in output


def test_a_job_that_has_not_begun_leaves_the_next_one_s_folder_alone(tmp_path):
    options = OutputOptions(str(tmp_path / "run"), overwrite=True)
    old = RunFolder(options, "", pytest.fail)
    shutil.rmtree(tmp_path / "run")
    with closing(RunFolder(options, "", pytest.fail)):
        with closing(old), pytest.raises(DgcnError, match="was removed"):
            old.begin({"config.json": bytes}, 0)
        assert os.listdir(tmp_path / "run") == [".dgcn-lock"]


def test_a_run_resumes_without_its_metrics(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={5: crash})
    (tmp_path / "metrics.jsonl").rename(tmp_path / "moved")
    train_on(ranks, 2, tmp_path, *usual, "--resume")
    assert learned(tmp_path) == learned(unbroken) | {"lines": learned(unbroken)["lines"][4:]}


def test_a_resume_keeps_metrics_that_it_cannot_read(ranks, usual, run):
    content = '{"epoch": 1}\n{"epoch": 2, "loss": 1} # my note\n'
    (run / "metrics.jsonl").write_text(content)
    train_on(ranks, 2, run, *usual, "--resume", "--epochs", 9)
    assert [line["epoch"] for line in read_metrics(run)] == [1, 9]
    assert (run / "metrics.damaged").read_text() == content


def move(path):
    path.rename(path.with_name("moved"))


def save_from_an_editor(path):
    first_line = path.read_text().partition("\n")[0]
    path.unlink()
    path.write_text(first_line)


def put_notes(path):
    path.unlink()
    path.write_text("mine")


@pytest.mark.parametrize("disturb", [move, Path.unlink, save_from_an_editor, put_notes])
def test_metrics_that_go_during_the_run_are_written_again(ranks, usual, unbroken, tmp_path, disturb):
    assert attempt(ranks, 2, tmp_path, *usual, after={3: doing(disturb, tmp_path / "metrics.jsonl")}).error is None
    assert learned(tmp_path) == learned(unbroken)
    assert [path.read_text() for path in tmp_path.glob("*.damaged")] == ["mine"] * (disturb is put_notes)
    assert [path.read_text().count("\n") for path in tmp_path.glob("moved")] == [3] * (disturb is move)


def test_metrics_that_are_emptied_during_the_run_go_on_from_there(ranks, usual, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={3: doing(os.truncate, tmp_path / "metrics.jsonl", 0)})
    assert [line["epoch"] for line in read_metrics(tmp_path)] == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("after", [{}, {3: crash}], ids=["finished", "unfinished"])
def test_private_files_have_private_successors(ranks, logged, tmp_path, flag, after):
    attempt(ranks, 1, tmp_path, *logged, after=after)
    for name in snapshot(tmp_path):
        (tmp_path / name).chmod(0o640 if name == "config.json" else 0o600)
    train_on(ranks, 1, tmp_path, *logged, flag, "--epochs", 12)
    modes = {name: mode_of(tmp_path / name) for name in snapshot(tmp_path)}
    assert modes.pop("config.json") == 0o640
    assert set(modes.values()) == {0o600}
