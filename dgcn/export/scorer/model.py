"""The network, with all that training did to its inputs and outputs."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MLP

from .edges import settled
from .networks import make_pyg_model

DESCRIPTION, WEIGHTS, IDS, CODE = "model.json", "weights.npz", "ids.json", "model_code"
RANDOM_FEATURES = "random features"
"""Among the weights, a table for a run that had no features of its own."""


class Scorer(nn.Module):
    """`scorer(x, edge_index, edge_weight)` gives logits, a regression's values, or for links each vertex's vector.

    It takes a graph as its files have it: features before any transform, and edges as they were listed.

    Attributes:
        network: the plain PyG model inside.
        class_names: of the columns of its output.
        ids: if it holds a row for each vertex, their ids. Only those can be scored, and `x` may be None.
        about: the contents of model.json.
    """

    def __init__(
        self, about: dict[str, Any], weights: Mapping[str, Tensor], ids: list[str] | None, users: nn.Module | None
    ) -> None:
        super().__init__()
        self.about, self.class_names, self.ids = about, about["class_names"], ids
        weights = dict(weights)
        self.random_features: Tensor | None
        self.register_buffer("random_features", weights.pop(RANDOM_FEATURES, None))
        self.network: Any = _our_network(about) if users is None else users
        self.network.load_state_dict(weights)
        self.eval()

    def forward(self, x: Tensor | None, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        about, x = self.about, self._inputs(x)
        rules, inputs = about["edges"], about["inputs"]
        if rules["needs_weights"] and edge_weight is None:
            raise ValueError("the model was trained on weighted edges, and these have no weights")
        given = edge_weight.float() if rules["weighted"] and edge_weight is not None else None
        edges, weights = settled(edge_index, given, len(x), rules)
        for part in self.network.modules():  # With cached=True, PyG's layers would stay with their first graph.
            vars(part).update({name: None for name in vars(part) if name.startswith("_cached_")})
        if inputs == ["data"]:
            outputs = self.network(Data(x, edges, edge_weight=weights))
        else:
            weighted = {"edge_weight": weights} if "edge_weight" in inputs and weights is not None else {}
            outputs = self.network(*(x, edges)[: len(inputs)], **weighted)
        outputs = outputs.view(len(x), -1)
        if (outputs.shape[1], len(self.class_names)) == (1, 2):
            outputs = nn.functional.pad(outputs, (1, 0))  # one logit, as for a sigmoid
        if "target_mean" in (scaling := about["scaling"]):
            outputs = outputs * outputs.new_tensor(scaling["target_scale"]) + outputs.new_tensor(scaling["target_mean"])
        return outputs

    def probabilities(self, outputs: Tensor) -> Tensor:
        if (task := self.about["task"]) not in ("multiclass", "multilabel"):
            raise ValueError(f"a {task} task has no probabilities")
        return outputs.softmax(1) if task == "multiclass" else outputs.sigmoid()

    def score_pairs(self, vectors: Tensor, pairs: Tensor) -> Tensor:
        """For links: a logit for each of `pairs`, which is `[2, pairs]`."""
        products = vectors[pairs[0]] * vectors[pairs[1]]
        return self.network.decoder(products)[:, 0] if self.about["model"]["decoder"] == "mlp" else products.sum(1)

    def _inputs(self, x: Tensor | None) -> Tensor:
        about, parts = self.about, []
        if about["reads_features"]:
            if self.random_features is not None and x is not None:
                raise ValueError("the model was trained on random features, which it holds itself; give None for x")
            parts.append(self._transformed(x) if self.random_features is None else self.random_features)
            if self.ids is not None and len(parts[0]) != len(self.ids):
                raise ValueError(f"the model needs the features of its own {len(self.ids):,} vertices, in their order")
        if about["model"]["embedding_dim"]:
            parts.append(self.network.embedding.weight)
        return torch.cat(parts, 1)

    def _transformed(self, x: Tensor | None) -> Tensor:
        width, scaling = self.about["features"]["width"], self.about["scaling"]
        if x is None or x.dim() != 2 or x.shape[1] != width:
            raise ValueError(f"the model takes {width:,} features, not {None if x is None else list(x.shape)}")
        x = x.float()
        for step in self.about["features"]["steps"]:
            if step["name"] == "impute":
                x = torch.where(x.isnan(), x.new_tensor(step["values"]), x)
            elif step["name"] == "standardize":
                x = (x - x.new_tensor(step["mean"])) / x.new_tensor(step["scale"])
            else:
                x = x - step["minimum"]
                x = x / x.sum(1, keepdim=True).clamp(min=1)
        if not x.isfinite().all():
            raise ValueError(f"the features in row {int((~x.isfinite()).any(1).nonzero()[0])} are missing or infinite")
        if "feature_mean" in scaling:
            x = (x - x.new_tensor(scaling["feature_mean"])) / x.new_tensor(scaling["feature_scale"])
        return x


def load(folder: str | os.PathLike[str] = Path(__file__).parents[1]) -> Scorer:
    """By default from the folder that holds this package. For a model of your own, it runs the code that lies there."""
    folder = Path(folder)
    about = json.loads((folder / DESCRIPTION).read_bytes())
    ids = json.loads((folder / IDS).read_bytes()) if about["has_ids"] else None
    with np.load(folder / WEIGHTS) as arrays:
        weights = {name: torch.from_numpy(arrays[name]) for name in arrays}
    return Scorer(about, weights, ids, about["users"] and _users_network(folder / CODE, **about["users"]))


def _our_network(about: Mapping[str, Any]) -> nn.Module:
    config = about["model"]
    width = about["features"]["width"] * about["reads_features"] + config["embedding_dim"]
    network = make_pyg_model(config, width, len(about["class_names"]) or config["hidden"])
    if config["embedding_dim"]:
        network.embedding = nn.Embedding(about["num_vertices"], config["embedding_dim"])
    if config["decoder"] == "mlp":
        vectors = width if config["model"] == "lightgcn" else config["hidden"]
        network.decoder = MLP([vectors, config["hidden"], 1], norm=None)
    return network


def _users_network(code: Path, home: str, name: str, arguments: str) -> nn.Module:
    sys.path.append(str(code))
    try:
        if home.endswith(".py"):
            found: Any = importlib.util.spec_from_file_location(f"_exported_{Path(home).stem}", code / home)
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(module)
        else:
            module = importlib.import_module(home)
        return getattr(module, name)(**ast.literal_eval(arguments))
    finally:
        sys.path.remove(str(code))
