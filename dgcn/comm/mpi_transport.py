"""Collectives over mpi4py. Importing this module initialises MPI.

Sums and exchanges are built from point-to-point messages. MPI's own count in 32 bits, have no 16-bit floats, and do
not promise every rank the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work, bytes_of
from dgcn.comm.local import LocalCommunicator
from dgcn.comm.mpi_progress import Progress, Stages

_PIECE_BYTES = 2**30
_TAGS = 2**15
"""The fewest that the standard allows."""
_COMBINE: dict[Reduction, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class MpiCommunicator(Communicator):
    transport = "mpi"

    def __init__(self, comm: Any, progress: Progress, traffic: Traffic, *, outermost: bool = False) -> None:
        super().__init__(comm.Get_rank(), comm.Get_size(), torch.device("cpu"), traffic)
        self._comm = comm
        self._progress = progress
        self._outermost = outermost
        self._parts: list[Communicator] = []
        self._tag = 0

    @classmethod
    def over(cls, comm: Any, timeout: float) -> MpiCommunicator:
        """Work on a private copy of the mpi4py communicator `comm`. Collective."""
        progress, traffic = Progress(timeout), Traffic()
        copy, request = comm.Idup()
        progress.start(iter([[request]]), traffic.phase).wait()
        copy.Set_errhandler(MPI.ERRORS_RETURN)
        return cls(copy, progress, traffic, outermost=True)

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        if len(groups) == 1:
            return self
        members = next(group for group in groups if self.rank in group)
        if len(groups) < self.size:
            self._start(iter([[self._comm.Ibarrier()]])).wait()  # Split has no deadline, so first see that all came
            part = self._comm.Split(members[0] if len(members) > 1 else MPI.UNDEFINED, self.rank)
            if len(members) > 1:
                self._parts.append(MpiCommunicator(part, self._progress, self.traffic))
                return self._parts[-1]
        return LocalCommunicator(self.device, self.traffic)

    def close(self) -> None:
        if self._outermost:
            self._progress.close()
        while self._parts:
            self._parts.pop().close()
        if self._comm and not self._progress.failed and not MPI.Is_finalized():
            self._comm.Free()

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        """Each rank combines one shard, in rank order, and hands it back."""
        count, width, dtype = tensor.numel(), tensor.element_size(), tensor.dtype
        sizes = [(count + self.size - 1 - peer) // self.size * width for peer in range(self.size)]
        shards = _cut(bytes_of(tensor).numpy(), sizes)
        mine = shards[self.rank]
        # Drawn now: second stages start in any order.
        first_tag, second_tag = self._next_tag(), self._next_tag()

        def stages() -> Stages:
            terms = np.empty((self.size, len(mine)), np.uint8)
            terms[self.rank] = mine
            yield self._exchange(list(terms), shards, first_tag)
            if len(mine):
                total, *others = torch.from_numpy(terms).view(dtype)
                for other in others:
                    _COMBINE[reduction](total, other, out=total)
                mine[:] = terms[0]
            yield self._exchange(shards, [mine] * self.size, second_tag)

        return self._start(stages())

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        width, tag = source.shape[1], self._next_tag()
        incoming = _cut(bytes_of(output).numpy(), [rows * width for rows in output_rows])
        outgoing = _cut(bytes_of(source).numpy(), [rows * width for rows in source_rows])

        def stages() -> Stages:
            requests = self._exchange(incoming, outgoing, tag)
            incoming[self.rank][:] = outgoing[self.rank]
            yield requests

        return self._start(stages())

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        def stages() -> Stages:
            yield [self._comm.Ibcast(piece, root) for piece in _pieces(bytes_of(tensor).numpy())]

        return self._start(stages())

    def _exchange(self, incoming: Sequence[np.ndarray], outgoing: Sequence[np.ndarray], tag: int) -> list[Any]:
        """Post one message from and to each other rank; an empty one costs nothing."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        receipts = [self._comm.Irecv(piece, peer, tag) for peer in peers for piece in _pieces(incoming[peer])]
        return receipts + [self._comm.Isend(piece, peer, tag) for peer in peers for piece in _pieces(outgoing[peer])]

    def _next_tag(self) -> int:
        self._tag = (self._tag + 1) % _TAGS
        return self._tag

    def _start(self, stages: Stages) -> Work:
        return self._progress.start(stages, self.traffic.phase)


def _cut(data: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _pieces(data: np.ndarray) -> list[np.ndarray]:
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
