"""Collectives over torch.distributed's gloo and NCCL back ends, without its global default group."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work
from dgcn.comm.local import LocalCommunicator
from dgcn.errors import CommunicationError, UsageError, is_out_of_memory

_NCCL_GRACE_SECONDS = 5.0
"""NCCL's watchdog aborts the process, so it fires only after the heartbeat has had time to name a silent rank."""


@dataclass(frozen=True)
class _Fabric:
    """What a communicator shares with all that are split from it."""

    transport: str
    device: torch.device
    timeout: float | None
    connect: Callable[[str, int, int], Any] | None = None
    """Builds the back end for a (unique name, rank, size). A borrowed group has none."""
    queue: Any = None
    """The CUDA stream that puts the collectives of all groups in one order, without which NCCL can deadlock."""

    def explain(self, error: RuntimeError, phase: str) -> Exception:
        if is_out_of_memory(error):  # of the transport's own buffers, so this rank is the cause
            return MemoryError(str(error))
        if self.timeout and re.search(r"timed? ?out", str(error), re.IGNORECASE):
            return CommunicationError(f"timed out after {self.timeout:g} s during {phase}")
        # Without gloo's source position and its advice.
        reason = re.sub(r"\[\S+:\d+\] ", "", str(error).partition("\n")[0]).partition(". ")[0]
        return CommunicationError(f"communication failed during {phase} ({reason})")


class _TorchWork:
    def __init__(self, work: Any, tensors: Sequence[Tensor], fabric: _Fabric, phase: str) -> None:
        self._pending: tuple[Any, Sequence[Tensor], _Fabric] | None = (work, tensors, fabric)
        self._phase = phase

    def wait(self) -> None:
        if self._pending is not None:
            work, _, fabric = self._pending
            try:
                work.wait()
            except RuntimeError as error:
                raise fabric.explain(error, self._phase) from error
            self._pending = None


class TorchCommunicator(Communicator):
    def __init__(self, backend: Any, fabric: _Fabric, name: str = "world", traffic: Traffic | None = None) -> None:
        super().__init__(backend.rank(), backend.size(), fabric.device, traffic)
        self.transport = fabric.transport
        self._open: tuple[Any, _Fabric] | None = (backend, fabric)
        self._name = name
        self._parts: list[Communicator] = []
        self._splits = 0

    @classmethod
    def from_group(cls, group: dist.ProcessGroup, timeout: float | None = None) -> TorchCommunicator:
        """Borrow a group made by `init_process_group` or `new_group`. Without `timeout`, the group's own holds."""
        if "nccl" in str(dist.get_backend_config(group)) and torch.cuda.is_available():
            return cls(group, _Fabric("nccl", torch.device("cuda", torch.cuda.current_device()), timeout))
        return cls(group, _Fabric("gloo", torch.device("cpu"), timeout))

    @classmethod
    def over_gloo(cls, store: dist.Store, rank: int, size: int, address: str, timeout: float) -> TorchCommunicator:
        """Connect `size` ranks through `store`, listening on `address` only."""
        gloo: Any = dist.ProcessGroupGloo
        with _patient_threads():
            device = gloo.create_device(hostname=address)

        def connect(name: str, rank: int, size: int) -> Any:
            options = gloo._Options()
            options._devices, options._timeout = [device], timedelta(seconds=timeout)
            return gloo(dist.PrefixStore(name, store), rank, size, options)

        return cls._join(_Fabric("gloo", torch.device("cpu"), timeout, connect), "world", rank, size, Traffic())

    @classmethod
    def over_nccl(cls, store: dist.Store, rank: int, size: int, timeout: float) -> TorchCommunicator:
        """Connect `size` ranks through `store`, each on its current CUDA device."""
        if not dist.is_nccl_available():
            raise UsageError(f"torch {torch.__version__} was built without NCCL; pass --backend gloo")
        nccl: Any = dist.ProcessGroupNCCL
        device = torch.device("cuda", torch.cuda.current_device())

        def connect(name: str, rank: int, size: int) -> Any:
            options = nccl.Options()
            options._timeout = timedelta(seconds=timeout + _NCCL_GRACE_SECONDS)
            backend = nccl(dist.PrefixStore(name, store), rank, size, options)
            backend.eager_connect_single_device(device)  # or the first step would block on it, in no fixed order
            return backend

        fabric = _Fabric("nccl", device, timeout, connect, torch.cuda.Stream(device))
        return cls._join(fabric, "world", rank, size, Traffic())

    @classmethod
    def _join(cls, fabric: _Fabric, name: str, rank: int, size: int, traffic: Traffic) -> TorchCommunicator:
        if fabric.connect is None:
            raise UsageError("a borrowed process group cannot be split; start the grid with dgcn.start")
        try:
            return cls(fabric.connect(name, rank, size), fabric, name, traffic)
        except RuntimeError as error:
            raise fabric.explain(error, traffic.phase) from error

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        self._splits += 1
        members = next(list(group) for group in groups if self.rank in group)
        if len(members) == self.size:
            return self
        if len(members) == 1:
            return LocalCommunicator(self.device, self.traffic)
        name = f"{self._name}/{self._splits}.{members[0]}"
        self._parts.append(self._join(self._opened()[1], name, members.index(self.rank), len(members), self.traffic))
        return self._parts[-1]

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()
        if self._open is not None and self._open[1].connect is not None:
            if self.transport == "nccl":
                self._open[0].shutdown()
            self._open = None

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, reduction.upper())
        return self._start("allreduce", [tensor], [[tensor]], options)

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        arguments = [output, source, output_rows, source_rows]
        return self._start("alltoall_base", [output, source], arguments, dist.AllToAllOptions())

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start("broadcast", [tensor], [[tensor]], options)

    def _start(self, collective: str, tensors: list[Tensor], arguments: list[Any], options: Any) -> Work:
        backend, fabric = self._opened()
        if fabric.connect is None and fabric.timeout:
            options.timeout = timedelta(seconds=fabric.timeout)
        try:
            if fabric.queue is None:
                work = getattr(backend, collective)(*arguments, options)
            else:
                fabric.queue.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(fabric.queue):
                    work = getattr(backend, collective)(*arguments, options)
                    work.wait()  # holds back the queue, but neither the host nor the stream that computes
        except dist.DistError as error:
            raise fabric.explain(error, self.traffic.phase) from error
        return _TorchWork(work, tensors, fabric, self.traffic.phase)

    def _opened(self) -> tuple[Any, _Fabric]:
        if self._open is None:
            raise CommunicationError("the communicator has been closed")
        return self._open


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started inside do not pre-empt others when they wake.

    gloo's socket thread spins while another holds a connection's lock. When every core is busy, it would pre-empt the
    holder and spin through its time slice, which makes small collectives four times slower.
    """
    changed = False
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
