"""Collectives over torch.distributed's gloo and NCCL back ends, without its global default group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work
from dgcn.comm.local import LocalCommunicator
from dgcn.errors import CommunicationError, UsageError

Connect = Callable[[str, int, int], Any]
"""Builds the back end for a (unique name, rank, size)."""


class _TorchWork:
    def __init__(self, work: Any, traffic: Traffic) -> None:
        self._work = work
        self._phase = traffic.phase

    def wait(self) -> None:
        try:
            self._work.wait()
        except RuntimeError as error:
            raise CommunicationError(f"communication failed during {self._phase}: {error}") from error


class TorchCommunicator(Communicator):
    def __init__(
        self,
        backend: Any,
        transport: str,
        device: torch.device,
        connect: Connect | None = None,
        name: str = "world",
        traffic: Traffic | None = None,
    ) -> None:
        super().__init__(backend.rank(), backend.size(), device, traffic)
        self.transport = transport
        self._backend = backend
        self._connect = connect
        self._name = name
        self._parts: list[Communicator] = []
        self._splits = 0

    @classmethod
    def from_group(cls, group: dist.ProcessGroup) -> TorchCommunicator:
        """Borrow a group made by `init_process_group` or `new_group`."""
        transport = str(dist.get_backend(group))
        on_gpu = transport == "nccl"
        return cls(
            group, transport, torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )

    @classmethod
    def over_gloo(cls, store: dist.Store, rank: int, size: int, address: str, timeout: float) -> TorchCommunicator:
        """Connect `size` ranks through `store`, listening on `address` only."""

        def connect(name: str, rank: int, size: int) -> Any:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=address)]
            options._timeout = timedelta(seconds=timeout)
            return gloo(dist.PrefixStore(name, store), rank, size, options)

        return cls(connect("world", rank, size), "gloo", torch.device("cpu"), connect)

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        self._splits += 1
        members = next(list(group) for group in groups if self.rank in group)
        if len(members) == self.size:
            return self
        if len(members) == 1:
            return LocalCommunicator(self.device, self.traffic)
        if self._connect is None:
            raise UsageError("a borrowed process group cannot be split; start the grid with dgcn.init")
        name = f"{self._name}/{self._splits}.{members[0]}"
        backend = self._connect(name, members.index(self.rank), len(members))
        self._parts.append(TorchCommunicator(backend, self.transport, self.device, self._connect, name, self.traffic))
        return self._parts[-1]

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()
        if self._connect is not None:
            self._backend = None

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, reduction.upper())
        return _TorchWork(self._backend.allreduce([tensor], options), self.traffic)

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        work = self._backend.alltoall_base(output, source, output_rows, source_rows, dist.AllToAllOptions())
        return _TorchWork(work, self.traffic)

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return _TorchWork(self._backend.broadcast([tensor], options), self.traffic)
