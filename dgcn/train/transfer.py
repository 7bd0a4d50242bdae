"""Bytes between rank 0, which alone touches a run's files, and the other ranks. Every function is collective."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dgcn.comm import Communicator


def gather_bytes(world: Communicator, own: bytes) -> list[bytes]:
    """Every rank's bytes on rank 0, and an empty list elsewhere."""
    arrived = _exchange(world, [own, *[b""] * (world.size - 1)])
    return arrived if world.rank == 0 else []


def scatter_bytes(world: Communicator, parts: Sequence[bytes]) -> bytes:
    """This rank's one of rank 0's `parts`."""
    return _exchange(world, parts if world.rank == 0 else [b""] * world.size)[0]


def broadcast_bytes(world: Communicator, content: bytes) -> bytes:
    """Rank 0's `content`."""
    length = torch.tensor([len(content)], device=world.device)
    world.broadcast(length, 0, kind="control").wait()
    buffer = _as_tensor([content if world.rank == 0 else bytes(int(length))]).to(world.device)
    world.broadcast(buffer, 0, kind="control").wait()
    return buffer.cpu().numpy().tobytes()


def _exchange(world: Communicator, parts: Sequence[bytes]) -> list[bytes]:
    if world.size == 1:
        return list(parts)
    sent, ones = [len(part) for part in parts], [1] * world.size
    counts = torch.empty(world.size, dtype=torch.int64, device=world.device)
    world.all_to_all(counts, torch.tensor(sent, device=world.device), ones, ones, kind="control").wait()
    received = counts.tolist()
    incoming = torch.empty(sum(received), dtype=torch.uint8, device=world.device)
    world.all_to_all(incoming, _as_tensor(parts).to(world.device), received, sent, kind="control").wait()
    return [part.numpy().tobytes() for part in incoming.cpu().split(received)]


def _as_tensor(parts: Sequence[bytes]) -> Tensor:
    joined = bytearray().join(parts)
    return torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0, dtype=torch.uint8)
