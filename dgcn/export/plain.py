"""A trained run in the scorer's terms."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dgcn
from dgcn.export.scorer.model import RANDOM_FEATURES, Scorer
from dgcn.partition.store import Store
from dgcn.partition.tables import words
from dgcn.runs.graph import own_request, own_store
from dgcn.runs.models import reads_features
from dgcn.trained.run import TrainedRun

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Plain:
    about: dict[str, Any]
    weights: dict[str, Tensor]
    ids: list[str] | None
    """In the graph's original order, if the weights hold a row for each vertex."""

    @classmethod
    def of(cls, run: TrainedRun) -> Plain:
        assert run.weights is not None
        schema = run.record.schema
        weights, ids = {name: tensor.load() for name, tensor in run.weights.tensors.items()}, None
        is_random = reads_features(run.settings, schema) and schema["features"]["random_seed"] is not None
        if is_random or "vertices" in run.record.identity:
            store = own_store(run.stored, own_request(run.stored))
            order, ids = in_original_order(store)
            if is_random:
                weights[RANDOM_FEATURES] = torch.from_numpy(store.read_features(0, len(ids))[order])
        return cls(_describe(run) | {"has_ids": ids is not None}, weights, ids)


def plain_model(run: TrainedRun) -> Scorer:
    plain = Plain.of(run)
    with torch.random.fork_rng(devices=[]):  # The network's own first weights are thrown away.
        return Scorer(plain.about, plain.weights, plain.ids, run.users.module.cpu() if run.users else None)


def in_original_order(store: Store) -> tuple[np.ndarray, list[str]]:
    """The positions of the vertices, and their ids."""
    count = store.facts.num_vertices
    order = np.argsort(store.read_vertices(0, count).origins)
    return order, list(map(str, store.read_ids(0, count)[order].tolist()))


def _describe(run: TrainedRun) -> dict[str, Any]:
    schema, settings, users = run.record.schema, run.settings, run.users
    inputs = list(users.inputs) if users else ["x", "edge_index", *["edge_weight"] * settings.weighs_edges]
    # A saved PyG Data counts each repeat of an edge, as PyG does.
    is_pygs = schema["weighted"] and str(run.stored.flags.get("graph")).endswith((".pt", ".pth"))
    return {
        "format_version": FORMAT_VERSION,
        "dgcn": dgcn.__version__,
        "task": run.facts["task"],
        "class_names": schema["class_names"],
        "positive_class": run.positive_class if run.has_two_classes else None,
        "threshold": run.summary.get("threshold"),
        "model": asdict(settings) | {"model": settings.architecture()["model"]},
        "inputs": inputs,
        "users": None,
        "num_vertices": run.facts["num_vertices"],
        "num_sources": run.facts.get("num_sources", 0),
        "reads_features": reads_features(settings, schema),
        "features": schema["features"],
        "scaling": run.record.scaling,
        "edges": {
            **{name: schema[name] for name in ("directed", "reverse", "weighted")},
            "needs_weights": schema["weighted"] and bool({"edge_weight", "data"} & set(inputs)),
            "duplicates": schema["duplicates"] or ("sum" if is_pygs else "merge"),
            "columns": schema["edge_columns"],
            "sides": schema.get("sides", []),
        },
        "words": {"source": sorted(words.SOURCE), "target": sorted(words.TARGET), "missing": list(words.MISSING)},
    }
