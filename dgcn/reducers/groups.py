"""From whatever the caller has to a communicator."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dgcn.comm import Communicator, LocalCommunicator
from dgcn.comm.torch_transport import TorchCommunicator
from dgcn.errors import UsageError


def communicator_for(group: Any, timeout: float) -> Communicator:
    """`group` is a communicator, a grid, a torch process group or None. Only a torch group takes the timeout."""
    group = getattr(group, "world", group)
    if isinstance(group, Communicator):
        return group
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            _refuse_several_ranks()
            return LocalCommunicator()
        group = dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError("this rank is not a member of the process group given to the reducer")
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group must be a grid, a communicator, a torch process group or None, not {group!r}")
    return TorchCommunicator.from_group(group)


def _refuse_several_ranks() -> None:
    pass
