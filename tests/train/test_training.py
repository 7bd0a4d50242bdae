"""Whole runs, held against each other and against plain PyG."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.nn.models import GCN as PygGCN

from dgcn.layout import GridShape
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.graphs import GRIDS, Case, assert_matches

CASE = Case(vertices=203, edges=900, features=9, classes=7, weighted=True)
SMALL_MODEL = ["--hidden", 12, "--layers", 3]


@pytest.fixture(scope="module")
def graph_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "graph.pt"
    torch.save(CASE.build().as_pyg(), path)
    return path


def train_with_dropout(ranks, graph_file, out, shape, *flags):
    dropout = ["--dropout", 0.5, "--input-dropout", 0.2, "--epochs", 20, "--seed", 3]
    train_on(
        ranks, GridShape.parse(shape).size, out, "--graph", graph_file, "--grid", shape, *SMALL_MODEL, *dropout, *flags
    )
    return read_losses(out)


@pytest.fixture(scope="module")
def curve_alone(ranks, graph_file, tmp_path_factory):
    return train_with_dropout(ranks, graph_file, tmp_path_factory.mktemp("alone"), "1x1")


@pytest.mark.parametrize(
    ("shape", "flags"),
    [*((shape, []) for shape in GRIDS[1:]), ("2x2", ["--kernel", "torch"]), ("1x2", ["--order", "random"])],
)
def test_one_seed_gives_one_loss_curve_on_every_grid(ranks, graph_file, curve_alone, tmp_path, shape, flags):
    assert train_with_dropout(ranks, graph_file, tmp_path, shape, *flags) == pytest.approx(curve_alone, abs=1e-4)


@pytest.mark.parametrize("flags", [["--seed", 4], ["--dropout", 0], ["--input-dropout", 0]])
def test_the_seed_and_both_dropouts_shape_the_curve(ranks, graph_file, curve_alone, tmp_path, flags):
    assert train_with_dropout(ranks, graph_file, tmp_path, "1x1", *flags) != pytest.approx(curve_alone, abs=1e-3)


def test_bfloat16_follows_the_float32_curve(ranks, graph_file, curve_alone, tmp_path):
    curve = train_with_dropout(ranks, graph_file, tmp_path, "2x2", "--dtype", "bf16")
    assert curve == pytest.approx(curve_alone, abs=0.03)
    assert curve != pytest.approx(curve_alone, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "make_optimizer", "make_schedule"),
    [
        (["--weight-decay", 5e-3], lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=5e-3), None),
        (
            ["--optimizer", "sgd", "--lr", 0.3, "--momentum", 0.9, "--weight-decay", 0.01, "--lr-schedule", "cosine"],
            lambda weights: torch.optim.SGD(weights, 0.3, 0.9, weight_decay=0.01),
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
        ),
        (["--lr-schedule", "step"], None, lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 9])),
        (["--lr-schedule", "linear"], None, lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 12)),
        (["--lr-warmup", 4], None, lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, 1, 3)),
    ],
    ids=["adam", "sgd with cosine decay", "step decay", "linear decay", "warm-up"],
)
def test_a_run_equals_training_in_pyg(ranks, graph_file, tmp_path, flags, make_optimizer, make_schedule):
    common = ["--graph", graph_file, *SMALL_MODEL, "--dropout", 0]
    train_on(ranks, 1, tmp_path / "initial", *common, "--epochs", 0)
    summary = train_on(ranks, 4, tmp_path / "run", *common, "--grid", "2x2", "--epochs", 12, *flags)

    data = CASE.build().as_pyg()
    model = PygGCN(CASE.features, 12, 3, CASE.classes)
    model.load_state_dict(load_file(tmp_path / "initial" / "model.safetensors"))
    optimizer = make_optimizer(model.parameters()) if make_optimizer else torch.optim.Adam(model.parameters(), 0.01)
    schedule = make_schedule and make_schedule(optimizer)

    def accuracy(mask):
        return (model(data.x, data.edge_index, data.edge_weight).argmax(1) == data.y)[mask].double().mean().item()

    for line in read_metrics(tmp_path / "run"):
        optimizer.zero_grad()
        out = model(data.x, data.edge_index, data.edge_weight)
        loss = torch.nn.functional.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        if schedule:
            schedule.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["val_accuracy"] == pytest.approx(accuracy(data.val_mask))
        if line["epoch"] == summary["best_epoch"]:
            for name, weights in load_file(tmp_path / "run" / "model.safetensors").items():
                assert_matches(weights, model.state_dict()[name], name, tolerance=1e-4)
            for split in ("train", "val", "test"):
                assert summary[f"{split}_accuracy"] == pytest.approx(accuracy(data[f"{split}_mask"]))
    assert summary["val_accuracy"] == max(line["val_accuracy"] for line in read_metrics(tmp_path / "run"))
    assert 1 <= summary["best_epoch"] <= 12


def test_the_run_folder_holds_the_documented_fields(ranks, graph_file, tmp_path):
    train_on(ranks, 2, tmp_path, "--graph", graph_file, *SMALL_MODEL, "--grid", "2x1", "--epochs", 5, "--eval-every", 2)
    lines = read_metrics(tmp_path)
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5]
    assert [line["epoch"] for line in lines if "val_accuracy" in line] == [2, 4, 5]
    summary = json.loads((tmp_path / "summary.json").read_text())
    weights = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    for line in lines:
        assert line["bytes"]["adjacency"] == 0 < line["bytes"]["activations"]
        assert line["bytes"]["gradients"] == pytest.approx(2 * 4 * weights, rel=0.1)
    assert summary["epoch_seconds"] == sorted(line["seconds"] for line in lines)[2]
    assert (summary["world_size"], summary["grid"], summary["config"]["hidden"]) == (2, "2x1", 12)
    assert len(summary["peak_memory_bytes"]) == 2
    assert summary["versions"]["torch"] == torch.__version__


def test_without_evaluation_there_are_no_scores(ranks, graph_file, tmp_path):
    summary = train_on(ranks, 1, tmp_path, "--graph", graph_file, "--epochs", 2, "--eval-every", 0)
    assert summary["val_accuracy"] is summary["test_accuracy"] is None
    assert [sorted(line) for line in read_metrics(tmp_path)] == [["bytes", "epoch", "loss", "seconds"]] * 2


def test_a_saved_configuration_repeats_its_run(ranks, graph_file, tmp_path):
    train_on(
        ranks, 1, tmp_path / "first", "--graph", graph_file, *SMALL_MODEL, "--epochs", 4, "--seed", 9, "--lr", 0.05
    )
    train_on(ranks, 1, tmp_path / "second", "--config", tmp_path / "first" / "config.json")
    assert read_losses(tmp_path / "second") == read_losses(tmp_path / "first")


@pytest.mark.parametrize(("name", "least"), [("Cora", 0.81), ("CiteSeer", 0.70)])
def test_the_recipe_of_kipf_and_welling_reaches_its_accuracy(ranks, data_root, tmp_path, name, least):
    flags = ["--graph", name, "--root", data_root, "--grid", "2x2", "--hidden", 16, "--dropout", 0.5]
    flags += ["--input-dropout", 0.5, "--weight-decay", 5e-4]
    scores = [train_on(ranks, 4, tmp_path / str(seed), *flags, "--seed", seed)["test_accuracy"] for seed in range(5)]
    print(f"{name}: mean test accuracy {fmean(scores):.4f} of {scores}")
    assert fmean(scores) >= least


def test_a_rank_loads_no_heavy_library_that_it_does_not_use(tmp_path):
    """Arrow and dynamo would cost every rank 40 and 72 MiB."""
    script = "import sys; from dgcn.train.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    flags = ["--graph", "synthetic", "--epochs", "1", "--quiet", "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, timeout=120)
    loaded = set(done.stdout.split())
    assert "torch" in loaded, done.stderr
    assert not loaded & {"pyarrow", "torch._dynamo", "torch_geometric", "scipy"}
