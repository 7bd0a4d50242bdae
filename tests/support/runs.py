"""Runs that are disturbed on the way, and what they leave behind."""

import contextlib
import csv
import hashlib
import io
import json
import resource
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from dgcn.errors import DgcnError
from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from dgcn.predict import options, stream
from dgcn.predict.job import predict
from dgcn.train.config import parse_config
from dgcn.train.job import train
from dgcn.train.recorder import Recorder
from tests.support.commands import read_metrics


@dataclass(frozen=True)
class Ending:
    """How a command ended on one rank."""

    result: object
    error: str | None
    output: str


class Crash(Exception):
    """Stands for a kill: nothing more is saved."""


def crash(world, state):
    raise Crash


def limit_files(size, *_):
    """Until the command ends, the kernel fails every write past `size` bytes of a file, as it does on a full disk."""
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))


def ending_of(command, *args):
    output, result, error = io.StringIO(), None, None
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            result = command(*args)
        except (DgcnError, Crash) as failure:
            error = str(failure) or "crash"
        finally:
            limit_files(None)
    return Ending(result, error, output.getvalue())


def common_ending(endings):
    """Rank 0's, once all ranks are seen to have ended alike."""
    assert [ending.error for ending in endings] == [endings[0].error] * len(endings)
    return endings[0]


def attempt(ranks, size, out, *flags, after=None):
    """Train, whether or not that works. `after` maps an epoch to a `function(world, state)` that runs as it ends."""
    return common_ending(attempt_by_rank(ranks, size, out, *flags, after=after))


def attempt_by_rank(ranks, size, out, *flags, after=None):
    return ranks.run(size, attempt_here, [*map(str, flags), "--out", str(out)], after or {})


def attempt_here(world, argv, after, step_graph=None):
    epoch_done = Recorder.epoch_done

    def disturbed(recorder, line, state, *, checkpoint):
        epoch_done(recorder, line, state, checkpoint=checkpoint)
        if state.epoch in after:
            after[state.epoch](world, state)

    with mock.patch.object(Recorder, "epoch_done", disturbed):
        return ending_of(train, world, parse_config(argv), step_graph)


def predict_on(ranks, size, run, out, *flags, piece_bytes=stream.PIECE_BYTES, disk_bytes=None):
    argv = ["--run", str(run), "--out", str(out), *map(str, flags)]
    return common_ending(ranks.run(size, _predict, argv, piece_bytes, disk_bytes))


def _predict(world, argv, piece_bytes, disk_bytes):
    limit_files(disk_bytes)
    with mock.patch.object(stream, "PIECE_BYTES", piece_bytes):
        return ending_of(predict, world, options.parse_config(argv))


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save_arrays(data, path):
    np.savez(path, **{name: tensor.numpy() for name, tensor in data.items()})
    return path


def save_store(data, path, **options):
    """A directed store of a PyG `Data`, which spares each run the child process that would write one."""
    write_store(GraphRequest(str(save_arrays(data, f"{path}.npz")), directed=True, **options), path)
    return path


def read_summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def checkpoint_files(run):
    return sorted(Path(run, "checkpoints").glob("*.safetensors"))


def saved_epochs(run):
    return [int(path.stem.removeprefix("epoch-")) for path in checkpoint_files(run)]


def snapshot(run):
    """Every file's checksum, but for the lock's."""
    files = (path for path in Path(run).rglob("*") if path.is_file() and path.name != ".dgcn-lock")
    return {str(path.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def learned(run):
    """All that two runs share bit for bit if they took the same path."""
    summary = read_summary(run)
    return {
        "lines": [{name: line[name] for name in line if name != "seconds"} for line in read_metrics(run)],
        "scores": {name: summary[name] for name in summary if name.startswith(("train_", "val_", "test_", "best_"))},
        "weights": snapshot(run)["model.safetensors"],
    }
