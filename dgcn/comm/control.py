"""Small agreements among ranks, carried as JSON so that nothing is unpickled."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dgcn._util.units import name_ranks
from dgcn.comm.base import Communicator
from dgcn.comm.uneven import exchange_bytes
from dgcn.errors import DgcnError, UsageError, error_named


def gather_json(group: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order, on every rank."""
    return [json.loads(part) for part in exchange_bytes(group, [json.dumps(value).encode()] * group.size)]


def all_equal(group: Communicator, value: Any) -> bool:
    """Whether all ranks have the same JSON `value`. Only a checksum travels."""
    if group.size == 1:
        return True
    digest = hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=7).digest()
    digests = torch.empty(group.size, dtype=torch.int64, device=group.device)
    own = torch.tensor([int.from_bytes(digest, "little")], device=group.device)
    group.all_gather(digests, own, kind="control").wait()
    return bool((digests == own).all())


def require_same(world: Communicator, what: str, values: Mapping[str, Any]) -> None:
    """Raise on every rank unless all have the same `values`. `what` is a noun, such as "arguments" or "data"."""
    encoded = {str(key): json.dumps(value, default=str, sort_keys=True) for key, value in values.items()}
    if all_equal(world, encoded):
        return
    everyone = gather_json(world, encoded)
    first, other = everyone[0], next(theirs for theirs in everyone if theirs != everyone[0])
    key = next(key for key in first | other if first.get(key) != other.get(key))
    seen = [theirs.get(key, "missing") for theirs in everyone]
    pair = first.get(key, "missing"), other.get(key, "missing")
    alike = next((at for at, (a, b) in enumerate(zip(*pair, strict=False)) if a != b), 0)
    ranks = {value: name_ranks(rank for rank, own in enumerate(seen) if own == value) for value in pair}
    sides = [f"{value[max(0, alike - 80) :][:100]} on {ranks[value]}" for value in pair]  # the part that differs
    raise UsageError(f"the ranks have different {what}: {key} is {sides[0]}, but {sides[1]}")


@contextmanager
def together(group: Communicator) -> Iterator[None]:
    """Run a block that has no collectives; a `DgcnError` or `OSError` on any rank is raised on all of them."""
    failure: Exception | None = None
    try:
        yield
    except (DgcnError, OSError) as error:
        failure = error
    report = None if failure is None else [type(failure).__name__, str(failure)]
    for reported in gather_json(group, report):
        if reported is not None:
            name, message = reported
            raise error_named(name)(message) from failure
