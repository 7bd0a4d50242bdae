"""Whole runs whose step is recorded and replayed, with a stand-in for the CUDA graph, against eager runs."""

import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from dgcn.comm import LocalCommunicator
from dgcn.kernels import KeyStream
from dgcn.train import updates
from dgcn.train.cuda_graph import CudaGraph
from dgcn.train.stationary import StationaryLearner
from tests.support.graphs import Case
from tests.support.runs import attempt_here, crash, learned, read_summary, save_store, snapshot
from tests.support.step_graph import CpuGraph

EPOCHS = 5


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    data = Case(vertices=90, edges=300, weighted=True, train_share=0.1).build().as_pyg()
    store = save_store(data, tmp_path_factory.mktemp("graph") / "store")
    return f"--graph {store} --kernel torch --hidden 8 --epochs {EPOCHS} --lr-schedule cosine --checkpoint-every 2"


def run(out, flags, graph=None, after=None, world=None):
    return attempt_here(world or LocalCommunicator(), [*flags.split(), "--out", str(out)], after or {}, graph)


def left_behind(out):
    checkpoints = {name: checksum for name, checksum in snapshot(out).items() if name.startswith("checkpoints")}
    assert checkpoints
    return learned(out), checkpoints, read_summary(out)["reducer"]


@pytest.fixture(scope="module")
def eager(usual, tmp_path_factory):
    out = tmp_path_factory.mktemp("eager")
    run(out, usual)
    assert read_summary(out)["replayed_epochs"] == 0
    return left_behind(out)


@pytest.mark.parametrize(
    "flags",
    [
        "--input-dropout 0.2 --layers 3 --weight-decay 0.01",
        "--model sage --norm batch --optimizer sgd --momentum 0.9",
        "--model gcn2 --layers 4 --norm batch --recompute",
        "--model gin --norm layer --residual --class-weights balanced",
        "--model appnp --hops 2 --dtype bf16 --eval-every 2",
        "--model gat --heads 2 --attention-dropout 0.3",
    ],
)
def test_a_replayed_run_equals_the_eager_one_bit_for_bit(usual, tmp_path, flags):
    run(tmp_path / "eager", f"{usual} {flags}")
    ending = run(tmp_path / "replayed", f"{usual} {flags}", graph := CpuGraph())
    summary = ending.result.summary
    assert (summary["replayed_epochs"], summary["replay_obstacle"]) == (EPOCHS - 1, None)
    assert "as a CUDA graph" in ending.output and graph.recording is None
    assert left_behind(tmp_path / "replayed") == left_behind(tmp_path / "eager")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process either compiles Triton or interprets it")
def test_triton_s_launches_are_replayed_with_new_keys(usual, tmp_path):
    pytest.importorskip("triton")
    flags = f"{usual} --kernel triton --input-dropout 0.2 --epochs 3 --eval-every 2"
    with mock.patch("dgcn.kernels.factory.first_difference", return_value=None):  # it takes seconds here
        run(tmp_path / "eager", flags)
        summary = run(tmp_path / "replayed", flags, CpuGraph()).result.summary
    assert (summary["kernel"], summary["replayed_epochs"], summary["replay_obstacle"]) == ("triton", 2, None)
    assert left_behind(tmp_path / "replayed") == left_behind(tmp_path / "eager")


def test_a_replayed_run_resumes(usual, eager, tmp_path):
    assert run(tmp_path, usual, CpuGraph(), after={3: crash}).error == "crash"
    assert run(tmp_path, "--resume", CpuGraph()).result.summary["replayed_epochs"] == EPOCHS - 3
    assert left_behind(tmp_path) == eager


def test_each_of_several_runs_has_its_own_recording(usual, eager, tmp_path):
    assert run(tmp_path, f"{usual} --runs 2", CpuGraph()).result.summary["replayed_epochs"] == 2 * (EPOCHS - 1)
    assert left_behind(tmp_path) == eager


class Full(CpuGraph):
    def has_room(self):
        return False


@pytest.mark.parametrize(
    ("flags", "graph", "cause"),
    [
        ("--no-cuda-graph", CpuGraph, "--no-cuda-graph"),
        ("--schedule classic", CpuGraph, "classic"),
        ("--edge-dropout 0.1", CpuGraph, "--edge-dropout"),
        ("--timing", CpuGraph, "--timing"),
        ("--reducer topk:k=2", CpuGraph, "reduction"),
        ("--double-buffer", CpuGraph, "reduction"),
        ("--time-reduction-every 2", CpuGraph, "reduction"),
        ("", Full, "memory"),
    ],
)
def test_a_step_that_is_ruled_out_stays_eager_without_a_warning(usual, tmp_path, flags, graph, cause):
    ending = run(tmp_path, f"{usual} --epochs 2 {flags}", graph())
    assert ending.result.summary["replayed_epochs"] == 0 and cause in ending.result.summary["replay_obstacle"]
    assert "CUDA graph" not in ending.output


def obstacle_on_a_grid(world, out, flags):
    return run(out, flags, CpuGraph(), world=world).result.summary["replay_obstacle"]


def test_all_ranks_of_a_grid_stay_eager(ranks, usual, tmp_path):
    (cause,) = set(ranks.run(2, obstacle_on_a_grid, tmp_path, f"{usual} --epochs 2"))
    assert "no deadline" in cause


def frozen_keys():
    """As if a key were passed to a kernel by value."""
    return mock.patch.object(KeyStream, "draw", _draw_by_value)


def _draw_by_value(keys):
    epoch, index = keys.position
    keys.position = epoch, index + 1
    return torch.full((), keys._key(epoch, index))


def frozen_rate():
    set_rate = updates.Updater.set_rate

    def by_value(updater, rate):
        set_rate(updater, rate)
        for group in updater.optimizer.param_groups if hasattr(updater, "optimizer") else ():
            group["lr"] = rate

    return mock.patch.object(updates.Updater, "set_rate", by_value)


def wait_after_the_update():
    step = updates._Adam._step
    return mock.patch.object(updates._Adam, "_step", lambda *args: (step(*args), torch.ones(()).item()))


def failing_replay():
    replay = CpuGraph.replay

    def spoil(graph):
        replay(graph)
        raise RuntimeError("CUDA error: no luck\nadvice on debugging")

    return mock.patch.object(CpuGraph, "replay", spoil)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (frozen_keys, "a replay differs from the eager step"),
        (frozen_rate, "a replay differs from the eager step"),
        (wait_after_the_update, "waits for the device)"),
        (failing_replay, "(RuntimeError: CUDA error: no luck)"),
    ],
)
def test_a_recording_that_fails_its_trial_costs_only_a_warning(usual, eager, tmp_path, fault, cause):
    with fault():
        ending = run(tmp_path, usual, graph := CpuGraph())
    assert ending.output.count(f"{cause}, so training goes on without a CUDA graph") == 1
    assert ending.result.summary["replayed_epochs"] == 0 and graph.recording is None
    assert left_behind(tmp_path) == eager


class Unsteady(CpuGraph):
    """Its losses vary in their last bits, as those of cuSPARSE may."""

    def __init__(self):
        super().__init__()
        self._errors = iter([1e-6, -1e-6])

    def warm_up(self, step):
        return step() + next(self._errors)


def test_a_replay_need_be_no_steadier_than_the_eager_step(usual, tmp_path):
    assert run(tmp_path / "sound", usual, Unsteady()).result.summary["replayed_epochs"] == EPOCHS - 1
    with frozen_keys():
        assert run(tmp_path / "frozen", usual, Unsteady()).result.summary["replayed_epochs"] == 0


def test_a_diverging_run_is_not_blamed_on_the_recording(usual, tmp_path):
    ending = run(tmp_path, f"{usual} --optimizer sgd --lr 1e30", CpuGraph())
    assert "lower --lr" in ending.error and "CUDA graph" not in ending.output


@pytest.mark.parametrize("flags", ["--layers 3", "--model gcn2 --layers 4 --norm batch --recompute"])
def test_no_step_s_autograd_nodes_outlive_it(usual, tmp_path, flags):
    """A parameter's node remembers its stream, and one left from the default stream would spoil the recording."""
    loss, stale = StationaryLearner.loss, []

    def marked(learner):
        nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in learner.model.parameters()]
        stale.extend(bool(node.metadata) for node in nodes)
        for node in nodes:
            node.metadata["used"] = True
        return loss(learner)

    gc.disable()
    try:
        with mock.patch.object(StationaryLearner, "loss", marked):
            assert run(tmp_path, f"{usual} --epochs 2 {flags}").error is None
    finally:
        gc.enable()
    assert stale and not any(stale)


@contextmanager
def mock_cuda():
    """Notes the calls to `torch.cuda`, and checks them against the signatures of this torch."""
    cuda = mock.MagicMock()
    for name in ("stream", "synchronize", "empty_cache", "graph_pool_handle", "set_sync_debug_mode"):
        cuda.attach_mock(mock.create_autospec(getattr(torch.cuda, name), return_value=mock.MagicMock()), name)
    cuda.stream.return_value.__exit__.return_value = False
    cuda.CUDAGraph.return_value = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    with (
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(torch._C, "_cuda_endAllocateToPool", cuda.end_pool, create=True),
    ):
        yield cuda


@pytest.mark.parametrize("failing", ["step", "capture_end", "both"])
def test_a_failed_capture_leaves_torch_as_it_was(failing):
    with mock_cuda() as cuda:
        recorded = cuda.CUDAGraph.return_value
        step = mock.Mock(side_effect=None if failing == "capture_end" else RuntimeError("spoilt"))
        recorded.capture_end.side_effect = None if failing == "step" else RuntimeError("spoilt")
        cuda.end_pool.side_effect = RuntimeError("not currently recording")
        with pytest.raises(RuntimeError, match="spoilt"):
            CudaGraph(torch.device("cuda", 0)).capture(step)
    recorded.capture_end.assert_called_once()
    cuda.stream.return_value.__exit__.assert_called_once()
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode.return_value)
    cuda.end_pool.assert_called_once_with(cuda.Stream().device_index, cuda.graph_pool_handle.return_value)
