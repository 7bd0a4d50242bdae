"""Prediction files, held against plain PyG and against the run's own summary."""

import gzip
import json
import shutil
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch_geometric.nn.models import GCN as PygGCN

import dgcn
from dgcn.layout import GridShape
from dgcn.predict import stream, writers
from dgcn.predict.job import predict
from dgcn.predict.options import parse_config
from tests.support.commands import run_module, train_on
from tests.support.graphs import Case, assert_matches
from tests.support.runs import attempt, crash, ending_of, predict_on, read_rows, save_arrays, save_store, snapshot

CASE = Case(vertices=150, edges=600, features=6, classes=4, weighted=True)
MODEL = ["--hidden", 10, "--epochs", 12, "--lr", 0.05]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return save_store(CASE.build().as_pyg(), tmp_path_factory.mktemp("graph") / "graph")


@pytest.fixture(scope="module")
def run(ranks, graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_on(ranks, 2, folder, "--graph", graph, *MODEL)
    return folder


@torch.no_grad()
def in_pyg(run, case=CASE, outputs=CASE.classes):
    """The last hidden layer and the outputs."""
    data, model = case.build().as_pyg(), PygGCN(case.features, 10, 2, outputs).eval()
    model.load_state_dict(load_file(run / "model.safetensors"))
    edges = data.edge_index, data.edge_weight
    return model.convs[0](data.x, *edges).relu(), model(data.x, *edges)


def numbers(rows, prefix):
    return torch.tensor([[float(row[name]) for name in row if name.startswith(prefix)] for row in rows])


@pytest.mark.parametrize("shape", ["1x1", "2x1", "1x3", "2x2"])
def test_probabilities_equal_pyg_s_on_any_grid(ranks, run, tmp_path, shape):
    out = tmp_path / "new" / "out.csv"
    flags = ["--grid", shape, "--output", "probabilities"]
    assert predict_on(ranks, GridShape.parse(shape).size, run, out, *flags).error is None
    rows, logits = read_rows(out), in_pyg(run)[1]
    assert list(rows[0]) == ["id", "prediction", *(f"probability_{number}" for number in range(4))]
    assert [int(row["id"]) for row in rows] == list(range(CASE.vertices))
    assert [int(row["prediction"]) for row in rows] == logits.argmax(1).tolist()
    assert_matches(numbers(rows, "probability_"), logits.softmax(1), "probabilities")


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, "--normalize-features --activation-bits 4"),
        (4, "--schedule classic"),
        (1, "--preset cagnet --normalization False --activations False --accuracy True"),
        (3, "--dtype bf16"),
        (2, "--model sage --norm batch --residual --layers 3"),
        (2, "--model appnp"),
        (2, "--model transformer --heads 2 --edge-dropout 0.2"),
    ],
)
def test_accuracy_from_the_file_equals_the_summary_s(ranks, graph, tmp_path, size, flags):
    summary = train_on(ranks, size, tmp_path / "run", "--graph", graph, *MODEL, *flags.split())
    predict_on(ranks, 3, tmp_path / "run", tmp_path / "out.csv")
    data, rows = CASE.build().as_pyg(), read_rows(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("id,prediction\n0,")
    for split in ("train", "val", "test"):
        right = [
            int(row["prediction"]) == data.y[int(row["id"])] for row in rows if data[f"{split}_mask"][int(row["id"])]
        ]
        assert int(sum(right)) / len(right) == summary[f"{split}_accuracy"]


def test_attention_is_pyg_s_for_each_edge_under_the_users_ids(ranks, run, tmp_path):
    data, names = CASE.build().as_pyg(), [f"v{number:03}" for number in range(CASE.vertices)]
    edges = torch.cat([data.edge_index, data.edge_index[:, :40]], 1)
    (tmp_path / "edges.csv").write_text("source,target\n" + "".join(f"{names[u]},{names[v]}\n" for u, v in edges.t()))
    lines = (
        f"{name},{label},{','.join(map(str, row))}\n"
        for name, label, row in zip(names, data.y.tolist(), data.x.tolist(), strict=True)
    )
    (tmp_path / "vertices.csv").write_text("id,label,a,b,c,d,e,f\n" + "".join(lines))
    files = [
        "--edges",
        tmp_path / "edges.csv",
        "--features",
        tmp_path / "vertices.csv",
        "--directed",
        "--duplicates",
        "sum",
    ]
    train_on(ranks, 1, tmp_path / "run", *files, *MODEL, "--model", "gat", "--heads", 2, "--attention-dropout", 0.5)
    ending = predict_on(ranks, 4, tmp_path / "run", tmp_path / "out.csv", "--output", "attention", piece_bytes=20_000)

    model, expected = dgcn.load(tmp_path / "run").model, []
    mean, scale = (torch.tensor(model.about["scaling"][name]) for name in ("feature_mean", "feature_scale"))
    x = (data.x - mean) / scale
    for conv in model.network.convs:
        x, ((sources, targets), weights) = conv(x, edges, return_attention_weights=True)
        x, order = x.relu(), (targets * CASE.vertices + sources).argsort()
        expected.append(weights[order])
    rows = read_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["source", "target", "layer_0_head_0", "layer_0_head_1", "layer_1_head_0"]
    assert [(row["source"], row["target"]) for row in rows] == [(names[sources[i]], names[targets[i]]) for i in order]
    assert_matches(numbers(rows, "layer"), torch.cat(expected, 1), "attention")
    assert f"{len(rows):,} edges" in ending.output
    assert (
        "gcn model, which has no attention"
        in predict_on(ranks, 2, run, tmp_path / "a.csv", "--output", "attention").error
    )


def test_with_labels_gives_the_split_that_the_run_used(ranks, graph, tmp_path):
    summary = train_on(ranks, 1, tmp_path / "run", "--graph", graph, *MODEL, "--split-fractions", "0.5,0.1,0.2")
    predict_on(ranks, 2, tmp_path / "run", tmp_path / "out.csv", "--with-labels")
    rows = read_rows(tmp_path / "out.csv")
    assert [int(row["label"]) for row in rows] == CASE.build().y.tolist()
    assert {row["split"] for row in rows} == {"", "train", "val", "test"}
    assert (
        np.mean([row["label"] == row["prediction"] for row in rows if row["split"] == "test"])
        == summary["test_accuracy"]
    )


@pytest.mark.parametrize("output", ["classes", "probabilities", "embeddings"])
def test_all_formats_hold_the_same_values(ranks, run, tmp_path, output):
    for name in ("out.csv", "out.csv.gz", "out.parquet", "out.npy"):
        assert predict_on(ranks, 3, run, tmp_path / name, "--output", output, piece_bytes=3000).error is None
    hidden, logits = in_pyg(run)
    expected = {"classes": logits.argmax(1), "probabilities": logits.softmax(1), "embeddings": hidden}[output]
    array = torch.from_numpy(np.load(tmp_path / "out.npy"))
    assert array.dtype == expected.dtype
    assert_matches(array, expected, output)

    prefix = {"classes": "prediction", "probabilities": "probability_", "embeddings": "embedding"}[output]
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    columns = torch.tensor([table[name].to_pylist() for name in table.column_names if name.startswith(prefix)])
    assert torch.equal(columns.transpose(0, 1).reshape(array.shape), array)
    assert torch.equal(numbers(read_rows(tmp_path / "out.csv"), prefix).reshape(array.shape), array.float())
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()) == (tmp_path / "out.csv").read_bytes()
    assert table["id"].to_pylist() == np.load(tmp_path / "out.ids.npy").tolist() == list(range(CASE.vertices))


def _sizes_of_pieces(world, argv):
    sizes, write = [], writers.Writer.write

    def counted(writer, rows):
        sizes.append(len(rows.ids))
        write(writer, rows)

    with mock.patch.object(stream, "PIECE_BYTES", 1000), mock.patch.object(writers.Writer, "write", counted):
        predict(world, parse_config(argv))
    return sizes


def test_rank_0_holds_one_bounded_piece_at_a_time(ranks, run, tmp_path):
    argv = ["--run", str(run), "--out", str(tmp_path / "out.npy"), "--output", "embeddings", "--quiet"]
    first, *others = ranks.run(3, _sizes_of_pieces, argv)
    assert sum(first) == CASE.vertices
    assert max(first) * 10 * 4 <= 1000
    assert others == [[], []]


@pytest.mark.parametrize("case", [Case(vertices=40, features=6, weighted=True, seed=9), Case(2, 3, 6, weighted=True)])
def test_a_new_graph_needs_no_labels(ranks, run, tmp_path, case):
    data = case.build().as_pyg()
    del data.y, data.train_mask, data.val_mask, data.test_mask
    flags = ["--graph", save_arrays(data, tmp_path / "new.npz"), "--output", "probabilities"]
    assert predict_on(ranks, 4, run, tmp_path / "out.npy", *flags).error is None
    assert_matches(torch.from_numpy(np.load(tmp_path / "out.npy")), in_pyg(run, case)[1].softmax(1), "probabilities")
    assert "needs labels" in predict_on(ranks, 2, run, tmp_path / "out.csv", *flags, "--with-labels").error


def trained_on_columns(ranks, folder, labels, task):
    data = CASE.build().as_pyg()
    data.y = labels
    return train_on(ranks, 2, folder / "run", "--graph", save_store(data, folder / "graph", task=task), *MODEL)


def test_a_multi_label_run_writes_sets_of_labels(ranks, tmp_path):
    labels = (CASE.build().x[:, :3] > 0).float()
    summary = trained_on_columns(ranks, tmp_path, labels, "multilabel")
    for name in ("out.csv", "out.parquet"):
        predict_on(ranks, 3, tmp_path / "run", tmp_path / name, "--output", "probabilities", "--with-labels")
    logits, rows = in_pyg(tmp_path / "run", outputs=3)[1], read_rows(tmp_path / "out.csv")
    sets = [row.nonzero().flatten().tolist() for row in logits > 0]
    assert [row["prediction"] for row in rows] == [";".join(map(str, chosen)) for chosen in sets]
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist() == sets
    assert_matches(numbers(rows, "probability_"), logits.sigmoid(), "probabilities")
    pairs = [
        [set(row[name].split(";")) - {""} for name in ("prediction", "label")] for row in rows if row["split"] == "test"
    ]
    micro_f1 = 2 * sum(len(ours & true) for ours, true in pairs) / sum(len(ours) + len(true) for ours, true in pairs)
    assert micro_f1 == pytest.approx(summary["test_micro_f1"])


@pytest.mark.parametrize(("targets", "header"), [(1, ["prediction"]), (2, ["prediction_0", "prediction_1"])])
def test_a_regression_writes_values_in_the_labels_units(ranks, tmp_path, targets, header):
    labels = CASE.build().x[:, :targets] * 3 + 10
    summary = trained_on_columns(ranks, tmp_path, labels, "regression")
    predict_on(ranks, 3, tmp_path / "run", tmp_path / "out.csv")
    rows = read_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["id", *header]
    errors = (numbers(rows, "prediction") - labels)[CASE.build().as_pyg().test_mask]
    assert errors.abs().mean().item() == pytest.approx(summary["test_mae"], rel=1e-5)
    refusal = predict_on(ranks, 2, tmp_path / "run", tmp_path / "out.csv", "--output", "probabilities").error
    assert "a regression, which has no probabilities" in refusal


def test_the_run_s_graph_is_found_again_or_missed_aloud(ranks, tmp_path):
    graph, run, out = save_arrays(CASE.build().as_pyg(), tmp_path / "graph.npz"), tmp_path / "run", tmp_path / "out.csv"
    train_on(ranks, 1, run, "--graph", graph, "--directed", *MODEL)
    store = json.loads((run / "run.json").read_text())["store"]
    graph.rename(tmp_path / "away.npz")
    assert predict_on(ranks, 2, run, out).error is None  # from the store alone
    expected = out.read_bytes()

    shutil.rmtree(store)
    assert "is no longer where it was" in predict_on(ranks, 2, run, out).error
    (tmp_path / "away.npz").rename(graph)
    assert predict_on(ranks, 2, run, out).error is None  # from the files alone
    assert out.read_bytes() == expected

    save_arrays(Case(features=6, classes=4).build().as_pyg(), graph)
    shutil.rmtree(store)
    assert "has changed since" in predict_on(ranks, 2, run, out).error
    assert out.read_bytes() == expected
    assert not list(tmp_path.glob("*.partial"))


def test_an_unfinished_run_predicts_from_its_checkpoint(ranks, graph, run, tmp_path):
    flags = ["--graph", graph, *MODEL, "--resume", "--checkpoint-every", 6]
    attempt(ranks, 2, tmp_path / "run", *flags, after={2: crash})
    assert "has no trained weights" in predict_on(ranks, 2, tmp_path / "run", tmp_path / "out.csv").error
    attempt(ranks, 2, tmp_path / "run", *flags, after={12: crash})
    before = snapshot(tmp_path / "run")
    assert "has not finished" in predict_on(ranks, 2, tmp_path / "run", tmp_path / "out.csv").output
    assert [int(row["prediction"]) for row in read_rows(tmp_path / "out.csv")] == in_pyg(run)[1].argmax(1).tolist()
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.npy"])
def test_a_full_disk_fails_on_every_rank_and_keeps_the_earlier_file(ranks, run, tmp_path, name):
    predict_on(ranks, 1, run, tmp_path / name)
    before = snapshot(tmp_path)
    error = predict_on(
        ranks, 2, run, tmp_path / name, "--output", "embeddings", piece_bytes=3000, disk_bytes=2000
    ).error
    assert error.startswith(f"cannot write {tmp_path / name}")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", None, "is not a run folder"),
        ("run.json", '{"format_version": 3}', "upgrade dgcn"),
        (
            "run.json",
            '{"format_version": 1, "identity": {}, "facts": {}, "schema": {}, "store": "", "world_size": 1}',
            "is damaged",
        ),
        ("config.json", None, "it has no config.json"),
        ("config.json", '{"hidden": "wide"}', "hidden takes a whole number"),
        ("config.json", '{"hidden": 3}', "is for another model"),
        ("model.safetensors", "half", "is damaged"),
    ],
)
def test_a_damaged_run_is_named(ranks, run, tmp_path, name, content, cause):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_text(content)
    assert cause in predict_on(ranks, 2, copy, tmp_path / "out.csv").error
    assert not (tmp_path / "out.csv").exists()


def test_weights_that_are_not_the_summary_s_are_refused(ranks, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert "warning" not in predict_on(ranks, 1, copy, tmp_path / "out.csv").output
    save_file(
        {name: 2 * tensor for name, tensor in load_file(run / "model.safetensors").items()}, copy / "model.safetensors"
    )
    assert "is not the file that summary.json describes" in predict_on(ranks, 1, copy, tmp_path / "out.csv").error
    train_on(ranks, 1, copy, "--resume")
    assert (copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--out", "a.xlsx"], "must end in one of"), (["--out", "a.npy", "--with-labels"], "one array")],
)
def test_impossible_outputs_are_refused_at_once(flags, cause):
    assert cause in ending_of(parse_config, ["--run", "absent", *flags]).error


@pytest.mark.cluster
def test_the_command_starts_its_own_ranks(run, tmp_path):
    done = run_module("dgcn", "predict", "--run", run, "--out", tmp_path / "out.csv", "--nproc", 2)
    assert (done.returncode, done.stderr, done.stdout.count("wrote")) == (0, "", 1)
    assert [int(row["prediction"]) for row in read_rows(tmp_path / "out.csv")] == in_pyg(run)[1].argmax(1).tolist()
