"""The example scripts, and the code in docs/library.md and docs/models.md."""

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from unittest import mock

import pytest

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.docs import CHECKOUT, PAGES, blocks
from tests.support.ranks import mpirun

EXAMPLE = CHECKOUT / "examples/ten_lines.py"


def run_page(world):
    printed = io.StringIO()
    with mock.patch("dgcn.api.connect", return_value=world), contextlib.redirect_stdout(printed):
        exec("\n".join(blocks(PAGES["library.md"], "python")), {"__name__": "__main__"})
    return printed.getvalue()


def run_example_alone(world):
    with mock.patch("torch.set_num_threads"), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE))
    return printed.getvalue()


@pytest.fixture(scope="module")
def result_alone(ranks):
    result = ranks.run(1, run_example_alone)[0]
    assert float(result.split()[-1]) > 0.6  # chance is 0.25
    return result


def test_the_library_page_runs_and_prints_what_it_says(ranks, result_alone):
    assert EXAMPLE.read_text().endswith(blocks(PAGES["library.md"], "python")[0])
    assert EXAMPLE.read_text().endswith(blocks(PAGES["README.md"], "python")[0])
    for printed in ranks.run(2, run_page):
        assert printed == result_alone + "".join(blocks(PAGES["library.md"], "text"))


def run_script(world, name, with_dgcn=True):
    lines = (CHECKOUT / "examples" / name).read_text().splitlines()
    lines = [line for line in lines if with_dgcn or not re.search(r"import dgcn|dgcn\.", line)]
    with mock.patch("dgcn.api.connect", return_value=world), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec("\n".join(lines), {"__name__": "__main__"})
    return [float(number) for number in re.findall(r"(?<= )\d[\d.]*", printed.getvalue())]


@pytest.mark.parametrize("name", ["node_classification.py", "link_prediction.py", "autoencoder.py", "typed_graph.py"])
def test_a_script_prints_what_it_prints_without_dgcns_lines(ranks, name):
    (expected,) = ranks.run(1, run_script, name, with_dgcn=False)
    assert expected[-1] > 0.5
    for printed in (*ranks.run(1, run_script, name), *ranks.run(3, run_script, name)):
        assert printed == pytest.approx(expected, abs=2e-4)


@pytest.mark.cluster
def test_the_example_gives_the_same_result_under_mpirun(result_alone):
    command = [*mpirun(2), sys.executable, str(EXAMPLE)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env={**os.environ, "PYTHONPATH": str(CHECKOUT)}
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"accuracy [\d.]+", done.stdout) == [result_alone.strip()] * 2


def test_the_models_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        line for block in blocks(PAGES["models.md"], "sh") for line in block.splitlines() if "--graph synthetic" in line
    ]
    assert len(lines) == 4
    for line in lines:
        assert train(LocalCommunicator(), parse_config(shlex.split(line)[2:])).summary["test_accuracy"] > 0.5
    exec("\n".join(blocks(PAGES["models.md"], "python")), {})


def test_a_grid_that_does_not_fit_is_refused():
    with mock.patch("torch.set_num_threads"), pytest.raises(dgcn.UsageError, match="needs 6 ranks"):
        dgcn.start("2x3")
