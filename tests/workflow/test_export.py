"""`dgcn export` gives `predict`'s numbers from the same raw files, where dgcn cannot be imported."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dgcn.config.model import MODELS as BUILT_IN
from dgcn.export.__main__ import main as export
from dgcn.export.scorer.command import main as score
from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from tests.support.runs import read_rows, snapshot
from tests.workflow.support import MODELS, fit, stored_as_trained

COUNT = 60
NUMBERS, EVERYTHING = {"feature_columns": "age,income"}, {"categorical": "city", "feature_lists": None}
WEIGHTS = {"weight_column": "strength"}

CASES = {  # the graph's flags, and the run's
    "gcn": (NUMBERS | WEIGHTS | {"duplicates": "sum"}, {}),
    "sage": (EVERYTHING | {"impute": "mean", "standardize": True}, {"aggr": "max", "norm": "batch"}),
    "gin": (NUMBERS | {"normalize_features": True, "directed": True, "duplicates": "sum"}, {"residual": True}),
    "gat": (EVERYTHING | {"impute": "zero", "directed": True, "reverse": True}, {"heads": 2, "norm": "layer"}),
    "gatv2": (NUMBERS | {"divide_features": True, "duplicates": "sum"}, {"bias": False, "layers": 3}),
    "transformer": (NUMBERS | {"label_column": "price", "task": "regression"}, {"residual": True}),
    "mlp": (NUMBERS | {"label_column": "tags", "task": "multilabel"}, {"residual": True, "norm": "batch"}),
    "mlp plain": (NUMBERS | {"label_column": "buys"}, {"bias": False, "rescale": False}),
    "appnp": (NUMBERS | WEIGHTS | {"duplicates": "mean", "directed": True}, {"hops": 3, "embedding_dim": 3}),
    "gcn2": (NUMBERS | WEIGHTS | {"duplicates": "min"}, {"theta": 1.0, "dtype": None}),
    "gcn unnormalised": (NUMBERS | WEIGHTS | {"duplicates": "max"}, {"normalize_adjacency": False, "layers": 1}),
    "gcn random": ({"features": None, "random_features": 5}, {"activation": "none"}),
    "gcn arrays": ({"standardize": True}, {}),
    "gcn headerless": ({"label_column": "3", "categorical": "2", "no_header": "features"}, {}),
    "lightgcn": ({"features": None, "task": "link", "bipartite": True}, {"embedding_dim": 4, "hidden": None}),
    "sage links": (NUMBERS | {"task": "link", "label_column": None}, {"decoder": "mlp"}),
    "Net": (NUMBERS | WEIGHTS | {"duplicates": "sum"}, {"model": f"{MODELS}:Net:gain=2"}),
    "Lazy": (NUMBERS, {"model": f"{MODELS}:Lazy", "hidden": None}),
    "Table": (NUMBERS, {"model": f"{MODELS}:Table", "hidden": None}),
}


def write_files(folder, name, seed):
    """A graph with repeated edges and self-loops. Returns the flags that name its files."""
    folder.mkdir(parents=True)
    rng, flags = np.random.default_rng(seed), CASES[name][0]
    ids, ends = np.array([f"v{index}" for index in range(COUNT)]), rng.integers(COUNT, size=(2, 300))
    ends[:, :COUNT] = np.arange(COUNT), np.roll(np.arange(COUNT), 1)
    nodes = pd.DataFrame({"id": ids, "age": rng.normal(40, 9, COUNT), "income": rng.lognormal(1, 0.5, COUNT)})
    nodes = nodes.assign(
        city=rng.choice(["Oslo", "Lima, Peru", "7", "", f"new{seed}"], COUNT),
        gaps=np.where(rng.random(COUNT) < 0.2, np.nan, rng.random(COUNT)),
        vector=[str(rng.random(3).tolist()) for _ in ids],
        words=[" ".join(map(str, {5, *rng.integers(5, size=rng.integers(1, 4))})) for _ in ids],
        label=np.array(["=a", "b", "c"])[np.arange(COUNT) % 3],
    )
    others = {
        "price": 9 + rng.random(COUNT),
        "tags": rng.choice(["x;y", "y", "z;x"], COUNT),
        "buys": ends[0, :COUNT] % 2,
    }
    nodes = nodes.assign(**{title: values for title, values in others.items() if title == flags.get("label_column")})
    edges = pd.DataFrame({"strength": rng.uniform(0.1, 1, 300), "to": ids[ends[1]], "from": ids[ends[0]]})
    if "arrays" in name:
        arrays = {"node_features": nodes[["age", "income"]], "node_labels": np.arange(COUNT) % 3, "edges": ends.T}
        np.savez(folder / "graph.npz", **arrays)
        return {"edges": str(folder / "graph.npz")}
    if "headerless" in name:
        nodes, edges = nodes[["id", "age", "city", "label"]], edges[["from", "to"]]
    else:
        nodes = nodes[rng.permutation(nodes.columns)] if seed else nodes
    nodes.sample(frac=1, random_state=seed).to_csv(folder / "nodes.csv", index=False, header="headerless" not in name)
    edges.to_csv(folder / "edges.tsv", sep="\t", index=False, header="headerless" not in name)
    if "features" in flags:
        nodes[["id", "label"]].to_csv(folder / "labels.csv", index=False)
        return {
            "edges": str(folder / "edges.tsv"),
            **({} if "task" in flags else {"labels": str(folder / "labels.csv")}),
        }
    return {"edges": str(folder / "edges.tsv"), "features": str(folder / "nodes.csv")}


def exported(folder, name):
    """Trains and exports, and returns the run."""
    flags, settings = CASES[name]
    store = write_store(GraphRequest(**flags | write_files(folder / "then", name, 0)), folder / "store")
    run = fit(store.path, folder / "run", **{"model": name.split()[0], "hidden": 8, "lr": 0.05} | settings)
    named = ["--model", settings["model"]] if "model" in settings else []
    assert export(["--run", str(run.path), "--out", str(folder / "export"), "--quiet", *named]) == 0
    return run


WITHOUT_DGCN = """
import json, runpy, sys
sys.modules.update(dict.fromkeys(["dgcn", "pandas", "pyarrow", "safetensors", "scipy"]))
for folder, arguments in json.loads(sys.argv[1]):
    sys.argv, sys.path[0] = ["score.py", *arguments], folder
    try:
        runpy.run_path(folder + "/score.py", run_name="__main__")
    except SystemExit as end:
        assert not end.code, folder
"""


def test_every_model_and_transform_scores_as_predict_does(tmp_path):
    assert {name.split()[0] for name in CASES} >= set(BUILT_IN)
    commands, expected = [], {}
    for name, (flags, _) in CASES.items():
        run, folder = exported(tmp_path / name, name), tmp_path / name
        files = write_files(folder / "now", name, 1)
        own = {flag: flags.get(flag) for flag in ("no_header", "label_column")}
        own |= {"split_fractions": "1,0,0"} if flags.get("task") == "link" else {}
        store = stored_as_trained(run.path, folder / "new", **files, **own)
        arguments = [f"--{flag}={path}" for flag, path in files.items() if flag != "labels"]
        asked = {"output": "classes" if flags.get("task") == "regression" else "probabilities"}
        if flags.get("task") == "link":
            asked, arguments = {"pairs": files["edges"]}, [*arguments, f"--pairs={files['edges']}"]
        if name == "mlp plain":
            asked, arguments = asked | {"threshold": "validation"}, [*arguments, "--threshold=validation"]
        run.predict(folder / "expected.csv", graph=store, quiet=True, threads=1, **asked)
        commands.append([str(folder / "export"), [*arguments, f"--out={folder / 'found.csv'}"]])
        shutil.rmtree(run.path)

    command = [sys.executable, "-c", WITHOUT_DGCN, json.dumps(commands)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for name in CASES:
        found, expected = (pd.read_csv(tmp_path / name / f"{each}.csv") for each in ("found", "expected"))
        found, expected = (each.set_index("id").sort_index() if "id" in each else each for each in (found, expected))
        pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=0, obj=name)
        assert expected.iloc[:, -1].nunique() > 9, name


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    exported(folder, "gcn")
    return folder


@pytest.mark.parametrize("change", ["weights", "direction", "scaling"])
def test_an_export_that_was_altered_scores_nothing(plain, tmp_path, capsys, change):
    folder = shutil.copytree(plain / "export", tmp_path / "export")
    assert score(folder, ["--check"]) == 0
    about, weights = json.loads((folder / "model.json").read_text()), dict(np.load(folder / "weights.npz"))
    about["edges"]["directed"] = change == "direction"
    about["scaling"] = {} if change == "scaling" else about["scaling"]
    weights["convs.1.bias"][0] += 0.01 * (change == "weights")
    (folder / "model.json").write_text(json.dumps(about))
    np.savez(folder / "weights.npz", **weights)
    files = [f"--edges={plain}/then/edges.tsv", f"--features={plain}/then/nodes.csv", f"--out={tmp_path}/out.csv"]
    assert score(folder, files) == 1 and "from those that dgcn gave" in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


NODES, EDGES = "id,age,income\n0,30,1\n1,40,2\n2,50,3\n", "from,to,strength\n0,1,1\n1,2,2\n"


@pytest.mark.parametrize(
    ("nodes", "edges", "cause"),
    [
        (
            "\ufeff" + NODES.replace(",", "; ").replace("\n", "\r\n\r\n"),
            "# a comment\n" + EDGES.replace(",", " "),
            None,
        ),
        (NODES, "to,strength,from,year\n1,1,0,9\n2,2,1,9\n", None),
        (NODES.replace("income", "wage"), EDGES, "one column 'income'"),
        (NODES.replace("40", ""), EDGES, "row 1 are missing"),
        (NODES.replace("40", '"4,5"'), EDGES, "'4,5' in column 'age' is not a number"),
        (NODES + "2,1,1\n", EDGES, "several rows for one vertex"),
        (NODES + "3,1\n", EDGES, "row 5 has 2 cells"),
        (NODES, EDGES + "2,7,1\n", "names the vertex '7'"),
        (NODES, EDGES + "0,2,-1\n", "not negative"),
        (NODES, "from,to\n0,1\n", "has no column 'strength'"),
        (NODES, "a,b,c,strength\n0,1,2,1\n", "--source-column and --target-column"),
        (NODES, "", "is empty"),
    ],
)
def test_a_file_gives_the_clean_files_scores_or_a_message(plain, tmp_path, capsys, nodes, edges, cause):
    def scored(name, *texts):
        for role, text in zip(("features", "edges"), texts, strict=True):
            (tmp_path / role).write_text(text, encoding="utf-8")
        files = [f"--{role}={tmp_path / role}" for role in ("features", "edges")]
        return score(plain / "export", [*files, f"--out={tmp_path / name}"]) or read_rows(tmp_path / name)

    assert scored("found.csv", nodes, edges) == (1 if cause else scored("clean.csv", NODES, EDGES))
    assert (cause or "") in capsys.readouterr().err


def test_nothing_but_an_export_is_replaced(plain, tmp_path, capsys):
    out = shutil.copytree(plain / "export", tmp_path / "export")
    flags = ["--run", str(plain / "run"), "--out"]
    assert export([*flags, str(out)]) == 2 and "add --overwrite" in capsys.readouterr().err
    (plain / "run/model.safetensors").chmod(0o600)
    assert export([*flags, str(out), "--overwrite"]) == 0 and out.stat().st_mode & 0o77 == 0
    (out / "notes.txt").write_text("mine")
    before = snapshot(tmp_path), snapshot(plain / "run")
    for place in (out, tmp_path, plain / "run"):
        assert export([*flags, str(place), "--overwrite"]) == 2
    assert (snapshot(tmp_path), snapshot(plain / "run")) == before


def test_a_models_other_files_go_along_unless_they_need_dgcn(plain, tmp_path, capsys):
    shutil.copy(MODELS, tmp_path / "their_layers.py")
    (tmp_path / "mine.py").write_text("from their_layers import Net\n")
    run = fit(plain / "store", tmp_path / "run", model=f"{tmp_path}/mine.py:Net")
    flags = ["--run", str(run.path), "--out", str(tmp_path / "export"), "--overwrite"]
    assert export(flags) == 2 and "if you trust it" in capsys.readouterr().err
    assert export([*flags, "--model", f"{tmp_path}/mine.py:Net"]) == 0
    assert set(snapshot(tmp_path / "export/model_code")) >= {"mine.py", "their_layers.py"}
    (tmp_path / "mine.py").write_text("import dgcn\nfrom their_layers import Net\n")
    assert export([*flags, "--model", f"{tmp_path}/mine.py:Net"]) == 2 and "imports dgcn" in capsys.readouterr().err
