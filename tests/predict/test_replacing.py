"""Without --overwrite, predictions replace only earlier predictions that nobody has changed."""

import errno
from unittest import mock

import numpy as np
import pytest

from dgcn._util.outputs import refuse_to_replace, writing
from dgcn.errors import UsageError
from tests.support.commands import train_on
from tests.support.files import mode_of, require_attributes
from tests.support.graphs import Case
from tests.support.runs import predict_on, save_store, snapshot


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_on(ranks, 1, folder / "run", "--graph", save_store(Case().build().as_pyg(), folder / "graph"), "--epochs", 1)
    return folder / "run"


def assert_refused(ranks, run, out, cause):
    before = snapshot(out.parent)
    assert cause in predict_on(ranks, 2, run, out).error
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.npy", "out.ids.npy"])
def test_own_output_is_replaced_with_its_mode_until_it_is_changed(ranks, run, tmp_path, name):
    require_attributes(tmp_path)
    path, out = tmp_path / name, tmp_path / name.replace(".ids", "")
    assert predict_on(ranks, 1, run, out, "--output", "embeddings").error is None
    path.chmod(0o600)
    assert predict_on(ranks, 1, run, out).error is None
    assert mode_of(path) == 0o600
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert_refused(ranks, run, out, f"{path} exists and has changed since dgcn wrote it; add --overwrite")
    assert predict_on(ranks, 1, run, out, "--overwrite").error is None


def test_a_table_that_looks_like_predictions_is_kept(ranks, run, tmp_path):
    (tmp_path / "out.csv").write_text("id,prediction\n1,2\n")
    assert_refused(ranks, run, tmp_path / "out.csv", "out.csv exists and is not marked as dgcn's predictions")


@pytest.mark.parametrize("names", [["out.ids.npy"], ["out.npy", "out.ids.npy"]])
def test_a_user_s_arrays_are_kept(ranks, run, tmp_path, names):
    for name in names:
        np.save(tmp_path / name, np.arange(3))
    assert_refused(ranks, run, tmp_path / "out.npy", f"{names[0]} exists and is not marked")


def test_earlier_output_that_is_now_an_input_is_kept(ranks, run, tmp_path):
    out = tmp_path / "out.npy"
    predict_on(ranks, 1, run, out, "--output", "embeddings")
    assert "is an input of this command" in predict_on(ranks, 2, run, out, "--features", out, "--overwrite").error


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(UsageError, match="b exists"), writing({tmp_path / name: name for name in "ab"}, False):
        (tmp_path / "b").write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_without_extended_attributes_files_are_written_but_not_replaced_unasked(tmp_path):
    outputs = {tmp_path / "out": "predictions"}
    with (
        mock.patch("os.setxattr", side_effect=OSError(errno.ENOTSUP, "no"), create=True),
        writing(outputs, False) as files,
    ):
        files[0].write(b"1")
    with pytest.raises(UsageError, match="add --overwrite"):
        refuse_to_replace(outputs, False)
