"""A reducer's state as a flat mapping of tensors, and back, on the same or another number of ranks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from dgcn.comm import Communicator
from dgcn.errors import DataError
from dgcn.reducers.memory import MOMENTUM, RESIDUAL, State
from dgcn.reducers.step import ReducerCore
from dgcn.reducers.wire import Statistics

VERSION = 1
_PREFIX = "memory/"

Saved = Mapping[str, Tensor]


def json_tensor(value: Any) -> Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def read_json(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def save(reducer: ReducerCore) -> dict[str, Tensor]:
    about = {
        "version": VERSION,
        "reducer": reducer.name,
        "ranks": reducer.group.size,
        "seed": reducer.seed,
        "compressed_steps": reducer.compressed_steps,
        "deferred": reducer.deferred,
        # Left out, because it depends on timing and equal runs should save equal states.
        "totals": {**asdict(reducer.totals), "slow_buckets": 0},
    }
    saved = {"reducer": json_tensor(about)}
    for name, state in reducer.states.items():
        saved.update((f"{_PREFIX}{key}/{name}", detached(value)) for key, value in state.items())
    return saved


def own_state(state: Saved | Sequence[Saved], group: Communicator) -> Saved:
    return state if isinstance(state, Mapping) else next(shared_out(state, group.size, [group.rank]))


def shared_out(states: Sequence[Saved], size: int, ranks: Iterable[int]) -> Iterator[dict[str, Tensor]]:
    """The states that these `ranks` of `size` take up, from those of all ranks of an earlier run.

    Each of `states` is looked at in turn and then let go, so they may be loaded on demand.
    """
    if not len(states):
        raise DataError("no rank's reducer state was given")
    if (saved_by := _about(states[0])[1]) != len(states):
        raise DataError(f"the reducer state was saved by {saved_by} ranks, but {len(states)} states were given")
    shares = {} if saved_by == size else _equal_shares(states, size)
    for rank in ranks:
        own = {**states[rank % saved_by], **shares}
        if saved_by != size:
            own["reducer"] = json_tensor(read_json(own["reducer"]) | {"ranks": size})
        yield own


def load(reducer: ReducerCore, state: Saved | Sequence[Saved]) -> None:
    size = reducer.group.size
    own = own_state(state, reducer.group)
    name, ranks, seed, compressed_steps, totals, deferred = _about(own)
    entries = {key: value for key, value in own.items() if key.startswith(_PREFIX)}
    if entries and name != reducer.name:
        raise DataError(f"the saved state holds the memory of reducer {name}, which {reducer.name} cannot take over")
    if ranks != size and any(map(_is_additive, entries)):
        raise DataError(f"the reducer state was saved by {ranks} ranks, not {size}; pass a list of all their states")
    states: dict[str, State] = {}
    for key, value in entries.items():
        _, entry, parameter = key.split("/", 2)
        states.setdefault(parameter, {})[entry] = detached(value)
    reducer.states, reducer.caches = states, {}
    reducer.seed, reducer.compressed_steps, reducer.totals = seed, compressed_steps, totals
    reducer.deferred = deferred


def _about(state: Saved) -> tuple[str, int, int, int, Statistics, bool]:
    try:
        about = read_json(state["reducer"])
        if about["version"] == VERSION:
            totals = Statistics(**about["totals"])
            deferred = about.get("deferred", False)  # the first release did not record it
            return about["reducer"], about["ranks"], about["seed"], about["compressed_steps"], totals, deferred
    except (KeyError, TypeError, ValueError) as error:
        raise DataError("this is not a reducer's state, or it is damaged") from error
    raise DataError(f"the reducer state has version {about['version']}, and this dgcn reads version {VERSION}")


def _is_additive(key: str) -> bool:
    return key.startswith((f"{_PREFIX}{RESIDUAL}/", f"{_PREFIX}{MOMENTUM}/"))


def _equal_shares(states: Sequence[Saved], size: int) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    dtypes: dict[str, torch.dtype] = {}
    for state in states:
        for key in filter(_is_additive, state):
            value = state[key]
            sums[key] = value.double() + sums.get(key, 0)
            dtypes[key] = value.dtype
    return {key: (total / size).to(dtypes[key]) for key, total in sums.items()}
