"""The whole trainer on CUDA devices, held against the same run on the CPU."""

import json

import pytest
import torch

from dgcn.comm import LocalCommunicator
from dgcn.grid import Grid
from dgcn.partition import ensure_store
from dgcn.train.config import parse_config
from dgcn.train.schedules import make_learner
from dgcn.train.updates import Updater
from tests.support.commands import read_losses, run_module

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
several_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")

RUN = ["--graph", "synthetic", "--hidden", "32", "--layers", "3", "--epochs", "20", "--input-dropout", "0.1"]


def train(out, *flags):
    done = run_module("dgcn.train", *RUN, "--out", out, *flags)
    assert done.returncode == 0, done.stderr
    return read_losses(out), json.loads((out / "summary.json").read_text())


@pytest.fixture(scope="module")
def cpu_curve(tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu"), "--device", "cpu")[0]


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ([], 1e-4),
        (["--schedule", "classic"], 1e-4),
        (["--dtype", "bf16"], 0.05),
        (["--nproc", 4, "--grid", "2x2", "--backend", "gloo"], 1e-4),
        (["--nproc", 2, "--backend", "gloo", "--activation-bits", 8, "--reducer", "qsgd-maxnorm:bits=8"], 0.05),
        pytest.param(["--nproc", 2, "--grid", "2x1", "--backend", "nccl"], 1e-4, marks=several_gpus),
        pytest.param(["--nproc", 2, "--grid", "1x2", "--backend", "nccl"], 1e-4, marks=several_gpus),
    ],
)
def test_the_loss_curve_equals_the_cpus(tmp_path, cpu_curve, flags, tolerance):
    curve, summary = train(tmp_path, "--device", "cuda", *flags)
    assert summary["device"] == "cuda"
    assert curve == pytest.approx(cpu_curve, abs=tolerance)


def test_two_nccl_ranks_on_one_gpu_are_pointed_to_gloo(tmp_path):
    done = run_module("dgcn.train", *RUN, "--out", tmp_path, "--nproc", 2, "--gpus-per-node", 1)
    assert done.returncode != 0
    assert "gloo" in done.stderr


def test_a_step_never_waits_for_the_device():
    config = parse_config(RUN)
    grid = Grid(LocalCommunicator(torch.device("cuda", 0)))
    learner = make_learner(grid, ensure_store(config.data), config)
    updater = Updater(learner.model, grid.world, config.updates, seed=0)
    learner.begin_epoch(1)
    first = updater.step(learner.loss())
    learner.begin_epoch(2)
    updater.set_rate(0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = updater.device_step(learner.loss())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.item() < first.item()
