"""From the user's units to those that a model learns well in: (value − mean) / scale for each column."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from dgcn.comm import Communicator, together
from dgcn.partition.moments import Moments
from dgcn.partition.source import TRAIN, VertexRows
from dgcn.partition.spill import spans
from dgcn.partition.store import Store

Scaling = Mapping[str, list[float]]
"""`feature_mean` with `feature_scale`, and `target_mean` with `target_scale`; each pair only if it applies."""

_BLOCK_VALUES = 1 << 19


def fit_scaling(world: Communicator, store: Store, vertices: VertexRows, split: int) -> dict[str, list[float]]:
    """Over the split's training vertices, of which `vertices` are this rank's slice. Collective."""
    facts, columns = store.facts, _columns_with_units(store)
    features, targets = Moments(int(columns.sum())), Moments(facts.num_classes * (facts.task == "regression"))
    if not len(features.mean) and not len(targets.mean):
        return {}
    largest = np.zeros(len(features.mean))
    first, last = store.slice_bounds(world.size)[world.rank : world.rank + 2]
    with together(world):
        trains = (vertices.splits[:, split] == TRAIN) | (facts.task == "link")
        if len(targets.mean):
            targets.add(vertices.labels[trains])
        for start, stop in spans(last - first, max(1, _BLOCK_VALUES // facts.num_features)) if columns.any() else ():
            block = store.read_features(first + start, first + stop)[:, columns]
            features.add(block[trains[start:stop]])
            largest = np.maximum(largest, np.abs(block).max(axis=0))
    scaling: dict[str, np.ndarray] = {}
    if columns.any():
        mean, scale = np.zeros(len(columns)), np.ones(len(columns))
        mean[columns], scale[columns] = _mean_and_scale(world, features, largest)
        scaling |= {"feature_mean": mean, "feature_scale": scale}
    if len(targets.mean):
        mean, scale = _mean_and_scale(world, targets, np.abs(targets.mean))
        scaling |= {"target_mean": mean, "target_scale": scale}
    return {name: values.astype(np.float32).tolist() for name, values in scaling.items()}


def scale_features(features: np.ndarray, scaling: Scaling) -> np.ndarray:
    """In place."""
    if "feature_mean" in scaling:
        features -= np.array(scaling["feature_mean"], np.float32)
        features /= np.array(scaling["feature_scale"], np.float32)
    return features


def target_units(scaling: Scaling, device: torch.device) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The mean and the scale."""
    if "target_mean" not in scaling:
        return None
    return torch.tensor(scaling["target_mean"], device=device), torch.tensor(scaling["target_scale"], device=device)


def _columns_with_units(store: Store) -> np.ndarray:
    """A table's numbers, unless the user has chosen a transform. Arrays and named graphs are taken as prepared."""
    features = store.schema["features"]
    if not features["encoding"] or any(step["name"] != "impute" for step in features["steps"]):
        return np.zeros(features["width"], bool)
    specs = features["encoding"]["columns"]
    return np.repeat([spec["kind"] in ("number", "values") for spec in specs], [spec["width"] for spec in specs])


def _mean_and_scale(world: Communicator, own: Moments, largest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def over_ranks(*rows: np.ndarray, maximum: bool = False) -> np.ndarray:
        values = torch.from_numpy(np.stack(rows)).to(world.device)
        world.all_reduce(values, "max" if maximum else "sum", kind="control").wait()
        return values.cpu().numpy()

    count, total = over_ranks(own.count, own.count * own.mean)
    mean = total / np.maximum(count, 1)
    variance = over_ranks(own.squares + own.count * (own.mean - mean) ** 2)[0] / np.maximum(count, 1)
    negated_least, most, largest = over_ranks(-own.least, own.most, largest, maximum=True)
    least, most = np.where(count > 0, -negated_least, 0), np.where(count > 0, most, 0)
    # A constant is not centred, since a column of ones carries the degrees. A column of two values, which alone
    # reaches this variance, becomes 0 and 1: standardising would blow up a rare flag.
    cases = [least == most, variance >= (mean - least) * (most - mean) * (1 - 1e-9)]
    scale = np.select(cases, [largest, most - least], np.sqrt(variance)).astype(np.float32)
    return np.select(cases, [0, least], mean), np.where((scale > 0) & np.isfinite(scale), scale, 1)
