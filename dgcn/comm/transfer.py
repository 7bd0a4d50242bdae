"""Bytes between rank 0, which alone touches a run's files, and the other ranks. Every function is collective.

What grows with the number of ranks travels in rounds of a bounded size, so rank 0 never holds all of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
import torch

from dgcn.comm import Communicator, exchange_bytes, gather_json, together

ROUND_BYTES = 4 << 20


def gather_stream(world: Communicator, own: bytes) -> tuple[list[int], Iterator[list[bytes]]]:
    """All ranks' bytes end to end: where each rank's start and stop, and the rounds in which they reach rank 0."""
    bounds = list(accumulate(gather_json(world, len(own)), initial=0))
    starts = (start - bounds[world.rank] for start in range(0, bounds[-1], ROUND_BYTES))
    pieces = (own[max(0, start) : max(0, start + ROUND_BYTES)] for start in starts)
    return bounds, (exchange_bytes(world, [piece, *[b""] * (world.size - 1)]) for piece in pieces)


def scatter_stream(world: Communicator, pieces: Iterable[tuple[int, bytes]]) -> bytes:
    """Those of rank 0's `pieces` that bear this rank's number, joined. An error in making one is raised on all."""
    slices = (
        (rank, piece[at : at + ROUND_BYTES]) for rank, piece in pieces for at in range(0, len(piece), ROUND_BYTES)
    )
    arrived = []
    while True:
        parts, room = [b""] * world.size, ROUND_BYTES
        with together(world):
            for rank, piece in slices if world.rank == 0 else ():
                parts[rank] += piece
                if (room := room - len(piece)) <= 0:
                    break
        arrived.append(exchange_bytes(world, parts)[0])
        if gather_json(world, room > 0)[0]:
            return b"".join(arrived)


def broadcast_bytes(world: Communicator, content: bytes) -> bytes:
    """Rank 0's `content`."""
    length = torch.tensor([len(content)], device=world.device)
    world.broadcast(length, 0, kind="control").wait()
    octets = np.frombuffer(content, np.uint8) if world.rank == 0 else np.zeros(int(length), np.uint8)
    buffer = torch.tensor(octets, device=world.device)
    world.broadcast(buffer, 0, kind="control").wait()
    return buffer.cpu().numpy().tobytes()
