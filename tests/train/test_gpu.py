"""The whole trainer on CUDA devices: against the CPU, against itself, and its CUDA graph against the eager step."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from dgcn.comm import LocalCommunicator
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.train.stationary import StationaryLearner
from tests.summa.oracle import random_rows
from tests.support.commands import read_losses, run_module
from tests.support.graphs import Case
from tests.support.runs import attempt_here, crash, learned, read_summary, save_store

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
several_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")

GPU = torch.device("cuda", 0)
EPOCHS = 8
CASE = Case(vertices=3000, edges=60_000, features=32, classes=7, weighted=True)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    store = save_store(CASE.build().as_pyg(), tmp_path_factory.mktemp("graph") / "store")
    return f"--graph {store} --hidden 32 --layers 3 --epochs {EPOCHS} --input-dropout 0.1 --lr-schedule cosine"


def train(out, flags, device=GPU, after=None):
    """In this process, since each new one takes seconds to start CUDA."""
    return attempt_here(LocalCommunicator(device), [*flags.split(), "--out", str(out)], after or {})


@pytest.fixture(scope="module")
def cpu_curve(usual, tmp_path_factory):
    train(out := tmp_path_factory.mktemp("cpu"), usual, torch.device("cpu"))
    return read_losses(out)


@pytest.mark.parametrize("kernel", ["torch", "triton"])
@pytest.mark.parametrize(("flags", "tolerance"), [("", 1e-4), ("--schedule classic", 1e-4), ("--dtype bf16", 0.05)])
def test_the_loss_curve_equals_the_cpus(usual, tmp_path, cpu_curve, kernel, flags, tolerance):
    summary = train(tmp_path, f"{usual} --kernel {kernel} {flags}").result.summary
    assert (summary["device"], summary["kernel"]) == (GPU.type, kernel)
    assert read_losses(tmp_path) == pytest.approx(cpu_curve, abs=tolerance)


@pytest.mark.parametrize(
    "model",
    [
        "gat --attention-dropout 0.2",
        "gatv2 --edge-dropout 0.2",
        "transformer",
        "sage --aggr max",
        "gcn --edge-dropout 0.2",
        "gcn --task link --embedding-dim 8 --loss bpr --optimizer sgd",
        "gcn --task link --decoder mlp --batch-size 2000 --metric recall@5 --optimizer sgd",
    ],
)
def test_attention_maxima_edge_dropout_and_links_give_the_cpus_curve(usual, tmp_path, caplog, model):
    train(tmp_path / "cpu", flags := f"{usual} --model {model}", torch.device("cpu"))
    for kernel in ("torch", "triton"):
        assert train(tmp_path / kernel, f"{flags} --kernel {kernel}").result.summary["kernel"] == kernel
        assert read_losses(tmp_path / kernel) == pytest.approx(read_losses(tmp_path / "cpu"), abs=1e-4)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--dtype bf16",
        "--model sage --norm batch --optimizer sgd --momentum 0.9",
        "--model gcn2 --norm layer --recompute --class-weights balanced",
        "--model gatv2 --attention-dropout 0.2",
    ],
)
def test_triton_runs_are_bitwise_equal_whether_replayed_or_eager(usual, tmp_path, flags):
    for name, more, replays in (("first", "", EPOCHS - 1), ("again", "", EPOCHS - 1), ("eager", "--no-cuda-graph", 0)):
        summary = train(tmp_path / name, f"{usual} --kernel triton {flags} {more}").result.summary
        assert (summary["kernel"], summary["replayed_epochs"]) == ("triton", replays), summary["replay_obstacle"]
    assert learned(tmp_path / "first") == learned(tmp_path / "again") == learned(tmp_path / "eager")


def test_the_torch_kernel_is_replayed_too(usual, tmp_path):
    """cuSPARSE does not promise the same bits."""
    summary = train(tmp_path / "replayed", f"{usual} --kernel torch").result.summary
    assert summary["replayed_epochs"] == EPOCHS - 1, summary["replay_obstacle"]
    train(tmp_path / "eager", f"{usual} --kernel torch --no-cuda-graph")
    assert read_losses(tmp_path / "replayed") == pytest.approx(read_losses(tmp_path / "eager"), abs=1e-5)


def test_a_replayed_run_resumes_bit_for_bit(usual, tmp_path):
    flags = f"{usual} --kernel triton --checkpoint-every 2"
    train(tmp_path / "whole", flags)
    assert train(tmp_path / "broken", flags, after={5: crash}).error == "crash"
    assert train(tmp_path / "broken", "--resume").result.summary["replayed_epochs"] == EPOCHS - 5
    assert learned(tmp_path / "broken") == learned(tmp_path / "whole")


def train_with_a_wait(out, flags, wait):
    loss = StationaryLearner.loss

    def waiting(learner):
        share = loss(learner)
        share.item() if wait == "item" else torch.cuda.synchronize()
        return share

    with mock.patch.object(StationaryLearner, "loss", waiting):
        output = train(out, flags).output
    gc.collect()
    torch.cuda.empty_cache()  # it raises while the allocator takes a recording to be under way
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    return output


@pytest.mark.parametrize("wait", ["item", "synchronize"])
def test_a_run_survives_a_recording_that_fails(usual, tmp_path, wait):
    """torch refuses the first wait, and CUDA the second, which may leave the process's random generator unusable."""
    flags = f"{usual} --kernel triton"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        output = process.submit(train_with_a_wait, tmp_path / "failed", flags, wait).result(120)
    assert "training goes on without a CUDA graph" in output
    train(tmp_path / "eager", f"{flags} --no-cuda-graph")
    assert learned(tmp_path / "failed") == learned(tmp_path / "eager")


def test_sums_over_entries_have_the_cpus_bits():
    sums = []
    for device in (torch.device("cpu"), GPU):
        entries = LocalGraph(Grid(LocalCommunicator(device)), CASE.source(), kernel="torch").adj_t.entries()
        messages = random_rows(CASE, 9, 0).to(device)[entries.origins[0]]
        sums.append(entries.destinations.reduce(messages, "sum").cpu())
    assert torch.equal(*sums)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--nproc 4 --grid 2x2 --backend gloo --kernel triton", 1e-4),
        ("--nproc 2 --backend gloo --activation-bits 8 --reducer qsgd-maxnorm:bits=8", 0.05),
        pytest.param("--nproc 2 --grid 2x1 --backend nccl", 1e-4, marks=several_gpus),
        pytest.param("--nproc 2 --grid 1x2 --backend nccl", 1e-4, marks=several_gpus),
    ],
)
def test_the_command_gives_the_cpus_curve_on_a_grid(usual, tmp_path, cpu_curve, flags, tolerance):
    done = run_module("dgcn.train", *f"{usual} --device {GPU.type} {flags}".split(), "--out", tmp_path)
    assert done.returncode == 0 and "kernel is not used" not in done.stderr, done.stderr
    assert read_summary(tmp_path)["device"] == GPU.type
    assert read_losses(tmp_path) == pytest.approx(cpu_curve, abs=tolerance)


def test_two_nccl_ranks_on_one_gpu_are_pointed_to_gloo(usual, tmp_path):
    done = run_module("dgcn.train", *usual.split(), "--out", tmp_path, "--nproc", 2, "--gpus-per-node", 1)
    assert done.returncode != 0
    assert "gloo" in done.stderr
