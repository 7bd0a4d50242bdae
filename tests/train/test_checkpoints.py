"""Checkpoint files, and what a run keeps when they are damaged, the disk fills up or the loss is lost."""

import json
import math
import random
from contextlib import closing, suppress
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from dgcn.comm import LocalCommunicator
from dgcn.config.run import OutputOptions
from dgcn.errors import DataError, UsageError
from dgcn.runs import checkpoints, tensor_file
from dgcn.runs.checkpoints import Checkpoint, flatten, read_newest
from dgcn.runs.folder import RunFolder
from dgcn.runs.tensor_file import LazyTensor, TensorFile, file_parts
from dgcn.train import recorder
from tests.support.commands import read_metrics, train_on
from tests.support.graphs import Case
from tests.support.runs import (
    attempt,
    attempt_here,
    checkpoint_files,
    crash,
    learned,
    limit_files,
    save_store,
    saved_epochs,
    snapshot,
)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    graph = save_store(Case().build().as_pyg(), tmp_path_factory.mktemp("graph") / "graph")
    return ["--graph", graph, "--hidden", 32, "--epochs", 8, "--checkpoint-every", 2, "--resume"]


@pytest.fixture(scope="module")
def unbroken(ranks, usual, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train_on(ranks, 2, run, *usual)
    return run


def example(epoch):
    tensors = {
        "a/b.weight": torch.arange(6.0).view(2, 3).T + epoch,
        "count": torch.tensor(epoch),
        "half": torch.ones(2, dtype=torch.bfloat16),
        "none": torch.empty(0, 3),
    }
    sections = {"model": lazy(tensors), "rank0": lazy({"on": torch.tensor([True])})}
    return Checkpoint({"epoch": epoch, "best_merit": 1 / 3}, sections)


def lazy(tensors):
    return {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}


def loaded(tensors):
    return {name: tensor.load() for name, tensor in tensors.items()}


def assert_same(found, expected):
    assert found.progress == expected.progress
    torch.testing.assert_close(loaded(flatten(found.sections)), loaded(flatten(expected.sections)), rtol=0, atol=0)


@pytest.mark.parametrize("chunk_bytes", [1, 25, 2**20])
@pytest.mark.parametrize("metadata", [None, {"note": 'a "quoted" é\n'}])
def test_files_in_chunks_are_the_librarys_byte_for_byte(tmp_path, monkeypatch, chunk_bytes, metadata):
    monkeypatch.setattr(tensor_file, "CHUNK_BYTES", chunk_bytes)
    tensors = {
        f"{name} {dtype}": torch.arange(math.prod(shape)).view(shape).to(dtype)
        for dtype in tensor_file._DTYPES.values()
        for name, shape in {"é": (5, 3), "scalar": (), "no rows": (0, 3), "no columns": (3, 0)}.items()
    }
    content, path = save(tensors, metadata), tmp_path / "file"
    assert b"".join(file_parts(lazy(tensors), metadata)) == content
    path.write_bytes(content)
    file = TensorFile(path)
    path.unlink()
    assert b"".join(file_parts(file.tensors(), file.metadata)) == content
    assert save(loaded(file.tensors()), metadata) == content


def test_a_file_that_shrinks_after_it_was_opened_is_an_error(tmp_path):
    save_file({"x": torch.ones(10**6)}, tmp_path / "file")
    tensors = TensorFile(tmp_path / "file").tensors()
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(DataError, match="cut short"):
        loaded(tensors)


def save_examples(run, *epochs):
    with closing(RunFolder(OutputOptions(str(run), resume=True), "", pytest.fail)) as folder:
        for epoch in epochs:
            folder.save(example(epoch))
    return checkpoint_files(run)[-1]


def test_the_two_newest_are_kept_and_read_back_exactly(tmp_path):
    save_examples(tmp_path, 1, 9, 10, 100)
    assert saved_epochs(tmp_path) == [10, 100]
    assert_same(read_newest(tmp_path / "checkpoints", pytest.fail), example(100))


def read_back(newest, content):
    """The epoch that is read, once its checkpoint is seen to be exactly the one that was saved."""
    newest.write_bytes(content)
    warnings = []
    found = read_newest(newest.parent, warnings.append)
    assert_same(found, example(1 if warnings else 2))
    return found.epoch


def test_a_flipped_bit_anywhere_is_harmless_or_falls_back(tmp_path):
    newest = save_examples(tmp_path, 1, 2)
    whole, draw = newest.read_bytes(), random.Random(0)
    for place, byte in enumerate(whole):
        read_back(newest, whole[:place] + bytes([byte ^ (1 << draw.randrange(8))]) + whole[place + 1 :])


def test_damage_to_any_range_gives_an_error_the_one_before_or_the_right_result(tmp_path):
    newest = save_examples(tmp_path, 1, 2)
    whole, draw = newest.read_bytes(), random.Random(0)
    for _ in range(1000):
        start = draw.randrange(len(whole))
        size = draw.randint(1, min(len(whole) - start, draw.choice([2, 16, len(whole)])))
        fillers = [bytes(size), b"\xff" * size, b"7" * size, draw.randbytes(size), whole[:size], b""]
        with suppress(UsageError):  # the number and more are damaged, which is how a newer format looks
            read_back(newest, whole[:start] + draw.choice(fillers) + whole[start + size :])


@pytest.mark.parametrize("digit", "0239x")
def test_a_damaged_version_number_is_damage(tmp_path, digit):
    newest = save_examples(tmp_path, 1, 2)
    damaged = newest.read_bytes().replace(b'"format_version":"1"', f'"format_version":"{digit}"'.encode())
    assert read_back(newest, damaged) == 1


@pytest.mark.parametrize("layout", ["the same", "another"])
def test_a_later_format_is_refused_and_never_set_aside(ranks, usual, tmp_path, layout):
    attempt(ranks, 2, tmp_path, *usual, after={5: crash})
    newest = checkpoint_files(tmp_path)[-1]
    if layout == "another":
        save_file({}, newest, {"format_version": "2"})
    else:
        checkpoint = read_newest(newest.parent, pytest.fail)
        with mock.patch.object(checkpoints, "FORMAT_VERSION", 2):
            newest.write_bytes(b"".join(checkpoints.checkpoint_file(checkpoint)))
    before = snapshot(tmp_path)
    assert "has format 2, and this dgcn reads up to 1" in attempt(ranks, 2, tmp_path, *usual).error
    assert snapshot(tmp_path) == before


def test_a_pickle_is_never_loaded(tmp_path):
    torch.save({"epoch": 1}, tmp_path / "epoch-000000001.safetensors")
    with pytest.raises(DataError, match="is damaged"):
        read_newest(tmp_path, pytest.fail)


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(ranks, usual, unbroken, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={7: crash})
    newest = checkpoint_files(tmp_path)[-1]
    newest.write_bytes(newest.read_bytes()[:-5] + b"12345")
    damaged = newest.read_bytes()
    newest.with_suffix(".damaged").write_text("earlier")
    output = attempt(ranks, 2, tmp_path, *usual).output
    assert output.count(f"warning: checkpoint {newest} is damaged") == 1
    assert "after epoch 4" in output
    assert [newest.with_suffix(ending).read_bytes() for ending in (".damaged", ".2.damaged")] == [b"earlier", damaged]
    assert learned(tmp_path) == learned(unbroken)


def test_a_run_is_not_started_again_just_because_all_checkpoints_are_damaged(ranks, usual, tmp_path):
    attempt(ranks, 2, tmp_path, *usual, after={5: crash})
    for path in checkpoint_files(tmp_path):
        path.write_bytes(b"")
    before = snapshot(tmp_path)
    assert "there is no whole one before it" in attempt(ranks, 2, tmp_path, *usual).error
    assert snapshot(tmp_path) == before


def test_without_a_count_checkpoints_follow_the_clock(usual, tmp_path):
    now = [0.0]

    def pass_a_minute(world, state):
        now[0] += 61

    argv = [*map(str, usual[:4]), "--out", str(tmp_path)]
    with mock.patch.object(recorder, "time", mock.Mock(monotonic=lambda: now[0])):
        attempt_here(LocalCommunicator(), argv, {**dict.fromkeys(range(1, 9), pass_a_minute), 9: crash})
    assert saved_epochs(tmp_path) == [4, 7]


def spoil_weights(value, world, state):
    for parameter in state.model.parameters():
        parameter.data.fill_(value)


def spoil_optimiser(key, world, state):
    for entry in state.updater.optimizer.state.values():
        entry[key].fill_(math.inf)


@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [
        (partial(spoil_weights, math.nan), "the loss is nan at epoch 6"),
        (partial(spoil_weights, 1e30), "at epoch 6"),
        (partial(spoil_optimiser, "exp_avg"), "the weights are not finite after epoch 6"),
        (partial(spoil_optimiser, "exp_avg_sq"), "the optimiser's state is not finite after epoch 6"),
    ],
)
def test_what_is_not_finite_stops_the_run_and_is_never_saved(ranks, usual, unbroken, tmp_path, spoil, symptom):
    error = attempt(ranks, 2, tmp_path, *usual, after={5: spoil}).error
    assert f"{symptom}, so training stops; the checkpoint of epoch 4 is kept" in error
    assert saved_epochs(tmp_path) == [2, 4]
    assert not (tmp_path / "model.safetensors").exists()
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    train_on(ranks, 2, tmp_path, *usual)
    assert learned(tmp_path) == learned(unbroken)


def test_a_rate_that_diverges_stops_the_run(ranks, usual, tmp_path):
    error = attempt(ranks, 2, tmp_path, *usual, "--optimizer", "sgd", "--lr", 1e30, "--checkpoint-every", 1).error
    assert "so training stops; the checkpoint of epoch 1 is kept" in error
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint_files(tmp_path)[-1]).values())


@pytest.mark.parametrize(
    ("epoch", "lines", "victim", "kept"),
    [(4, 4.5, "metrics.jsonl", [2, 4]), (4, 9, "epoch-000000006", [2, 4]), (8, 1, "model.safetensors", [6, 8])],
)
def test_a_full_disk_loses_nothing_already_saved(ranks, usual, unbroken, tmp_path, epoch, lines, victim, kept):
    size = int(lines / 8 * (unbroken / "metrics.jsonl").stat().st_size)
    error = attempt(ranks, 2, tmp_path, *usual, after={epoch: partial(limit_files, size)}).error
    assert victim in error
    assert "what was saved before is intact" in error
    assert saved_epochs(tmp_path) == kept
    assert len(read_metrics(tmp_path)) >= epoch
    assert not list(tmp_path.rglob("*.partial"))
    train_on(ranks, 2, tmp_path, *usual)
    assert learned(tmp_path) == learned(unbroken)


def test_a_disk_that_is_full_for_a_moment_costs_no_line(ranks, usual, unbroken, tmp_path):
    limits = {4: partial(limit_files, 10), 5: partial(limit_files, None)}
    assert attempt(ranks, 2, tmp_path, *usual, after=limits).error is None
    assert learned(tmp_path) == learned(unbroken)
