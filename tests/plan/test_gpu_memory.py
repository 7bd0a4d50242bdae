"""Running out of a GPU's memory, and the doctor's report on a GPU. Without one, torch's answers are imitated."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dgcn.comm import LocalCommunicator
from dgcn.cost.prediction import predict
from dgcn.cost.random_graph import RandomGraph
from dgcn.cost.shortage import advise_on_shortage
from dgcn.doctor.examination import examine
from dgcn.errors import CommunicationError
from dgcn.launch.failure import describe
from dgcn.layout import GridShape
from dgcn.plan.flags import PUBLISHED
from dgcn.predict import job as prediction
from dgcn.predict import options as prediction_options
from dgcn.runs.workload import workload_of
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import train_on

GIB = 2**30
RUN = ["--graph", "synthetic", "--hidden", "8", "--epochs", "2"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def papers(**flags):
    sizes, flags = PUBLISHED["ogbn-papers100M"], {"layers": 3, "device": "cuda"} | flags
    return RandomGraph(sizes, workload_of(flags, sizes.features, sizes.classes))


def device_bytes(statistics, grid):
    return predict(statistics, GridShape.parse(grid)).peak_device_memory_bytes


@pytest.mark.parametrize("room", [20 * GIB, 79 * GIB])
def test_the_advised_grid_is_the_first_that_the_model_says_would_fit(room):
    statistics = papers()
    advice = advise_on_shortage(statistics, GridShape(1, 2), room, room + GIB)
    ranks, grid = re.fullmatch(
        r"grid 1x2 needs a predicted .*; (\d+) GPUs with --grid (\S+) should .*", advice
    ).groups()
    assert device_bytes(statistics, grid) < room + 2 * GIB
    assert all(device_bytes(statistics, str(shape)) > room for shape in GridShape.all_for(int(ranks) // 2))


def test_a_shortage_that_the_model_did_not_foresee_corrects_it():
    statistics = papers()
    assert device_bytes(statistics, "8x8") < 79 * GIB
    advice = advise_on_shortage(statistics, GridShape(8, 8), 79 * GIB, 400 * GIB)
    assert advice.startswith("grid 8x8 needs at least 402 GiB a GPU, and 80.9 GiB is available; ")
    assert int(re.search(r"; ([\d,]+) GPUs", advice)[1].replace(",", "")) > 64 * 4
    assert "no grid of up to 128 GPUs" in advise_on_shortage(papers(hidden=10**5), GridShape(1, 1), 79 * GIB, 80 * GIB)


def test_a_gpu_holds_the_graph_and_more_to_train_than_to_predict():
    sizes = PUBLISHED["Reddit"]
    inference, training = (
        device_bytes(RandomGraph(sizes, workload_of({"device": "cuda"}, 602, 41, training=training)), "1x1")
        for training in (False, True)
    )
    assert 4 * (sizes.entries + sizes.vertices * sizes.features) < inference < training


def imaginary_gpu():
    """Another process has most of it."""
    properties = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, uuid="x")
    return mock.patch.multiple(
        torch.cuda,
        mem_get_info=lambda device: (1 * GIB, 80 * GIB),
        memory_reserved=lambda device: 9 * GIB,
        memory_allocated=lambda device: 8 * GIB,
        get_per_process_memory_fraction=lambda device: 1.0,
        get_device_properties=lambda device: properties,
        set_device=lambda device: None,
    )


def run_out(world, target, argv):
    """The last rank's allocation fails in `target`, and the others lose it there. Returns what each would print."""
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 6.00 GiB. GPU 0 has a total capacity of")
    fault = error if world.rank == world.size - 1 else CommunicationError("a peer has gone")
    patch = mock.patch(target, side_effect=lambda *args: fail_once())

    def fail_once():
        patch.stop()  # the cost model runs the same code
        raise fault

    patch.start()
    with imaginary_gpu(), pytest.raises(Exception) as raised:
        if "--run" in argv:
            prediction.predict(world, prediction_options.parse_config(argv))
        else:
            train(world, parse_config(argv))
    return describe(raised.value, f"rank {world.rank}").text


@pytest.mark.parametrize("target", ["dgcn.summa.adjacency.deliver_block", "dgcn.train.updates.Updater.step"])
def test_training_names_the_need_and_a_grid(ranks, tmp_path, target):
    peer, text = ranks.run(2, run_out, target, [*RUN, "--grid", "2x1", "--quiet", "--out", str(tmp_path)])
    assert peer == "error: a peer has gone"
    need = r"grid 2x1 needs at least 15.1 GiB a GPU, and 11.1 GiB is available"
    assert re.fullmatch(rf"error: rank 1: out of GPU memory during [\w -]+: {need}; 4 GPUs with --grid \dx\d .*", text)


def test_prediction_names_the_need_and_a_grid(ranks, tmp_path):
    train_on(ranks, 1, tmp_path / "run", *RUN)
    argv = ["--run", str(tmp_path / "run"), "--out", str(tmp_path / "out.csv"), "--quiet"]
    text = ranks.run(2, run_out, "dgcn.summa.plan.Plan.run", argv)[1]
    assert re.fullmatch(r"error: rank 1: out of GPU memory during .*needs at least 15.1 GiB.* --grid \dx\d .*", text)
    assert not (tmp_path / "out.csv").exists()


def test_what_the_cost_model_cannot_explain_keeps_torchs_words(ranks, tmp_path):
    argv = [*RUN, "--schedule", "classic", "--quiet", "--out", str(tmp_path)]
    (text,) = ranks.run(1, run_out, "dgcn.train.updates.Updater.step", argv)
    assert text.startswith("error: rank 0: out of memory (CUDA out of memory. Tried to allocate 6.00 GiB.")


def with_little_memory(world, argv):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
    try:
        train(LocalCommunicator(torch.device("cuda", 0)), parse_config(argv))
    except Exception as error:
        return describe(error).text
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@needs_gpu
def test_a_real_shortage(ranks, tmp_path):
    (text,) = ranks.run(1, with_little_memory, ["--graph", "synthetic", "--hidden", "200000", "--out", str(tmp_path)])
    assert re.fullmatch(r"error: out of GPU memory during .*: grid 1x1 needs .* is available; .*", text)


def test_the_doctor_shows_the_gpu_its_libraries_and_tritons_check():
    kernel = SimpleNamespace(description="torch on cuda, in place of triton (its sums differ)")
    with (
        imaginary_gpu(),
        mock.patch("dgcn.doctor.gpu.make_kernel", return_value=kernel),
        mock.patch("dgcn.doctor.gpu.usable_gpus", return_value={"x": 0}),
        mock.patch("dgcn.doctor.examination.outside_timeout", lambda world, function: function()),
    ):
        report = "\n".join(examine(LocalCommunicator(torch.device("cuda", 0))))
    assert re.search(
        r"^0 +NVIDIA H100 +80 GiB, 1 GiB free +9\.0 +torch on cuda, in place of triton \(its", report, re.M
    )
    assert re.search(r"^rank 0: CUDA \S+, .*NCCL.*, .*Triton.*, MPI ", report, re.M)


@pytest.mark.gpu
@needs_gpu
def test_the_doctor_on_a_real_gpu():
    report = "\n".join(examine(LocalCommunicator(torch.device("cuda", 0))))
    assert torch.cuda.get_device_name(0) in report and f"CUDA {torch.version.cuda}, NCCL 2." in report
