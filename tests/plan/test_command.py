"""`dgcn plan`."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dgcn.plan.__main__ import main
from tests.support.graphs import Case

COMPLETE = "--vertices 1k --edges 999000 --features 30 --classes 10 --skew 0 --hidden 16"


def plan(capsys, line):
    assert main([*line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_complete_graph_sends_every_row_to_every_peer(capsys):
    by_grid = {row["grid"]: row for row in plan(capsys, f"{COMPLETE} --ranks 6")["predictions"]}
    for grid, peers in {"1x6": 5, "2x3": 3, "3x2": 3, "6x1": 5}.items():
        assert by_grid[grid]["activation_bytes"] == 2 * peers * 1000 * 10 * 4
        assert by_grid[grid]["gradient_bytes"] == 2 * 5 * 4 * (31 * 16 + 17 * 10 + 1)
    (packed,) = plan(capsys, f"{COMPLETE} --grid 2x3 --activation-bits 4")["predictions"]
    assert packed["activation_bytes"] == 2 * 3 * 1000 * (4 + 5)


def test_memory_alone_finds_the_fewest_ranks(capsys):
    answer = plan(capsys, "--like papers100M --layers 3 --memory 32G")
    *too_few, enough = answer["predictions"]
    assert answer["recommended"] == enough["grid"]
    assert enough["ranks"] == 2 * too_few[-1]["ranks"]
    assert enough["peak_memory_bytes"] <= 32 << 30 < too_few[-1]["peak_memory_bytes"]
    assert plan(capsys, "--like arxiv --memory 100M")["recommended"] is None


def test_a_graph_file_is_counted(capsys, tmp_path):
    torch.save(Case(features=11).build().as_pyg(), tmp_path / "graph.pt")
    answer = plan(capsys, f"--graph {tmp_path / 'graph.pt'}")
    assert (answer["basis"], answer["graph"]["features"]) == ("every edge", 11)
    assert [row["ranks"] for row in answer["predictions"]] == [1, 4, 16]


def run_alone(*arguments):
    """A command's output, and the modules that it loaded."""
    code = (
        "import atexit, sys; from dgcn.__main__ import main; "
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); sys.exit(main())"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout, set(done.stderr.split())


def test_thousands_of_ranks_need_no_heavy_library_and_are_labelled_a_prediction():
    output, modules = run_alone("plan", "--like", "papers100M", "--ranks", 4096, "--norm", "batch", "--recompute")
    assert output.startswith("Prediction, not a measurement")
    assert "64x64" in output
    assert "dgcn.cost.trace" in modules and not {"torch._dynamo", "torch_geometric"} & modules


@pytest.mark.parametrize("command", ["plan", "partition"])
def test_help_loads_neither_torch_nor_numpy(command):
    _, modules = run_alone(command, "--help")
    assert f"dgcn.{command}.__main__" in modules and not {"torch", "numpy"} & modules


def test_partitioning_loads_the_cost_model_only_for_a_grid(tmp_path):
    _, modules = run_alone("partition", "--graph", "synthetic", "--out", tmp_path / "store")
    assert "dgcn.partition.report" in modules and not {"torch", "dgcn.cost"} & modules
    output, _ = run_alone("partition", "--graph", tmp_path / "store", "--grid", 4, "--picture", tmp_path / "4.png")
    assert "predicted  for a GCN of 2 layers and width 256 (every edge):" in output


def test_weights_that_would_fit_no_memory_are_still_planned(capsys):
    answer = plan(capsys, "--like Reddit --features 1G --hidden 1000000 --model gcn2 --grid 1x2")
    weights = (10**9 + 1) * 10**6 + 2 * 10**12 + (10**6 + 1) * 41
    assert answer["predictions"][0]["gradient_bytes"] == 2 * 4 * (weights + 1)
    assert (answer["workload"]["hidden"], answer["workload"]["activation_bits"]) == (10**6, 32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give --graph"),
        ("--vertices 10 --edges 20", "missing are --features, --classes"),
        ("--like Reddit --vertices 10", "10 vertices cannot have"),
        ("--like Reddit --vertices 3G", "at most 2,147,483,647 vertices"),
        ("--like Reddit --vertices 1.5", "whole number"),
        ("--like Reddit --edges nan", "whole number"),
        ("--like Reddit --train-share 66", "lie in [0, 1]"),
        ("--like Reddit --train-share 0", "above 0"),
        ("--like Reddit --ranks 1e9", "1 to 65,536 ranks"),
        ("--like Reddit --ranks 4 --grid 2x2", "exclude each other"),
        ("--like Reddit --memory lots", "--memory takes a size"),
        ("--like Reddit --order metis", "--order needs --graph"),
        ("--like Reddit --model appnp --residual", "--residual applies to"),
        ("--like Reddit --kernel triton", "--kernel needs --device cuda"),
        ("--like Facebook", "takes one of Reddit"),
        ("--graph Cora --vertices 10", "its own sizes"),
        ("--graph no/such/store", "no/such/store"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(capfd, line, cause):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(line.split()))
    (message,) = capfd.readouterr().err.splitlines()
    assert stopped.value.code and cause in message


def test_a_plan_for_gpus_counts_their_memory_apart_and_takes_its_size_from_a_flag_or_the_gpu(capsys):
    job = "--like papers100M --layers 3 --device cuda"
    answer = plan(capsys, f"{job} --memory 80G")
    *_, too_few, enough = answer["predictions"]
    assert enough["peak_device_memory_bytes"] <= 80 << 30 < too_few["peak_device_memory_bytes"]
    assert too_few["peak_memory_bytes"] < 80 << 30 and (too_few["fits"], enough["fits"]) == (False, True)
    gpu = SimpleNamespace(total_memory=80 << 30)
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_properties=lambda index: gpu):
        assert main(job.split()) == 0
    text = capsys.readouterr().out
    assert "GPUs   80 GiB, auto kernel" in text and re.search(r"GPU +host +activations", text)
    assert text.rstrip().endswith(f"fits is {enough['ranks']} ranks as {enough['grid']}.")
