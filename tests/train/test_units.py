"""Everyday units, signed features and class names do not decide what is learned or reported."""

import shutil

import numpy as np
import pytest
import scipy.sparse
import torch
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score

import dgcn
from dgcn.partition import open_store
from tests.partition.helpers import Dense
from tests.support.commands import read_losses, train_on
from tests.support.runs import attempt, crash, learned, predict_on, read_rows
from tests.support.tables import Tables, read_record

TABLES = Tables.draw()
INCOME = np.random.default_rng(1).normal(60_000, 20_000, 240)
PRICE = 100_000.5 + 5_000 * TABLES.group
SMALL = ["--hidden", 16, "--epochs", 8]
REGRESSION = {"task": "regression"}


def test_an_income_column_does_not_drown_the_others(ranks, tmp_path):
    flags = [*TABLES.store(tmp_path, income=INCOME), "--hidden", 16, "--epochs", 20]
    assert train_on(ranks, 3, tmp_path / "run", *flags)["test_accuracy"] == 1
    assert train_on(ranks, 1, tmp_path / "raw", *flags, "--no-rescale")["test_accuracy"] < 0.7
    graph, scaling = Dense.of(open_store(flags[1])), read_record(tmp_path / "run")["scaling"]
    assert graph.features[:, 3] == pytest.approx(INCOME)
    training = graph.features[graph.splits[:, 0] == 1].astype(np.float64)
    assert scaling == {"feature_mean": pytest.approx(training.mean(0)), "feature_scale": pytest.approx(training.std(0))}


@pytest.mark.parametrize("seed", range(4))
def test_the_unit_of_a_column_leaves_the_run_alone(ranks, tmp_path, seed):
    rng, tables = np.random.default_rng(seed), Tables.draw(noise=3, seed=seed)
    columns = {"a": tables.signal[:, 0], "b": tables.signal[:, 1], "flag": rng.random(240) < 0.05, "one": np.ones(240)}
    columns = {name: values * 1.0 for name, values in columns.items()}
    # Such as Fahrenheit for Celsius; a constant and a flag keep their zero.
    shifts = {"a": rng.uniform(-30, 30), "b": rng.uniform(-30, 30)}
    others = {name: (values + shifts.get(name, 0)) * 10 ** rng.uniform(-8, 12) for name, values in columns.items()}
    first = train_on(ranks, 1, tmp_path / "first", *tables.store(tmp_path / "a", **columns), *SMALL)
    second = train_on(ranks, 2, tmp_path / "second", *tables.store(tmp_path / "b", **others), *SMALL)
    assert read_losses(tmp_path / "second") == pytest.approx(read_losses(tmp_path / "first"), abs=1e-4)
    assert second["test_accuracy"] == first["test_accuracy"]


def test_flags_constants_and_categories_keep_their_values_and_the_chosen_split_is_fitted(ranks, tmp_path):
    splits = {"split0": ["train"] * 240, "split1": ["train"] * 100 + ["test"] * 140}
    columns = {"flag": np.arange(240) % 50 == 0, "one": np.ones(240), "late": (np.arange(240) > 200) * 8.0}
    columns = {name: values * 1 for name, values in columns.items()} | {"city": ["Oslo", "Rome"] * 120}
    graph = TABLES.store(tmp_path, {"categorical": "city"}, b=None, c=None, **columns, **splits)
    train_on(ranks, 2, tmp_path / "run", *graph, *SMALL, "--split", 1)
    scaling, a = read_record(tmp_path / "run")["scaling"], TABLES.signal[:100, 0]
    assert scaling["feature_mean"] == pytest.approx([a.mean(), 0, 0, 0, 0, 0])
    assert scaling["feature_scale"] == pytest.approx([a.std(), 1, 1, 8, 1, 1])


def test_named_graphs_and_chosen_transforms_are_left_as_they_are(ranks, tmp_path):
    for name, graph in enumerate((["--graph", "synthetic"], TABLES.store(tmp_path, {"normalize_features": True}))):
        assert not train_on(ranks, 1, tmp_path / str(name), *graph, "--epochs", 0)["config"]["rescale"]
        assert read_record(tmp_path / str(name))["scaling"] == {}


@pytest.fixture(scope="module")
def prices(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prices")
    flags = [*TABLES.store(folder, REGRESSION, income=INCOME, label=PRICE), "--hidden", 32, "--epochs", 60]
    return flags, folder / "run", train_on(ranks, 2, folder / "run", *flags)


def test_prices_are_learned_and_come_back_as_prices(ranks, prices, tmp_path):
    _, run, summary = prices
    assert summary["test_r2"] > 0.95
    predict_on(ranks, 3, run, tmp_path / "own.csv", "--with-labels")
    rows = read_rows(tmp_path / "own.csv")
    assert [float(row["label"]) for row in rows] == PRICE.tolist()
    errors = np.array([float(row["prediction"]) - float(row["label"]) for row in rows if row["split"] == "test"])
    assert summary["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert summary["test_loss"] == pytest.approx(np.mean(errors**2), rel=1e-3)
    assert read_losses(run)[0] > 0.5 * PRICE.var()


@pytest.mark.parametrize("schedule", ["stationary", "classic"])
def test_the_unit_of_a_target_scales_the_scores_and_nothing_else(ranks, tmp_path, schedule):
    flags = [*SMALL, "--schedule", schedule, "--weight-decay", 0.01]
    euros = train_on(ranks, 1, tmp_path / "euros", *TABLES.store(tmp_path / "a", REGRESSION, label=PRICE), *flags)
    cents = train_on(ranks, 4, tmp_path / "cents", *TABLES.store(tmp_path / "b", REGRESSION, label=PRICE * 100), *flags)
    assert (cents["test_r2"], cents["test_rmse"]) == pytest.approx((euros["test_r2"], euros["test_rmse"] * 100), 1e-3)


def test_pyg_takes_the_weights_with_their_scaling_or_not_at_all(ranks, prices, tmp_path):
    flags, run, _ = prices
    graph, model = Dense.of(open_store(flags[1])), dgcn.load(run).model
    outputs = model(torch.from_numpy(graph.features), torch.from_numpy(np.argwhere(graph.adjacency.T).T))
    predict_on(ranks, 2, run, tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy") == pytest.approx(outputs.detach().numpy(), rel=1e-5)
    with pytest.raises(RuntimeError, match=r"scaling\.feature_mean"):
        model.network.load_state_dict(load_file(run / "model.safetensors"))


def test_other_graphs_and_later_jobs_use_the_runs_scaling(ranks, prices, tmp_path):
    flags, run, _ = prices
    other = TABLES.files(tmp_path / "other", rows=range(150), income=INCOME + 9000, label=PRICE)
    apart = tmp_path / "weights.safetensors"
    shutil.copy(run / "model.safetensors", apart)
    shutil.copy(run / "seen.safetensors", tmp_path)
    for name, origin in (("run", run), ("file", apart)):
        start = [*other, "--task", "regression", "--hidden", 32, "--epochs", 0, "--init-from", origin]
        train_on(ranks, 2, tmp_path / name, *start)
        assert read_record(tmp_path / name)["scaling"] == read_record(run)["scaling"]
    assert "need their rescaling" in attempt(ranks, 1, tmp_path / "raw", *start, "--no-rescale").error
    attempt(ranks, 2, tmp_path / "broken", *flags, "--checkpoint-every", 20, after={30: crash})
    assert "--rescale was True" in attempt(ranks, 2, tmp_path / "broken", "--resume", "--no-rescale").error
    train_on(ranks, 2, tmp_path / "broken", "--resume")
    assert learned(tmp_path / "broken") == learned(run)


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    """Nothing in this graph tells the two classes apart."""
    rare = np.random.default_rng(2).random(1000) < 0.06
    return Tables.draw(1000).store(tmp_path_factory.mktemp("fraud"), label=np.where(rare, "fraud", "legit"))


@pytest.mark.parametrize(("flags", "positive"), [([], "fraud"), (["--positive-class", "legit"], "legit")])
def test_the_rarer_class_is_the_positive_one_unless_another_is_named(ranks, fraud, tmp_path, flags, positive):
    ending = attempt(ranks, 2, tmp_path / "run", *fraud, *SMALL, *flags)
    summary = ending.result.summary
    assert f"the positive class is {positive!r}" in ending.output and summary["positive_class"] == positive
    predict_on(ranks, 1, tmp_path / "run", tmp_path / "out.csv", "--with-labels", "--output", "probabilities")
    rows = [row for row in read_rows(tmp_path / "out.csv") if row["split"] == "test"]
    truth, scores = [row["label"] == positive for row in rows], [float(row[f"probability_{positive}"]) for row in rows]
    assert summary["test_average_precision"] == pytest.approx(average_precision_score(truth, scores), abs=1e-3)
    assert (summary["test_average_precision"] < 0.2) == (positive == "fraud")


def _precision_of_a_constant(world, store):
    graph = dgcn.distribute(store, dgcn.Grid(world))
    return dgcn.score(torch.zeros(len(graph.x), 2), graph, metric="average_precision")


def test_the_library_too_scores_a_stores_rarer_class(ranks, fraud):
    share = np.mean(np.array(Dense.of(open_store(fraud[1])).classes) == "fraud")
    assert ranks.run(2, _precision_of_a_constant, fraud[1]) == pytest.approx([share] * 2)


def test_classes_that_cannot_be_learned_or_named_are_refused(ranks, fraud, tmp_path):
    assert "is 'fraud' or 'legit', not '1'" in attempt(ranks, 2, tmp_path / "a", *fraud, "--positive-class", 1).error
    three = TABLES.store(tmp_path, split=np.where(TABLES.group == 0, "train", "test"))
    assert "for a graph with two classes" in attempt(ranks, 2, tmp_path / "a", *three, "--positive-class", "x").error
    assert "every training vertex has the class 'x'" in attempt(ranks, 2, tmp_path / "a", *three).error


def test_cagnets_preset_learns_on_signed_features(ranks, tmp_path):
    rng, count, raw = np.random.default_rng(0), 3000, tmp_path / "Reddit/raw"
    labels = rng.integers(0, 41, count)
    features = rng.normal(size=(41, 602))[labels] * 0.5 + rng.normal(size=(count, 602))
    features = (features - features.mean(0)) / features.std(0)
    sources, members = rng.integers(0, count, 30_000), [np.flatnonzero(labels == label) for label in range(41)]
    targets = [rng.choice(members[labels[u]]) if rng.random() < 0.75 else rng.integers(count) for u in sources]
    raw.mkdir(parents=True)
    np.savez(raw / "reddit_data.npz", feature=features, label=labels, node_types=np.repeat([1, 2, 3], [2000, 300, 700]))
    adjacency = scipy.sparse.coo_matrix((np.ones(len(sources)), (sources, targets)), (count, count))
    scipy.sparse.save_npz(raw / "reddit_graph.npz", adjacency)
    flags = ["--preset", "cagnet", "--graphname=Reddit", "--root", tmp_path, "--epochs=100", "--midlayer=16"]
    assert train_on(ranks, 4, tmp_path / "run", *flags)["test_accuracy"] > 0.95
    stored = Dense.of(open_store(read_record(tmp_path / "run")["store"])).features
    assert stored == pytest.approx(features / features.sum(1, keepdims=True).clip(min=1), abs=1e-4)
