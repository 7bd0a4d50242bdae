"""Whether a graph's features lie where those of the training graph did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dgcn.comm import Communicator
from dgcn.partition.hashing import mix

_MOST_FEATURES = 1 << 16
_SAMPLED_VALUES, _LEAST_ROWS = 1 << 21, 1024
_COLUMNS_AT_ONCE = 1024
_CHANCE = 6
"""A difference of fewer standard errors than this may be that of two samples."""
_SPREAD_FACTOR, _SURE_FACTOR = 3, 20
_MOST_NAMED = 8

Statistics = dict[str, Any]
"""The sample's `count`, and for each feature its `mean`, standard `deviation` and `spread`, the mean distance from the
mean. A few huge values sway the spread less than the deviation."""


def sample_of(features: np.ndarray, origins: np.ndarray, num_vertices: int) -> np.ndarray | None:
    """A copy of some rows, which are the same on any grid; None if there are too many features to keep account of."""
    if not 0 < features.shape[1] <= _MOST_FEATURES:
        return None
    step = max(1, num_vertices // max(_LEAST_ROWS, _SAMPLED_VALUES // features.shape[1]))
    return features[mix(origins) % np.uint64(step) == 0]


def statistics_of(world: Communicator, sample: np.ndarray) -> Statistics:
    """Over all ranks' rows. Collective."""

    def total(values: np.ndarray) -> np.ndarray:
        tensor = torch.from_numpy(values).to(world.device)
        world.all_reduce(tensor, kind="control").wait()
        return tensor.cpu().numpy()

    sums = total(np.append(sample.sum(0, dtype=np.float64), len(sample)))
    count = max(1, int(sums[-1]))
    mean, distances = sums[:-1] / count, np.empty((2, sample.shape[1]))
    for start in range(0, sample.shape[1], _COLUMNS_AT_ONCE):
        span = slice(start, start + _COLUMNS_AT_ONCE)
        block = np.abs(sample[:, span] - mean[span])
        distances[:, span] = block.sum(0), np.square(block).sum(0)
    spread, variance = total(distances) / count
    columns = {"mean": mean, "deviation": np.sqrt(variance), "spread": spread}
    return {"count": count} | {name: [float(f"{x:.6g}") for x in values] for name, values in columns.items()}


def moved_features(trained: Statistics, now: Statistics, names: Sequence[str] | None) -> list[dict[str, Any]]:
    """Those whose mean has moved by more than a deviation, or whose spread has changed threefold, beyond chance."""
    mean, deviation, spread = (np.array([trained[name], now[name]]) for name in ("mean", "deviation", "spread"))
    chance = _CHANCE * deviation.max(0) * np.sqrt(1 / trained["count"] + 1 / now["count"])
    chance = np.maximum(chance, 1e-5 * np.abs(mean).max(0))  # The figures are rounded.
    shifted = np.abs(mean[1] - mean[0]) > np.maximum(deviation[0], chance)
    stretched = (spread.max(0) > _SPREAD_FACTOR * spread.min(0)) & (np.ptp(spread, axis=0) > chance)
    # In a column with a long tail, chance would hide even a change of units.
    stretched |= (spread[1] > _SURE_FACTOR * spread[0]) & (spread[0] > 1e-5 * np.abs(mean[0]))
    return [
        {
            "feature": names[column] if names else column,
            "trained": {name: trained[name][column] for name in ("mean", "deviation")},
            "now": {name: now[name][column] for name in ("mean", "deviation")},
        }
        for column in np.flatnonzero(shifted | stretched).tolist()
    ]


def drift_warning(moved: Sequence[dict[str, Any]]) -> str:
    def line(each: dict[str, Any]) -> str:
        then, now = ("{mean:.3g} ± {deviation:.3g}".format(**each[when]) for when in ("trained", "now"))
        return f"column {each['feature']!r} from {then} to {now}"

    more = f"; and {len(moved) - _MOST_NAMED:,} more" if len(moved) > _MOST_NAMED else ""
    return f"features have moved far from the training graph's: {'; '.join(map(line, moved[:_MOST_NAMED]))}{more}"
