"""The benchmark against the peers writes the manual's tables, and the script for a GPU runs it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from scripts.bench.pages import write_rows
from scripts.bench.peers import loss_error, reason_to_stop
from scripts.bench.standin import sample_edges, sample_edges_on
from tests.support.commands import run_module
from tests.support.docs import CHECKOUT, PAGES

PAGE = "| Other | A |\n|---|---|\n| b | 0 |\n\n| Case | A |\n|---|---|\n| a | 1 |\n| b | 2 |\n| c | 3 |\n\nText.\n"


def test_rows_replace_their_namesakes_in_one_table(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    write_rows(page, ["Case", "A"], [["d", 9], ["b", 7]])
    assert page.read_text() == PAGE.replace("| b | 2 |\n| c | 3 |", "| b | 7 |\n| c | 3 |\n| d | 9 |")


def test_a_page_is_refused_before_measuring_if_its_tables_have_other_peers(tmp_path):
    page = shutil.copy(PAGES["performance.md"], tmp_path)
    finished = run_module("scripts.bench.peers", "--data", tmp_path / "data", "--peers", "DGL", "--write", page)
    assert "has no table with the header | Seconds per epoch, layers × width | DGL | dgcn |" in finished.stderr
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("seconds", "gib", "reason"), [(0.2, 100, "no 2 epochs in 0.2 s"), (30, 0.001, "over 0.001 GiB")]
)
def test_a_peer_is_stopped_at_its_limits(seconds, gib, reason):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as worker:
        try:
            assert reason_to_stop(worker, seconds, gib) == reason
        finally:
            worker.kill()


@pytest.mark.parametrize("second", [2.001, float("nan")])
def test_other_losses_end_the_benchmark(second):
    assert loss_error("PyG", [1.0, 2.0001], [1.0, 2.0, 3.0]) == pytest.approx(5e-5)
    with pytest.raises(SystemExit, match="the losses of PyG"):
        loss_error("PyG", [1.0, second], [1.0, 2.0, 3.0])


def test_a_device_draws_a_graph_of_the_same_kind():
    labels, shares = np.arange(2000) // 400, []
    host, device = (
        sample(*where, labels, 40_000, 0.7, np.random.default_rng(0))
        for sample, *where in ((sample_edges,), (sample_edges_on, "cpu"))
    )
    for matrix, order in (host, device):
        assert matrix.has_canonical_format and (matrix != matrix.T).nnz == 0 and not matrix.diagonal().any()
        rows, columns = (labels[order][ends] for ends in matrix.nonzero())
        shares.append([matrix.nnz, np.mean(rows == columns), np.diff(matrix.indptr).std()])
    assert shares[1] == pytest.approx(shares[0], rel=0.1)


def test_the_script_for_a_gpu_runs_dry(tmp_path):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command, environment["PYTHON"] = [CHECKOUT / "scripts/gpu.sh", "--dry", tmp_path], sys.executable
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=560)
    assert done.returncode == 0, done.stdout + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    figures = (tmp_path / "figures.md").read_text()
    assert all(f"| {part} | passed |" in figures for part in ("tests", "store-reddit-16", "peers-reddit-16", "kernels"))
    assert "| PyG, torch CSR | Hand-tuned torch | dgcn, torch | dgcn, triton |" in figures
    assert "Every peer's losses agree" in figures and "| the device is not a GPU | yes |" in figures
