"""Making ranks agree, and checking that they do. This traffic counts as control, not as gradients."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from dgcn.comm import Communicator, gather_json
from dgcn.errors import DgcnError, UsageError
from dgcn.reducers.wire import as_bytes

_ROUNDING = 1e-2
"""Of a tensor's norm. The sums of two random initialisations are about one norm apart."""


def all_equal(group: Communicator, value: Any) -> bool:
    if group.size == 1:
        return True
    digest = hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=7).digest()
    digests = torch.empty(group.size, dtype=torch.int64, device=group.device)
    own = torch.tensor([int.from_bytes(digest, "little")], device=group.device)
    group.all_gather(digests, own, kind="control").wait()
    return bool((digests == own).all())


def _differences(group: Communicator, facts: Mapping[str, str]) -> list[tuple[str, int, str, str]]:
    """Each (key, rank, rank 0's value, that rank's value) that differs."""
    if all_equal(group, facts):
        return []
    first, *others = gather_json(group, facts)
    return [
        (key, rank, first.get(key, "absent"), theirs.get(key, "absent"))
        for rank, theirs in enumerate(others, 1)
        for key in {**first, **theirs}
        if first.get(key) != theirs.get(key)
    ]


def require_agreement(group: Communicator, facts: Mapping[str, str]) -> None:
    for key, rank, ours, theirs in _differences(group, facts):
        raise UsageError(f"the ranks disagree: {key} is {ours} on rank 0 but {theirs} on rank {rank}")


def compare_replicas(group: Communicator, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Raise on every rank, naming the tensors whose bits differ from rank 0's."""
    checksums = {
        name: hashlib.blake2b(as_bytes(tensor.detach()).cpu().numpy().data, digest_size=16).hexdigest()
        for name, tensor in tensors
    }
    differences = _differences(group, checksums)
    if differences:
        rank = differences[0][1]
        names = ", ".join(name for name, other, _, _ in differences if other == rank)
        raise DgcnError(f"the replicas have diverged: rank {rank} differs from rank 0 in {names}")


@torch.no_grad()
def require_alike(group: Communicator, tensors: Mapping[str, Tensor]) -> None:
    """Raise on every rank if the tensors differ by more than rounding, which hosts of two kinds may do differently."""
    floats = (tensor.float() for tensor in tensors.values())
    marks = torch.stack([torch.stack([tensor.sum(), tensor.norm()]).to(group.device) for tensor in floats])
    extremes = torch.stack([marks, -marks]).nan_to_num(0, 0, 0)
    group.all_reduce(extremes, "max", kind="control").wait()
    spreads, norms = extremes.sum(0).amax(1), extremes[0, :, 1]
    differing = [name for name, apart in zip(tensors, (spreads > _ROUNDING * norms).tolist(), strict=True) if apart]
    if differing:
        raise UsageError(
            f"the ranks hold different values of {', '.join(differing)}; after resetting or loading weights, "
            "call dgcn.wrap or synchronise again, which copies rank 0's"
        )


def broadcast_from_first(group: Communicator, tensors: Iterable[Tensor]) -> None:
    if group.size == 1:
        return
    for tensor in tensors:
        staged = tensor.detach().to(group.device).contiguous()
        group.broadcast(as_bytes(staged), 0, kind="control").wait()
        tensor.detach().copy_(staged)
