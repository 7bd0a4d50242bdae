"""From whatever the caller has to a communicator."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from dgcn.comm import Communicator, LocalCommunicator
from dgcn.comm.torch_transport import TorchCommunicator
from dgcn.errors import UsageError
from dgcn.launch.discovery import discover

TIMEOUT = 30.0


def communicator_for(group: Any, timeout: float | None) -> Communicator:
    """`group` is a communicator, a grid, a torch process group or None."""
    group = getattr(group, "world", group)
    if isinstance(group, Communicator):
        if timeout is not None:
            raise UsageError("a grid keeps the timeout that it was started with, so the reducer takes none")
        return group
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            if (size := discover().size) > 1:  # each would train alone, and nothing would say so
                raise UsageError(f"this job has {size} ranks but no default process group; give the reducer the grid")
            return LocalCommunicator()
        group = dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError("this rank is not a member of the process group given to the reducer")
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group must be a grid, a communicator, a torch process group or None, not {group!r}")
    return TorchCommunicator.from_group(group, timeout or TIMEOUT)
