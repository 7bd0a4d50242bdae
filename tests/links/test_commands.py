"""`train`, `predict`, `plan` and `report` for links and embeddings, on real ranks."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch_geometric.nn import GCN, LightGCN

import dgcn
from dgcn.__main__ import main
from dgcn.config.model import MODELS
from dgcn.partition import open_store
from tests.links.test_store import lists_of, table
from tests.partition.helpers import Dense, Folder
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.runs import attempt, crash, learned, predict_on, read_rows

LIGHT = ["--model", "lightgcn", "--embedding-dim", 8]
SGD = ["--optimizer", "sgd", "--lr", 0.1, "--momentum", 0.5]
"""Adam would blow up the rounding of a gradient that is nearly zero."""


def planted(seed, count=1500):
    """Pairs that mostly keep within one of five groups."""
    generator = np.random.default_rng(seed)
    first, second = generator.integers(0, 100, count), generator.integers(0, 24, count) * 5
    return np.stack([first, second + np.where(generator.random(count) < 0.95, first, first + 1) % 5], 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("graphs"))


@pytest.fixture(scope="module")
def friends(folder):
    features = np.random.default_rng(0).standard_normal((120, 6))
    return ["--graph", folder.store(edges=table(planted(0)), features=features, task="link").path]


@pytest.fixture(scope="module")
def shop(ranks, folder):
    """A run, and the file that it was trained on."""
    path = folder.file(table([(user, f"{item}") for user, item in planted(1)], "user_id,item_id"))
    flags = ["--edges", path, "--bipartite", "--task", "link", *LIGHT, "--epochs", 40, "--lr", 0.05]
    train_on(ranks, 2, folder.path / "shop", *flags, "--loss", "bpr", "--metric", "recall@10")
    return folder.path / "shop", path


VARIANTS = {
    "gcn": "--decoder mlp --batch-size 300 --negatives 2",
    "sage": "--loss softmax --negatives 3 --embedding-dim 4",
    "gin": "--loss bpr --norm batch --batch-size 700",
    "gat": "--attention-dropout 0.2 --metric ndcg@5",
    "gatv2": "--residual --recompute --embedding-dim 3 --decoder mlp",
    "transformer": "--edge-dropout 0.2",
    "appnp": "--hops 2 --kernel torch --decoder mlp",
    "gcn2": "--input-dropout 0.2 --metric hits@5",
    "mlp": "--residual --norm layer",
    "lightgcn": "--embedding-dim 8 --loss bpr --edge-dropout 0.1",
}


@pytest.mark.parametrize("model", MODELS)
def test_there_is_one_curve_on_every_grid(ranks, friends, tmp_path, model):
    flags = [
        *friends,
        "--model",
        model,
        *VARIANTS[model].split(),
        *SGD,
        "--epochs",
        3,
        *["--hidden", 8] * (model != "lightgcn"),
    ]
    alone = train_on(ranks, 1, tmp_path / "1x1", *flags)
    grid = ("2x2", "1x3", "3x1")[MODELS.index(model) % 3]
    spread = train_on(ranks, int(grid[0]) * int(grid[2]), tmp_path / grid, *flags, "--grid", grid)
    assert read_losses(tmp_path / grid) == pytest.approx(read_losses(tmp_path / "1x1"), rel=2e-5)
    assert spread["test_roc_auc"] == pytest.approx(alone["test_roc_auc"], abs=1e-3)
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in (grid, "1x1")), rtol=0, atol=1e-4
    )


def test_nothing_leaks_on_a_random_graph(ranks, folder, tmp_path):
    store = folder.store(edges=np.random.default_rng(0).integers(0, 3000, (2, 24_000)), task="link", random_features=1)
    flags = ["--graph", store.path, "--embedding-dim", 32, "--hidden", 32, "--epochs", 40, "--eval-every", 40]
    ending = attempt(ranks, 1, tmp_path, *flags, "--dropout", 0)
    assert read_losses(tmp_path)[-1] < 1.3, "the training edges were not learned: guessing has a loss of 1.386"
    assert ending.result.summary["test_roc_auc"] == pytest.approx(0.5, abs=0.03)
    assert "no better than guessing" in ending.output


def test_cora_reaches_pygs_auc(ranks, data_root, tmp_path):
    flags = ["--graph", "Cora", "--root", data_root, "--task", "link", "--hidden", 64, "--epochs", 100]
    assert train_on(ranks, 1, tmp_path, *flags)["test_roc_auc"] > 0.89


def test_the_scores_are_those_of_pygs_model_on_the_training_edges(ranks, friends, tmp_path):
    summary = train_on(ranks, 2, tmp_path, *friends, "--hidden", 8, "--embedding-dim", 4, "--patience", 3, "--lr", 0.1)
    assert summary["stopped_early"] and summary["metric"] == "roc_auc"
    assert summary["val_roc_auc"] == max(line["val_roc_auc"] for line in read_metrics(tmp_path))
    graph, weights, model = Dense.of(open_store(friends[1])), load_file(tmp_path / "model.safetensors"), GCN(10, 8, 2)
    x = torch.cat([torch.from_numpy(graph.features), weights.pop("embedding.weight")], 1)
    model.load_state_dict(weights)
    z = model(x, torch.from_numpy(np.stack(graph.adjacency.nonzero()))).detach().numpy()
    edges = torch.from_numpy(np.stack(graph.adjacency.nonzero()))
    np.testing.assert_allclose(
        dgcn.load(tmp_path).model(torch.from_numpy(graph.features), edges).detach(), z, atol=1e-6
    )
    good, bad = (z[graph.store.read_pairs(name)].prod(0).sum(1) for name in ("test_edges", "test_negatives"))
    assert summary["test_roc_auc"] == pytest.approx(
        roc_auc_score([1] * len(good) + [0] * len(bad), [*good, *bad]), abs=1e-3
    )


@pytest.mark.parametrize("task", ["link", "labels"])
def test_an_embedding_resumes_bitwise_and_on_another_grid(ranks, friends, tmp_path, task):
    graph = [*friends, "--batch-size", 400, "--decoder", "mlp"] if task == "link" else ["--graph", "synthetic"]
    flags = [*graph, "--embedding-dim", 4, "--hidden", 8, *SGD, "--epochs", 4, "--checkpoint-every", 2, "--grid", "2x1"]
    train_on(ranks, 2, tmp_path / "whole", *flags)
    attempt(ranks, 2, tmp_path / "broken", *flags, after={3: crash})
    other = shutil.copytree(tmp_path / "broken", tmp_path / "other")
    train_on(ranks, 2, tmp_path / "broken", "--resume")
    assert learned(tmp_path / "broken") == learned(tmp_path / "whole")
    train_on(ranks, 3, other, "--resume")
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (other, tmp_path / "whole")))
    assert "--embedding-dim was 4" in attempt(ranks, 1, other, "--resume", "--epochs", 9, "--embedding-dim", 5).error
    assert predict_on(ranks, 2, other, tmp_path / "out.csv", "--output", "embeddings").error is None


def store_of(run):
    return open_store(json.loads((run / "run.json").read_text())["store"])


def scores_of(run):
    """By user and item, from PyG's LightGCN."""
    graph = Dense.of(store_of(run))
    model, first = LightGCN(len(graph.ids), 8, 2), graph.store.facts.num_sources
    model.embedding.weight.data = load_file(run / "model.safetensors")["embedding.weight"]
    z = model.get_embedding(torch.from_numpy(np.stack(graph.adjacency.nonzero()))).detach().numpy()
    users, items = graph.ids[:first], graph.ids[first:]
    return {user: dict(zip(items, row, strict=True)) for user, row in zip(users, z[:first] @ z[first:].T, strict=True)}


@pytest.mark.parametrize("size", [1, 4])
def test_suggestions_are_the_best_unknown_items(ranks, shop, tmp_path, size):
    ending = predict_on(ranks, size, shop[0], tmp_path / "out.csv", "--top-k", 3, piece_bytes=5000)
    rows, bought, expected = read_rows(tmp_path / "out.csv"), set(map(tuple, planted(1).tolist())), []
    for user, scores in scores_of(shop[0]).items():
        best = sorted((item for item in scores if (user, item) not in bought), key=scores.get, reverse=True)[:3]
        expected += [(user, item, rank, scores[item]) for rank, item in enumerate(best, 1)]
    assert list(rows[0]) == ["source", "target", "rank", "score"] and "300 pairs" in ending.output
    np.testing.assert_allclose([list(map(float, row.values())) for row in rows], expected, atol=1e-4)
    assert np.mean([user % 5 == item % 5 for user, item, *_ in expected]) > 0.9


def test_pairs_are_scored_in_their_order_and_unknown_ids_are_named(ranks, shop, folder, tmp_path):
    asked, scores = [(7, 7), (99, 0), (7, 7), (0, 119)], scores_of(shop[0])
    exchanged = folder.file(table([pair[::-1] for pair in asked], "item_id,user_id"))
    assert predict_on(ranks, 3, shop[0], tmp_path / "out.csv", "--pairs", exchanged).error is None
    found = [list(map(float, row.values())) for row in read_rows(tmp_path / "out.csv")]
    np.testing.assert_allclose(found, [(*pair, scores[pair[0]][pair[1]]) for pair in asked], atol=1e-4)
    stray = folder.file(table([(7, 7), (119, 7)]))
    error = predict_on(ranks, 2, shop[0], tmp_path / "no.csv", "--pairs", stray).error
    assert "line 3: source vertex 119 is not in the graph" in error and not (tmp_path / "no.csv").exists()
    assert (
        predict_on(ranks, 2, shop[0], tmp_path / "one.csv", "--pairs", stray, "--unknown-vertices", "drop").error
        is None
    )
    assert len(read_rows(tmp_path / "one.csv")) == 1


def test_new_edges_among_the_same_vertices_are_all_known(ranks, shop, folder, tmp_path):
    assert predict_on(ranks, 1, shop[0], tmp_path / "old.csv", "--top-k", 1).error is None
    suggested = [(int(row["source"]), int(row["target"])) for row in read_rows(tmp_path / "old.csv")]
    grown = folder.file(table([*planted(1), *suggested], "user_id,item_id"))
    ending = predict_on(ranks, 2, shop[0], tmp_path / "new.csv", "--top-k", 200, "--edges", grown)
    new = {(int(row["source"]), int(row["target"])) for row in read_rows(tmp_path / "new.csv")}
    assert new == set(np.ndindex(100, 120)) - {*map(tuple, planted(1).tolist()), *suggested}
    assert "0 val and 0 test edges are held out" in ending.output
    renamed = folder.file(table(planted(1) + 1, "user_id,item_id"))
    assert "has others" in predict_on(ranks, 2, shop[0], tmp_path / "no.csv", "--top-k", 1, "--edges", renamed).error


def test_embeddings_of_two_sides_say_which(ranks, shop, tmp_path):
    predict_on(ranks, 2, shop[0], tmp_path / "out.csv", "--output", "embeddings")
    assert [row["side"] for row in read_rows(tmp_path / "out.csv") if row["id"] == "7"] == ["source", "target"]
    edges = torch.from_numpy(np.stack(Dense.of(store_of(shop[0])).adjacency.nonzero()))
    found = [list(map(float, list(row.values())[2:])) for row in read_rows(tmp_path / "out.csv")]
    np.testing.assert_allclose(found, dgcn.load(shop[0]).model(None, edges).detach(), atol=1e-5)
    assert "say --top-k K" in predict_on(ranks, 2, shop[0], tmp_path / "no.csv").error


def test_starting_weights_may_not_have_seen_the_held_out_edges(ranks, shop, folder, tmp_path):
    flags = ["--bipartite", "--init-from", shop[0], *LIGHT, "--epochs", 1]
    grown = folder.file(table([*planted(1), *planted(2, 50)], "user_id,item_id"))
    assert train_on(ranks, 2, tmp_path / "alike", "--edges", grown, *flags)["test_roc_auc"] > 0.8
    leaky = [tmp_path / "leaky", "--edges", grown, *flags, "--data-seed", 1]
    assert "of the edges held out here" in attempt(ranks, 2, *leaky).error
    assert attempt(ranks, 1, *leaky, "--eval-every", 0).error is None
    assert "has seen" in attempt(ranks, 1, leaky[0], "--resume", "--epochs", 2, "--eval-every", 1).error
    assert f"{shop[0]} has seen" in attempt(ranks, 1, tmp_path / "third", *leaky[1:], "--init-from", leaky[0]).error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--class-weights balanced", "has no classes"),
        ("--metric accuracy", "does not fit a link task"),
        ("--metric loss --loss bpr", "take another --metric"),
        ("--schedule classic", "does not support --task link"),
        ("--graph synthetic --negatives 2", "that is for --task link"),
        ("--graph synthetic --model lightgcn --embedding-dim 2", "no output layer"),
    ],
)
def test_flags_of_another_task_are_refused(ranks, friends, tmp_path, flags, cause):
    assert cause in attempt(ranks, 1, tmp_path, *friends, *flags.split()).error


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden 8",
        "--hidden 8 --embedding-dim 4 --decoder mlp --batch-size 300 --negatives 3",
        "--model lightgcn --embedding-dim 8 --loss bpr --activation-bits 4",
    ],
)
def test_plan_predicts_the_counted_bytes(ranks, friends, tmp_path, capsys, flags):
    flags = [*map(str, friends), *flags.split(), "--grid", "2x2"]
    counted = train_on(ranks, 4, tmp_path, *flags, "--epochs", 1)["epoch_bytes"]
    assert not main(["plan", *flags, "--json"])
    (predicted,) = json.loads(capsys.readouterr().out)["predictions"]
    assert predicted["activation_bytes"] == pytest.approx(counted["activations"], rel=0.02)
    assert predicted["gradient_bytes"] == pytest.approx(counted["gradients"], rel=0.05)


def test_plan_takes_bare_sizes_and_the_report_names_the_metric(shop, tmp_path, capsys):
    assert not main(["plan", "--vertices", "1M", "--edges", "50M", "--task", "link", *map(str, LIGHT), "--ranks", "4"])
    assert "0 features, links" in capsys.readouterr().out
    assert not main(["report", str(shop[0]), "--out", str(tmp_path / "report.html")])
    assert "test Recall@10" in (tmp_path / "report.html").read_text()


def _held_out_in_a_script(world, path):
    graph = dgcn.distribute(path, dgcn.Grid(world))
    return graph.gather(graph.test_edges), graph.gather(graph.edge_index)


def test_a_script_finds_a_stores_held_out_edges(ranks, friends):
    (test, train), lists = ranks.run(2, _held_out_in_a_script, friends[1])[1], lists_of(open_store(friends[1]))
    assert [set(map(tuple, edges.t().tolist())) for edges in (test, train)] == [lists["test_edges"], lists["train"]]
