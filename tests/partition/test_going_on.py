"""A store that is written by several threads, or by several processes in turn, has the same bytes."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from dgcn.partition import GraphRequest, build, journal, open_store, spill
from dgcn.partition.__main__ import main
from dgcn.partition.progress import Progress
from tests.partition.helpers import table

STEPS = [
    "reading the edges",
    "merging the edges",
    "ordering the vertices",
    "writing the features",
    "ordering the edges",
    "writing the edges",
]
KINDS = {
    "mirrored": {},
    "weighted and directed": {"weight_column": "2", "duplicates": "sum", "directed": True},
    "links": {"task": "link"},
}


@pytest.fixture
def files(folder):
    random = np.random.default_rng(1)
    rows = np.column_stack([random.integers(0, 300, (2, 2500)).T ** 2 // 300, random.integers(1, 99, 2500)])
    features = np.column_stack([random.random((300, 20)), np.arange(300)])  # The last one earns a warning.
    return {"edges": str(folder.file(table(rows))), "features": str(folder.file(features)), "id_base": 0}


def at_once(folder, **flags):
    return build.write_store(GraphRequest(**flags), folder.path / flags.get("memory", "whole"))


def interrupted(request, path, monkeypatch, commits):
    """Ends as the step after so many is about to be recorded, so all of that step's files lie around."""
    commit, left = journal.Journal._commit, iter(range(commits))

    def commit_or_stop(self):
        if next(left, None) is None:
            raise KeyboardInterrupt
        commit(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="the same command goes on"):
        patch.setattr(journal.Journal, "_commit", commit_or_stop)
        build.write_store(request, path)
    assert not path.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_threads_change_no_byte(folder, files, monkeypatch, kind):
    alone = at_once(folder, **files, **KINDS[kind])
    monkeypatch.setattr(spill, "_LEAST_BYTES_PER_THREAD", 1)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 4)
    assert at_once(folder, **files, **KINDS[kind], memory="64K").manifest == alone.manifest


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("done", range(1, len(STEPS)))
def test_a_store_goes_on_from_its_last_step(folder, files, monkeypatch, capsys, kind, done):
    whole, path = at_once(folder, **files, **KINDS[kind]), folder.path / "out"
    interrupted(GraphRequest(**files, **KINDS[kind], memory="64K"), path, monkeypatch, done)
    monkeypatch.setattr(build, "list_edges", pytest.fail)
    store = build.write_store(GraphRequest(**files, **KINDS[kind], memory="96K"), path, progress=Progress(True))
    assert f"going on with the unfinished store, after {STEPS[done - 1]}" in capsys.readouterr().err
    assert store.manifest == whole.manifest and whole.warnings
    store.verify()
    assert not list(folder.path.glob(".out*"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("change", ["flags", "source", "journal", "spool", "lost spool", "array"])
def test_work_that_cannot_be_trusted_is_done_again(folder, files, monkeypatch, capsys, change):
    path, staging = folder.path / "out", folder.path / ".out.partial"
    interrupted(GraphRequest(**files, memory="64K"), path, monkeypatch, 4)
    if change == "flags":
        files["directed"] = True
    elif change == "source":
        with open(files["edges"], "a") as edges:
            edges.write("1,299,1\n")
    elif change in ("spool", "lost spool"):
        for file in (file for file in (staging / "steps").iterdir() if file.suffix != ".json" and file.stat().st_size):
            flip_a_bit(file) if change == "spool" else file.write_bytes(b"")
    else:
        flip_a_bit(staging / ("new/features.npy" if change == "array" else "steps/journal.json"))
    store = build.write_store(GraphRequest(**files, memory="64K"), path, progress=Progress(True))
    assert "starting afresh" in capsys.readouterr().err
    assert store.manifest == at_once(folder, **files).manifest


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_goes_on_after_a_signal(folder, files, capsys, number):
    out = folder.path / "out"
    command = ["--edges", files["edges"], "--memory", "64K", "--out", str(out)]
    script = (
        "import os, sys; from dgcn.partition import __main__ as cli, build;"
        f"build._ordered = lambda *_: os.kill(os.getpid(), {number}); sys.exit(cli.main(sys.argv[1:]))"
    )
    ended = subprocess.run([sys.executable, "-c", script, *command], timeout=120, capture_output=True, text=True)
    assert ended.returncode == -9 or f"goes on from what is kept in {folder.path}/.out.partial" in ended.stderr
    assert main(command) == 0 and "after merging the edges" in capsys.readouterr().err
    assert open_store(out).digests == at_once(folder, edges=files["edges"]).digests
