import json
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from dgcn.comm import LocalCommunicator
from dgcn.errors import UsageError
from dgcn.train.cli import main
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import run_module
from tests.support.graphs import Case


def settings(line):
    return parse_config(line.split()).flags()


@pytest.mark.parametrize("joiner", ["=", " "])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--midlayer=16 --runcount=3 --accperrank=6 --local_rank=2", "--hidden 16 --runs 3 --gpus-per-node 6"),
        ("--timing=True --normalization=True --activations=True --accuracy=True --download=False", "--timing"),
        (
            "--timing=False --normalization=False --activations=False --accuracy=False --local-rank=0",
            "--no-normalize-adjacency --activation none --eval-every 0",
        ),
        ("--timing --hidden=8 --midlayer=4 --runcount=2 --runs=5", "--timing --hidden 4 --runs 5"),
    ],
)
def test_aliases_mean_our_flags_and_leave_our_defaults(theirs, ours, joiner):
    config = parse_config(f"--graphname=Reddit {theirs}".replace("=", joiner).split())
    assert config.flags() == settings(f"--graph Reddit {ours}")
    assert "--preset cagnet" in config.notes[0]
    assert not config.download_only


@pytest.mark.parametrize("line", ["--graph Reddit --timing", "--graphname Reddit --preset cagnet"])
def test_nothing_is_remarked_without_aliases_or_with_the_preset(line):
    assert parse_config(line.split()).notes == ()


def test_the_preset_outranks_a_file_and_yields_to_flags(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"dropout": 0.3, "hidden": 9}))
    usual, preset = settings("--graph Reddit"), settings(f"--layers 3 --graph Reddit --preset=cagnet --config {file}")
    assert {name: value for name, value in preset.items() if value != usual[name]} == {
        "schedule": "classic",
        "order": "natural",
        "bias": False,
        "dropout": 0,
        "init": "uniform",
        "divide_features": True,
        "hidden": 9,
        "layers": 3,
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timing=maybe", "--timing takes True or False, not 'maybe'"),
        ("--accuracy", "--accuracy takes True or False"),
        ("--midlayer --epochs 2", "--midlayer needs a value"),
        ("--replication=2", "1.5D"),
    ],
)
def test_bad_aliases_are_named(flags, message):
    with pytest.raises(UsageError, match=message):
        settings(f"--graphname=Reddit {flags}")


def test_download_fetches_and_exits(monkeypatch, tmp_path, capsys):
    (tmp_path / "mirror" / "Reddit").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "mirror" / "Reddit" / "reddit.zip", "w") as archive:
        for name in ("reddit_data.npz", "reddit_graph.npz"):
            archive.writestr(name, "never read")
    monkeypatch.setenv("DGCN_MIRROR", (tmp_path / "mirror").as_uri())
    monkeypatch.chdir(tmp_path)
    assert main(["--graphname=Reddit", "--download=True"]) == 0
    assert (tmp_path / "data" / "Reddit" / "raw" / "reddit_graph.npz").read_text() == "never read"
    assert "Reddit is in data/Reddit" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()


def save_edges(root, name, edges, file="data.pt"):
    (root / name / "processed").mkdir(parents=True)
    torch.save(edges, root / name / "processed" / file)


def test_the_preset_starts_a_benchmark_graph_from_uniform_weights(tmp_path, capsys):
    save_edges(tmp_path, "subgraph5", Case().build().edge_index.t().int(), "subgraph5_graph.pt")
    line = f"--graphname=subgraph5 --midlayer=4 --epochs=0 --preset cagnet --root {tmp_path} --out {tmp_path / 'run'}"
    train(LocalCommunicator(), parse_config(line.split()))
    assert "random" in capsys.readouterr().out.replace(str(tmp_path), "")
    first, second = (weights for _, weights in sorted(load_file(tmp_path / "run" / "model.safetensors").items()))
    assert (len(second), first.shape[1]) == (256, 128)
    assert 0 <= first.min() < 0.1 < 0.9 < first.max() < 1


@pytest.mark.cluster
def test_a_launch_line_of_cagnet_runs_after_swapping_the_script(tmp_path):
    save_edges(tmp_path / "data", "Amazon", Case().build().edge_index)
    line = "--accperrank=1 --epochs=2 --graphname=Amazon --timing=True --midlayer=16 --runcount=2 --local_rank=0"
    ours = "--preset cagnet --nproc 4 --device cpu --out run"
    done = run_module("dgcn.train", *line.split(), *ours.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "backward transpose" in done.stdout
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["grid"], len(summary["runs"])) == ("2x2", 2)
    assert (summary["graph"]["num_features"], summary["graph"]["num_classes"]) == (300, 24)
