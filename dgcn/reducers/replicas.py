"""Making ranks agree, and checking that they do. This traffic counts as control, not as gradients."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dgcn.comm import Communicator, all_equal, gather_json
from dgcn.errors import DgcnError, UsageError
from dgcn.reducers.wire import as_bytes

_ROUNDING = 1e-2
"""Of a tensor's norm. The sums of two random initialisations are about one norm apart."""


def compare_replicas(group: Communicator, tensors: Mapping[str, Tensor], tolerance: float) -> None:
    """Raise on every rank, naming the tensors that are further from rank 0's than this share of their norm."""
    if group.size == 1:
        return
    checksums = {
        name: hashlib.blake2b(as_bytes(tensor.detach()).cpu().numpy().data, digest_size=16).hexdigest()
        for name, tensor in tensors.items()
    }
    if all_equal(group, checksums):
        return
    first, *others = gather_json(group, checksums)
    differing = {name for theirs in others for name, _ in first.items() ^ theirs.items()}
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
