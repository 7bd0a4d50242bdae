"""A check that all ranks are about to do the same thing. Scripts need it, since any of their lines may communicate."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from dgcn._util.caller import users_line
from dgcn._util.units import name_ranks
from dgcn.comm.base import Communicator
from dgcn.comm.control import gather_json
from dgcn.errors import UsageError

_MARK_UNIT = 1e-6
_MARK_TOLERANCE = 1e-2
"""Hosts of two kinds may round differently."""


def meet(
    world: Communicator, what: str, history: int = 0, numbers: tuple[int, int] = (0, 0), mark: Tensor | None = None
) -> list[list[int]]:
    """Raise on every rank unless all have come for `what`; return the ranks' first numbers, and their second.

    Every meeting is one message of one size, so ranks that have parted ways still pair up here, before any data moves.

    Args:
        history: a hash of how the operands were computed.
        mark: a scalar that sums up values which must be the same on all ranks.
    """
    if world.size == 1:
        return [[number] for number in numbers]
    world.traffic.has_met = True
    own = torch.tensor([hash((zlib.crc32(what.encode()), history)), 0, *numbers], device=world.device)
    if mark is not None:
        own[1] = mark / _MARK_UNIT
    everyone = own.new_empty(world.size, len(own))
    world.all_gather(everyone, own, kind="control").wait()
    digests, marks, *columns = everyone.t().tolist()
    if len(set(digests)) > 1:
        places = gather_json(world, f"{what} at {users_line()}")
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        first, second = (
            f"{places[rank]} on {name_ranks(peer for peer, digest in enumerate(digests) if digest == digests[rank])}"
            for rank in (0, other)
        )
        operands = " with other operands" * (places[0] == places[other])
        raise UsageError(
            f"the ranks have parted ways: {first}, but {second}{operands}. All ranks must compute the same lines, "
            "so put only the printing or saving of results under `if grid.rank == 0`"
        )
    if (max(marks) - min(marks)) * _MARK_UNIT > _MARK_TOLERANCE:
        raise UsageError(
            f"the ranks hold different values of a plain tensor that was used before {what} at {users_line()}. Seed "
            "all ranks alike, and make models and random tensors after dgcn.distribute; dgcn.wrap copies rank 0's "
            "weights"
        )
    return columns
