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


def compare_replicas(group: Communicator, tensors: Mapping[str, Tensor], tolerance: float) -> None:
    """Raise on every rank, naming the tensors that are further from rank 0's than this share of their norm."""
    if group.size == 1:
        return
    checksums = {
        name: hashlib.blake2b(as_bytes(tensor.detach()).cpu().numpy().data, digest_size=16).hexdigest()
        for name, tensor in tensors.items()
    }
    differing = {name for name, *_ in _differences(group, checksums)}
    if not differing:
        return
    own = [name for name, tensor in tensors.items() if name in differing and _is_apart(group, tensor, tolerance)]
    for rank, names in enumerate(gather_json(group, own)):
        if names:
            raise DgcnError(f"the replicas have diverged: rank {rank} differs from rank 0 in {', '.join(names)}")


def _is_apart(group: Communicator, tensor: Tensor, tolerance: float) -> bool:
    """Collective: whether this rank's tensor is too far from rank 0's."""
    own, first = tensor.detach(), tensor.detach().clone()
    broadcast_from_first(group, [first])
    if not tolerance:
        return not torch.equal(as_bytes(own), as_bytes(first))
    if not torch.equal(own.isfinite(), first.isfinite()):
        return True
    own, first = (each.double().nan_to_num(0, 0, 0) for each in (own, first))
    return bool((own - first).norm() > tolerance * first.norm())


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
