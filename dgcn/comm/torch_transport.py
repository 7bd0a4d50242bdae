"""Collectives over torch.distributed's gloo and NCCL back ends, without its global default group."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work
from dgcn.comm.local import LocalCommunicator
from dgcn.comm.nccl import NcclBackends, nccl_cause
from dgcn.errors import CommunicationError, UsageError, is_out_of_memory


@dataclass(frozen=True)
class _Fabric:
    """What a communicator shares with all that are split from it."""

    transport: str
    device: torch.device
    timeout: float | None
    connect: Callable[[str, int, int], Any] | None = None
    """Builds the back end for a (unique name, rank, size). A borrowed group has none."""
    nccl: NcclBackends | None = None

    def explain(self, error: Exception, phase: str, traffic: Traffic) -> Exception:
        """To be raised without `error`, whose text blames whichever peer this rank lost first."""
        symptom = self._reword(error, phase)
        return traffic.diagnose(symptom) if isinstance(symptom, CommunicationError) else symptom

    def _reword(self, error: Exception, phase: str) -> Exception:
        if self.nccl is not None:
            self.nccl.failed = True
        cause = nccl_cause(error)
        if is_out_of_memory(error):  # of the transport's own buffers, so this rank is the cause
            return MemoryError(f"NCCL: {cause}" if cause else str(error))
        if cause:
            return CommunicationError(f"NCCL failed during {phase} ({cause})")
        if isinstance(error, TimeoutError):
            return CommunicationError(f"{error} during {phase}")
        if self.timeout and re.search(r"timed? ?out", str(error), re.IGNORECASE):
            return CommunicationError(f"timed out after {self.timeout:g} s during {phase}")
        # Without gloo's source position and its advice.
        reason = re.sub(r"\[\S+:\d+\] ", "", str(error).partition("\n")[0]).partition(". ")[0]
        return CommunicationError(f"communication failed during {phase} ({reason})")


class _TorchWork:
    def __init__(self, work: Any, tensors: Sequence[Tensor], fabric: _Fabric, traffic: Traffic) -> None:
        self._pending: tuple[Any, Sequence[Tensor], _Fabric] | None = (work, tensors, fabric)
        self._traffic, self._phase = traffic, traffic.phase

    def wait(self) -> None:
        if self._pending is not None:
            work, _, fabric = self._pending
            try:
                work.wait()
            except RuntimeError as error:
                raise fabric.explain(error, self._phase, self._traffic) from None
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
        borrowed = cls(group, _Fabric("gloo", torch.device("cpu"), timeout))
        if "cuda:nccl" in str(dist.get_backend_config(group)) and torch.cuda.is_available():
            borrowed.follow(group.bound_device_id or torch.device("cuda", torch.cuda.current_device()))
        return borrowed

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
    def over_nccl(
        cls, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float, startup_timeout: float
    ) -> TorchCommunicator:
        """Connect `size` ranks through `store`. This and every split may take `startup_timeout` seconds."""
        nccl = NcclBackends(store, device, timeout, startup_timeout)
        return cls._join(_Fabric("nccl", device, timeout, nccl.connect, nccl), "world", rank, size, Traffic())

    @classmethod
    def _join(cls, fabric: _Fabric, name: str, rank: int, size: int, traffic: Traffic) -> TorchCommunicator:
        if fabric.connect is None:
            raise UsageError("a borrowed process group cannot be split; start the grid with dgcn.start")
        try:
            return cls(fabric.connect(name, rank, size), fabric, name, traffic)
        except (RuntimeError, TimeoutError) as error:
            raise fabric.explain(error, traffic.phase, traffic) from None

    def follow(self, device: torch.device) -> None:
        """A script need not call `set_device`, and then GPU 0 is current on every rank, which NCCL refuses."""
        group, fabric = self._opened()
        if fabric.connect is None:
            transport = "nccl" if device.type == "cuda" else "gloo"
            if f"{device.type}:{transport}" in str(dist.get_backend_config(group)):
                self.device, self.transport = device, transport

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
        if self._open is not None and self._open[1].connect is not None:
            nccl, self._open = self._open[1].nccl, None
            if nccl is not None:
                nccl.release(self._name)
        while self._parts:
            self._parts.pop().close()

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
        start = partial(getattr(backend, collective), *arguments, options)
        try:
            work = start() if fabric.nccl is None else fabric.nccl.in_order(start)
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and not nccl_cause(error):
                raise  # a mistake in the arguments
            raise fabric.explain(error, self.traffic.phase, self.traffic) from None
        return _TorchWork(work, tensors, fabric, self.traffic)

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
