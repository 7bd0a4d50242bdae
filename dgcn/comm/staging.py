"""GPU tensors over a transport that only moves host memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Work


class _CopyBack:
    def __init__(self, work: Work, target: Tensor, staged: Tensor) -> None:
        self._pending: tuple[Work, Tensor, Tensor] | None = (work, target, staged)

    def wait(self) -> None:
        if self._pending is not None:
            work, target, staged = self._pending
            work.wait()
            target.detach().copy_(staged, non_blocking=True)
            self._pending = None


class StagedCommunicator(Communicator):
    """Copies each message through pinned host memory."""

    def __init__(self, host: Communicator, device: torch.device) -> None:
        super().__init__(host.rank, host.size, device, host.traffic)
        self.transport = host.transport
        self._host = host

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        part = self._host.split(groups)
        return self if part is self._host else StagedCommunicator(part, self.device)

    def close(self) -> None:
        self._host.close()

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        staged = _host_buffer(tensor).copy_(tensor.detach())
        return _CopyBack(self._host._all_reduce(staged, reduction), tensor, staged)

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        staged = _host_buffer(output)
        work = self._host._all_to_all(staged, _host_buffer(source).copy_(source), output_rows, source_rows)
        return _CopyBack(work, output, staged)

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        staged = _host_buffer(tensor)
        if self.rank == root:
            return self._host._broadcast(staged.copy_(tensor), root)
        return _CopyBack(self._host._broadcast(staged, root), tensor, staged)


def _host_buffer(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
