"""A model of the user's in the trainer."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch_geometric.nn import GCN

import dgcn
from dgcn.grid import Grid
from dgcn.report.cli import main as report
from tests.support.commands import read_losses, train_on
from tests.support.runs import attempt, crash, learned, predict_on, read_rows
from tests.support.tables import Tables
from tests.workflow import models
from tests.workflow.support import MODELS, fit, tensors

NET = f"{MODELS}:Net"
SGD = ["--optimizer", "sgd", "--lr", 0.1, "--momentum", 0.5, "--weight-decay", 0.01, "--no-rescale", "--epochs", 6]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return Tables.draw(noise=2).store(tmp_path_factory.mktemp("graph"))[1]


def losses_in_pyg(model, store):
    """Trains the model as `SGD` says."""
    x, edges, dense = tensors(store)
    y, trains, losses = torch.from_numpy(dense.labels), torch.from_numpy(dense.splits[:, 0] == 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(model.train()(x, edges)[trains], y[trains]))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def test_it_trains_on_2x2_as_in_pyg_and_resumes_on_another_grid(ranks, graph, tmp_path):
    named, run = ["--model", f"{NET}:gain=0.5"], tmp_path / "run"
    flags = ["--graph", graph, *named, *SGD, "--eval-every", 0, "--bucket-mib", 0, "--timing", "--checkpoint-every", 1]
    assert attempt(ranks, 4, run, *flags, "--grid", "2x2", after={3: crash}).error == "crash"
    summary = train_on(ranks, 3, run, "--resume", *named, "--grid", "3x1")

    torch.manual_seed(0)
    model = models.Net(3, 3, gain=0.5)
    assert read_losses(run) == pytest.approx(losses_in_pyg(model, graph), abs=1e-5)
    torch.testing.assert_close(load_file(run / "model.safetensors"), dict(model.state_dict()), atol=1e-5, rtol=1e-4)
    assert (summary["config"]["hidden"], summary["config"]["dropout"]) == (12, 0)
    assert summary["epoch_bytes"]["activations"] > 0 and "gradient reduction" in summary["timing"]
    # One all-reduce: each rank sends 2·(P − 1)/P of the parameters, the loss and the flags of use.
    values = sum(each.numel() + 1 for each in model.parameters()) + 1
    assert summary["epoch_bytes"]["gradients"] == pytest.approx(4 * 4 * values, rel=0.1)

    x, edges, _ = tensors(graph)
    for output, expected in (
        ("probabilities", model.eval()(x, edges).softmax(1)),
        ("embeddings", model.embed(x, edges)),
    ):
        assert predict_on(ranks, 2, run, tmp_path / f"{output}.npy", "--model", NET, "--output", output).error is None
        np.testing.assert_allclose(np.load(tmp_path / f"{output}.npy"), expected.detach(), atol=1e-4)
    assert report([str(run), "--out", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "models.py:Net:gain=0.5" in page and str(MODELS.parent) not in page


@pytest.mark.parametrize("model", ["Net --dropout 0.3 --reducer topk:k=9 --double-buffer", "Lazy", "Table"])
def test_what_a_model_draws_is_the_same_after_a_resume(ranks, graph, tmp_path, model):
    flags = ["--graph", graph, "--model", *f"{MODELS}:{model}".split(), "--epochs", 4, "--checkpoint-every", 2]
    train_on(ranks, 2, tmp_path / "whole", *flags)
    attempt(ranks, 2, tmp_path / "broken", *flags, after={3: crash})
    train_on(ranks, 2, tmp_path / "broken", *flags, "--resume")
    assert learned(tmp_path / "broken") == learned(tmp_path / "whole")
    if "reducer" not in model:
        train_on(ranks, 1, tmp_path / "alone", *flags)
        assert read_losses(tmp_path / "alone") == pytest.approx(read_losses(tmp_path / "whole"), abs=1e-4)


def _fit_an_object(world, model, graph, out):
    settings = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.5, "weight_decay": 0.01, "rescale": False, "epochs": 6}
    dgcn.fit(graph, model=model, out=out, grid=Grid(world), eval_every=0, quiet=True, **settings)
    assert not any(each._backward_hooks for each in model.parameters())
    return model.state_dict()


@pytest.mark.parametrize("make", [lambda: models.Net(3, 3, 5), lambda: GCN(3, 5, 2, 3)], ids=["own", "PyG's"])
def test_an_object_ends_with_the_weights_that_pyg_gives_it(ranks, graph, tmp_path, make):
    torch.manual_seed(1)
    model = make()
    trained = ranks.run(2, _fit_an_object, copy.deepcopy(model), graph, tmp_path)
    assert read_losses(tmp_path) == pytest.approx(losses_in_pyg(model, graph), abs=1e-5)
    torch.testing.assert_close(trained, [model.state_dict()] * 2, atol=1e-5, rtol=1e-4)
    x, edges, _ = tensors(graph)
    torch.testing.assert_close(dgcn.load(tmp_path, make()).model(x, edges), model.eval()(x, edges), atol=1e-4, rtol=0)
    with pytest.raises(dgcn.UsageError, match="name its class"):
        dgcn.load(tmp_path).predict()


def test_one_logit_serves_two_classes_and_vectors_serve_links(tmp_path):
    tables = Tables.draw(shares=(0.7, 0.3))
    run = fit(tables.store(tmp_path / "two")[1], tmp_path / "a", model=f"{MODELS}:Sized:width=1", epochs=40, lr=0.1)
    assert run.scores["test_roc_auc"] > 0.95 and run.predict(output="probabilities").num_columns == 4
    links = fit(tables.store(tmp_path / "links", {"task": "link"}, label=None)[1], tmp_path / "b", model=NET, epochs=20)
    assert links.scores["test_roc_auc"] > 0.6 and links.predict(top_k=2).num_rows == 480


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("Absent", "no subclass of torch.nn.Module named Absent"),
        ("Sized", "Sized needs width; give it as in --model"),
        ("Sized:width=5", "the graph needs 3 outputs, but the model gives 5"),
        ("Sized:width=3 --hidden 4", "--hidden would change nothing"),
        ("Sized:width=print(1)", "options are key=value"),
        ("Net:colour=red", "colour='red') failed: TypeError"),
        ("Edgy:width=3", "needs edge_attr"),
        ("Pooled:width=3", "a row for each of 240 vertices, not shape [1, 3]"),
        ("Net --norm layer", "--norm would change nothing"),
        ("Net --dtype bf16", "for dgcn's own models"),
    ],
)
def test_a_model_that_cannot_work_is_refused_on_every_rank(ranks, graph, tmp_path, flags, cause):
    try:
        error = attempt(ranks, 2, tmp_path, "--graph", graph, "--model", *f"{MODELS}:{flags}".split()).error
    except Exception as early:  # The flags alone show it.
        error = str(early)
    assert cause in error


@pytest.mark.filterwarnings("error:.*has changed")
def test_a_layer_that_caches_its_graph_still_takes_another(graph, tmp_path):
    run, (x, edges, _) = fit(graph, tmp_path, model=(lazy := models.Lazy(3))), tensors(graph)
    torch.testing.assert_close(lazy.state_dict(), run.model.network.state_dict())
    run.model(x, edges[:, :9])
    assert run.model(x, edges).equal(dgcn.load(tmp_path, f"{MODELS}:Lazy").model(x, edges))


def test_a_table_of_vertices_fits_only_its_own_graph(graph, tmp_path):
    run = fit(graph, tmp_path / "run", model=f"{MODELS}:Table")
    other = Tables.draw(noise=2).store(tmp_path / "other", name="w{}".format)[1]
    with pytest.raises(dgcn.DataError, match="each of its own vertices"):
        run.predict(graph=other)


CODE = """
from pathlib import Path
from dgcn.reducers import Compressor, Result, Sum
from torch.nn import Linear
Path(__file__).with_name("ran").touch()

class Model(Linear):
    pass

class Plain(Compressor):
    def exchange(self, x, context):
        return Result((yield Sum(x)))
"""


@pytest.mark.parametrize("flag", ["model", "reducer"])
def test_a_stored_run_never_runs_code_that_was_not_named(graph, tmp_path, flag, capsys):
    (file := tmp_path / "theirs.py").write_text(CODE)
    named = {flag: f"{file}:{'Model' if flag == 'model' else 'Plain'}"}
    folder = fit(graph, tmp_path / "run", **named).path
    (tmp_path / "ran").unlink()
    uses = [
        lambda: fit(None, folder, resume=True, epochs=5),
        lambda: fit(None, tmp_path / "again", config=folder),
        lambda: fit(None, tmp_path / "again", config=folder / "config.json", resume=True),
    ]
    opened = [
        lambda: dgcn.load(folder).model,
        lambda: dgcn.load(folder).predict(),
        lambda: dgcn.load(folder).evaluate(),
    ]
    for use in uses + opened * (flag == "model"):
        with pytest.raises(dgcn.UsageError, match=f"if you trust it, add --{flag} {file}"):
            use()
    for use in opened * (flag == "reducer"):
        use()
    assert report([str(folder), "--out", str(tmp_path / "page.html")]) == 0
    assert not (tmp_path / "ran").exists()

    file.write_text(CODE + "# changed\n")
    assert fit(None, folder, resume=True, epochs=5, **named).summary["epochs"] == 5 and (tmp_path / "ran").exists()
    assert ("the file of Model has changed" in capsys.readouterr().err) == (flag == "model")


def test_a_record_cannot_name_code_behind_its_configs_back(graph, tmp_path):
    (tmp_path / "theirs.py").write_text(CODE)
    record = fit(graph, tmp_path / "run", hidden=4).path / "run.json"
    content = json.loads(record.read_text())
    content["identity"]["reducer_options"] = f"{tmp_path / 'theirs.py'}:Plain"
    record.write_text(json.dumps(content))
    with pytest.raises(dgcn.UsageError):
        fit(None, tmp_path / "again", config=record.parent)
    assert not (tmp_path / "ran").exists()


def test_the_report_keeps_two_versions_of_a_model_apart(graph, tmp_path):
    file = shutil.copy(MODELS, tmp_path / "mine.py")
    for seed in range(3):
        file.write_text(MODELS.read_text().replace(".relu()", ".tanh()" if seed == 2 else ".relu()"))
        fit(graph, tmp_path / "runs" / str(seed), model=f"{file}:Net", seed=seed)
    assert report([str(tmp_path / "runs"), "--out", str(tmp_path / "page.html")]) == 0
    assert [row["seed_count"] for row in read_rows(tmp_path / "page.means.csv")] == ["2", "1"]
