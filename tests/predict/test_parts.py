"""Output that no single rank, and no padded array, has to carry."""

import os
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest

from dgcn.comm import LocalCommunicator
from dgcn.errors import UsageError
from dgcn.predict import parts, writers
from dgcn.predict.job import predict
from dgcn.predict.options import parse_config
from tests.support.commands import train_on
from tests.support.files import mode_of, require_attributes
from tests.support.runs import ending_of, predict_on, snapshot

IDS = ["x" * 500, *(f"v{number}" for number in range(1, 41))]


@pytest.fixture(scope="module")
def runs(ranks, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    ends = random.choice(IDS, (2, 150))
    pyarrow.parquet.write_table(pyarrow.table({"source": ends[0], "target": ends[1]}), folder / "edges.parquet")
    vertices = {"id": IDS, "size": random.random(41), "label": random.choice(["a", "b", "c" * 99], 41)}
    pyarrow.parquet.write_table(pyarrow.table(vertices), folder / "vertices.parquet")
    flags = ["--edges", folder / "edges.parquet", "--features", folder / "vertices.parquet", "--epochs", 1]
    train_on(ranks, 1, folder / "gat", *flags, "--model", "gat", "--hidden", 8)
    train_on(ranks, 1, folder / "link", *flags[:2], "--epochs", 1, "--task", "link", "--hidden", 8)
    return folder


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ("gat", ["--output", "probabilities", "--with-labels"]),
        ("gat", ["--output", "attention"]),
        ("link", ["--top-k", 2]),
    ],
)
def test_the_parts_in_turn_are_the_single_file(ranks, runs, tmp_path, run, flags):
    one, folder = tmp_path / "one.parquet", tmp_path / "parts.parquet"
    assert predict_on(ranks, 3, runs / run, one, *flags).error is None
    assert f"{folder}: " in predict_on(ranks, 3, runs / run, folder, *flags, "--parts", piece_bytes=500).output
    assert pyarrow.parquet.read_table(folder).equals(pyarrow.parquet.read_table(one))
    sizes = [pyarrow.parquet.read_metadata(folder / f"part-0000{rank}.parquet").num_rows for rank in range(3)]
    assert min(sizes) > sum(sizes) / 5 and sorted(os.listdir(tmp_path)) == [one.name, folder.name]


def test_only_unchanged_parts_are_replaced_and_all_of_them(ranks, runs, tmp_path):
    require_attributes(tmp_path)
    out = tmp_path / "out.parquet"

    def error(size, *flags, **options):
        before, ending = snapshot(tmp_path), predict_on(ranks, size, runs / "gat", out, "--parts", *flags, **options)
        assert ending.error is None or (snapshot(tmp_path) == before and os.listdir(tmp_path) == [out.name])
        return ending.error

    assert error(4) is None
    out.chmod(0o750)
    assert error(2) is None and len(os.listdir(out)) == 2 and mode_of(out) == 0o750
    assert "cannot write" in error(2, disk_bytes=100)
    assert "holds an input" in error(2, "--features", out / "part-00000.parquet", "--overwrite")
    (out / "part-00001.parquet").write_text("mine")
    assert "part-00001.parquet exists and has changed" in error(3)
    (out / "notes.txt").touch()
    assert f"would delete {out / 'notes.txt'}" in error(2, "--overwrite")
    (out / "notes.txt").unlink()
    assert error(1, "--overwrite") is None and os.listdir(out) == ["part-00000.parquet"]


def _predict_with_a_blind_rank(world, argv):
    is_dir = parts.Path.is_dir
    with mock.patch.object(
        parts.Path, "is_dir", lambda path: is_dir(path) and not (world.rank and "partial" in path.name)
    ):
        return ending_of(predict, world, parse_config(argv)).error


def test_ranks_that_share_no_folder_are_refused(ranks, runs, tmp_path):
    argv = ["--run", str(runs / "gat"), "--out", str(tmp_path / "out.parquet"), "--parts"]
    assert all("rank 1 cannot see" in error for error in ranks.run(2, _predict_with_a_blind_rank, argv))
    assert not os.listdir(tmp_path)
    with pytest.raises(UsageError, match=r"--parts needs an --out that ends in \.parquet"):
        parse_config([*argv, "--out", "out.csv"])


def test_one_long_id_or_name_pads_no_others(runs, tmp_path, monkeypatch):
    require_attributes(tmp_path)

    def attempt(*flags):
        argv = ["--run", str(runs / "gat"), "--out", str(tmp_path / "out.npy"), *flags]
        return ending_of(predict, LocalCommunicator(), parse_config(argv))

    attempt("--output", "embeddings")
    ids, embeddings = np.load(tmp_path / "out.ids.npy").tolist(), np.load(tmp_path / "out.npy")
    with monkeypatch.context() as patch:
        patch.setattr(writers, "_HARMLESS_BYTES", 1000)
        assert "the ids are in Parquet" in attempt("--output", "embeddings").output
        assert sorted(os.listdir(tmp_path)) == ["out.ids.parquet", "out.npy"]
        assert pyarrow.parquet.read_table(tmp_path / "out.ids.parquet")["id"].to_pylist() == ids == [*IDS[1:], IDS[0]]
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), embeddings)
        assert "would pad every class name to the longest, of 99" in attempt().error
    assert attempt().error is None and sorted(os.listdir(tmp_path)) == ["out.ids.npy", "out.npy"]
