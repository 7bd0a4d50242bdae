"""Test scores on a 2×2 grid, beside the same models trained by PyG in one process.

Both sides read the same store and keep the weights of their best validation score. They draw their own initial
weights and dropout. On tolokers, seed k also takes the dataset's split k.
"""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from sklearn import metrics
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.typing import WITH_TORCH_SPARSE

from dgcn._util.metric_names import chosen_metric
from dgcn.config.model import ATTENTION
from dgcn.export.scorer.networks import make_pyg_model
from dgcn.partition import ensure_store
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.train.config import TrainConfig, parse_config
from scripts.bench.batch import run_batch
from scripts.bench.common import print_table

CITATION_GAT = (
    "--model gat --hidden 64 --heads 8 --dropout 0.6 --input-dropout 0.6 --attention-dropout 0.6 --lr 0.005 "
    "--weight-decay 5e-4 --divide-features"
)
RECIPES = {
    "cora-gcn": ("Cora", "--hidden 16 --weight-decay 5e-4 --epochs 200"),
    "citeseer-appnp": ("CiteSeer", "--model appnp --hidden 32 --weight-decay 5e-4 --epochs 100"),
    "photo-gcn": ("amazon_photo", "--norm batch --hidden 32 --epochs 50"),
    "photo-sage": ("amazon_photo", "--model sage --hidden 32 --epochs 50"),
    "tolokers-gcn": ("tolokers", "--residual --norm layer --layers 3 --hidden 32 --dropout 0.2 --epochs 300"),
    "ppi-gcn": ("PPI", "--hidden 64 --class-weights balanced --epochs 100"),
    "cora-gat": ("Cora", f"{CITATION_GAT} --epochs 200"),
    "citeseer-gat": ("CiteSeer", f"{CITATION_GAT} --epochs 200"),
    "tolokers-gat": ("tolokers", "--model gat --residual --norm layer --hidden 32 --dropout 0.2 --epochs 200"),
}
ORACLES = {
    "accuracy": lambda y, out: (out.argmax(1) == y).double().mean().item(),
    "roc_auc": lambda y, out: metrics.roc_auc_score(y, out[:, 1] - out[:, 0]),
    "micro_f1": lambda y, out: metrics.f1_score(y, out > 0, average="micro"),
}


def write_ppi(folder: Path, out: Path) -> Path:
    """Each line of PPI.cmty lists one label's members."""
    edges = np.loadtxt(folder / "PPI.ungraph", dtype=np.int64)
    members = [list(map(int, line.split())) for line in (folder / "PPI.cmty").read_text().splitlines()]
    labels = np.zeros((edges.max() + 1, len(members)), np.int64)
    for label, vertices in enumerate(members):
        labels[vertices, label] = 1
    features = np.random.default_rng(0).standard_normal((len(labels), 128), np.float32)
    np.savez(out, edges=edges, node_labels=labels, node_features=features)
    return out


def read_whole(config: TrainConfig) -> tuple[Data, str]:
    """The graph, with the fastest adjacency that PyG has here, and its metric."""
    store = ensure_store(config.data)
    facts, size = store.facts, store.facts.num_vertices
    rows, vertices = store.read_edges(0, size), store.read_vertices(0, size)
    ends = np.stack([rows.columns, np.repeat(np.arange(size), np.diff(rows.offsets))])
    if config.model.model in ("sage", "gin", "transformer"):  # the other models give every vertex a loop anyway
        ends = np.concatenate([ends, np.tile(rows.loop_rows, (2, 1))], 1)
    arrays = {"x": store.read_features(0, size), "edge_index": ends, "y": vertices.labels}
    arrays["roles"] = vertices.splits[:, config.model.split]
    data = Data(**{name: torch.from_numpy(array) for name, array in arrays.items()})
    if config.model.model in ATTENTION:
        data.adj_t = data.edge_index
    else:
        data = ToSparseTensor(layout=None if WITH_TORCH_SPARSE else torch.sparse_csr)(data)
    return data, chosen_metric(config.model.metric, facts.task, facts.num_classes)


def train_in_pyg(config: TrainConfig) -> float:
    data, metric = read_whole(config)
    train, validation, test = (data.roles == role for role in (TRAIN, VALIDATION, TEST))
    y = data.y[train]
    torch.manual_seed(config.loop.seed)
    model = make_pyg_model(asdict(config.model), data.num_features, y.shape[1] if y.dim() == 2 else int(y.max()) + 1)
    for module in model.modules():
        if hasattr(module, "cached"):
            module.cached = True
    optimizer = torch.optim.Adam(model.parameters(), config.updates.lr, weight_decay=config.updates.weight_decay)
    history = []
    for epoch in range(1, config.loop.epochs + 1):
        optimizer.zero_grad()
        out = model.train()(functional.dropout(data.x, config.model.input_dropout), data.adj_t)[train]
        if y.dim() == 1:
            functional.cross_entropy(out, y).backward()
        else:
            functional.binary_cross_entropy_with_logits(out, y, pos_weight=(1 - y).sum(0) / y.sum(0)).backward()
        optimizer.step()
        if epoch % config.loop.eval_every == 0:
            with torch.no_grad():
                out = model.eval()(data.x, data.adj_t)
            history.append([ORACLES[metric](data.y[mask], out[mask]) for mask in (validation, test)])
    return max(history, key=lambda scores: scores[0])[1]


def command_lines(name: str, root: Path, seeds: int, scratch: Path) -> list[list[str]]:
    graph, recipe = RECIPES[name]
    paths = {"amazon_photo": "gnn_benchmark/amazon_photo.npz", "tolokers": "heterophilous/tolokers.npz"}
    path = write_ppi(root / "ppi", scratch / "ppi.npz") if graph == "PPI" else root / paths.get(graph, graph)
    flags = ["--graph", str(path), *recipe.split(), "--eval-every", "5"]
    return [[*flags, "--seed", str(seed), "--split", str(seed * (graph == "tolokers"))] for seed in range(seeds)]


def measure(name: str, root: Path, seeds: int, scratch: Path) -> list[str]:
    graph, recipe = RECIPES[name]
    lines = command_lines(name, root, seeds, scratch)
    metric = read_whole(parse_config(lines[0]))[1]
    ours = [run.summary[f"test_{metric}"] for run in run_batch(4, [[*line, "--grid", "2x2"] for line in lines])]
    theirs = [train_in_pyg(parse_config(line)) for line in lines]
    cells = [f"{100 * fmean(scores):.1f} ± {100 * stdev(scores):.1f}" for scores in (ours, theirs)]
    return [graph, f"`{recipe}`", metric, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder of small real graphs")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 11), metavar="N")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = (measure(name, options.root, options.seeds, Path(scratch)) for name in options.recipes)
        print_table(["Graph", "Flags", "Metric", "dgcn, 2×2", "PyG"], rows)


if __name__ == "__main__":
    main()
