"""Bytes between rank 0, which alone touches a run's files, and the other ranks. Every function is collective."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from dgcn.comm import Communicator, exchange_bytes


def gather_bytes(world: Communicator, own: bytes) -> list[bytes]:
    """Every rank's bytes on rank 0, and an empty list elsewhere."""
    arrived = exchange_bytes(world, [own, *[b""] * (world.size - 1)])
    return arrived if world.rank == 0 else []


def scatter_bytes(world: Communicator, parts: Sequence[bytes]) -> bytes:
    """This rank's one of rank 0's `parts`."""
    return exchange_bytes(world, parts if world.rank == 0 else [b""] * world.size)[0]


def broadcast_bytes(world: Communicator, content: bytes) -> bytes:
    """Rank 0's `content`."""
    length = torch.tensor([len(content)], device=world.device)
    world.broadcast(length, 0, kind="control").wait()
    octets = np.frombuffer(content, np.uint8) if world.rank == 0 else np.zeros(int(length), np.uint8)
    buffer = torch.tensor(octets, device=world.device)
    world.broadcast(buffer, 0, kind="control").wait()
    return buffer.cpu().numpy().tobytes()
