"""The model and task flags of `dgcn train`, checked by plain PyG on the weights that it saves."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.errors import UsageError
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import read_metrics, train_on
from tests.support.graphs import Case

DATA = Case(vertices=120, edges=300, directed=False).build().as_pyg()
EDGES = DATA.edge_index[:, DATA.edge_index[0] != DATA.edge_index[1]]
LABELS = {
    "multiclass": DATA.x[:, :3].argmax(1),
    "binary": (DATA.x[:, 0] > 0.5).long(),
    "multilabel": (DATA.x[:, :3] > 0.5).long(),
    "regression": 2 * DATA.x[:, 0] + 1,
}
MASKS = {"train": torch.arange(120) % 3 == 0, "val": torch.arange(120) % 3 == 1, "test": torch.arange(120) % 3 == 2}


def graph_flags(folder, task):
    """Two splits, of which the second is `MASKS`."""
    masks = {f"{name}_masks": np.stack([mask.roll(1), mask]) for name, mask in MASKS.items()}
    np.savez(folder / "graph.npz", node_features=DATA.x, node_labels=LABELS[task], edges=EDGES.t(), **masks)
    return "--graph", str(folder / "graph.npz"), "--hidden", "8", "--split", "1"


@pytest.mark.parametrize(
    ("task", "flags", "metric", "oracle"),
    [
        ("multiclass", "--model gcn2 --recompute", "accuracy", lambda y, z: metrics.accuracy_score(y, z.argmax(1))),
        ("multiclass", "--model appnp --hops 2 --metric loss", "loss", lambda y, z: functional.cross_entropy(z, y)),
        ("binary", "--residual --norm layer", "roc_auc", lambda y, z: metrics.roc_auc_score(y, z[:, 1] - z[:, 0])),
        (
            "multilabel",
            "--model sage --norm batch --class-weights balanced",
            "micro_f1",
            lambda y, z: metrics.f1_score(y, z > 0, average="micro"),
        ),
        ("regression", "--model gin --metric mae", "mae", lambda y, z: metrics.mean_absolute_error(y, z)),
    ],
)
def test_the_metric_chooses_weights_that_score_the_same_in_pyg(ranks, tmp_path, task, flags, metric, oracle):
    run = tmp_path / "run"
    summary = train_on(ranks, 2, run, *graph_flags(tmp_path, task), *flags.split(), "--epochs", 12, "--lr", 0.1)
    curve = [line[f"val_{metric}"] for line in read_metrics(run)]
    assert summary["best_epoch"] == 1 + curve.index((min if metric in ("loss", "mae") else max)(curve)) > 1
    outputs = dgcn.load(run).model(DATA.x, EDGES).detach()
    for split, mask in MASKS.items():
        assert summary[f"{split}_{metric}"] == pytest.approx(float(oracle(LABELS[task][mask], outputs[mask])), rel=1e-4)


def run_here(folder, task, *flags):
    argv = [*graph_flags(folder, task), *map(str, flags), "--out", str(folder / "run"), "--overwrite", "--quiet"]
    return train(LocalCommunicator(), parse_config(argv)).summary


def test_class_weights_weigh_the_training_loss(tmp_path):
    run_here(tmp_path, "binary", "--class-weights", "1,5", "--lr", 0, "--epochs", 1, "--dropout", 0)
    outputs, mask = dgcn.load(tmp_path / "run").model(DATA.x, EDGES), MASKS["train"]
    expected = functional.cross_entropy(outputs[mask], LABELS["binary"][mask], torch.tensor([1.0, 5]))
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("task", "words"), [("binary", "majority class"), ("multilabel", "majority class"), ("regression", "the mean")]
)
def test_only_a_model_that_learned_nothing_draws_a_warning(tmp_path, capsys, task, words):
    # Weight decay this strong leaves only the bias.
    useless = "--optimizer sgd --lr 0.1 --weight-decay 5 --epochs 30 --eval-every 30"
    run_here(tmp_path, task, *useless.split())
    assert words in capsys.readouterr().err
    run_here(tmp_path, task, "--model", "sage", "--layers", 1, "--epochs", 30, "--lr", 0.1, "--metric", "loss")
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("binary", "--model appnp --residual", "--residual applies to --model gcn or sage or gin"),
        ("binary", "--model gin --no-bias", "--no-bias applies"),
        ("binary", "--alpha 0.3", "--alpha applies"),
        ("binary", "--metric rmse", "does not fit"),
        ("binary", "--class-weights 1,2,3", "2 classes, but there are 3"),
        ("binary", "--split 2", "no split 2"),
        ("regression", "--class-weights balanced", "do not apply to regression"),
    ],
)
def test_flags_that_cannot_work_are_named(tmp_path, task, flags, message):
    with pytest.raises(UsageError, match=message):
        run_here(tmp_path, task, *flags.split())
