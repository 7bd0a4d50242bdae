"""A table whose keys are cut into one range for each rank, so that no rank holds all of it. Collective."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from dgcn.comm import Communicator, exchange


def to_owners(world: Communicator, keys: np.ndarray, bounds: Sequence[int]) -> np.ndarray:
    """Of all ranks' keys, those from `bounds[rank]` up to `bounds[rank + 1]`, in no order. May sort `keys` in place."""
    if world.size == 1:
        return keys
    keys.sort()
    return _exchange(world, keys, _cuts(keys, bounds))[0]


def ask_owners(
    world: Communicator, keys: np.ndarray, bounds: Sequence[int], answer: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """For each of a vector of keys, the value that `answer` gives on the rank that owns it."""
    if world.size == 1:
        return answer(keys)
    distinct, places = np.unique(keys, return_inverse=True)
    asked, counts = _exchange(world, distinct, _cuts(distinct, bounds))
    return _exchange(world, answer(asked), np.cumsum(counts)[:-1])[0][places]


def _cuts(ascending: np.ndarray, bounds: Sequence[int]) -> np.ndarray:
    return np.searchsorted(ascending, np.array(bounds[1:-1], ascending.dtype))


def _exchange(world: Communicator, values: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, list[int]]:
    octets = torch.from_numpy(values.view(np.uint8).reshape(len(values), values.itemsize))
    arrived, counts = exchange(world, octets.tensor_split(cuts.tolist()), kind="control")
    return arrived.numpy().reshape(-1).view(values.dtype), counts
