"""Collectives over mpi4py. Importing this module initialises MPI.

All are built from point-to-point messages. MPI's own count in 32 bits, have no 16-bit floats, do not promise every
rank the same bits, and in Open MPI take no GPU memory unless they block.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work, bytes_of
from dgcn.comm.local import LocalCommunicator
from dgcn.comm.lockstep import meet
from dgcn.comm.mpi_progress import Progress, Stages
from dgcn.errors import UsageError

Memory = Any
"""A vector of bytes: a tensor on a GPU, and on the host a NumPy array, whose small operations are much quicker."""

_PIECE_BYTES = 2**30
_TAGS = 2**15
"""The fewest that the standard allows."""
_COMBINE: dict[Reduction, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class MpiCommunicator(Communicator):
    transport = "mpi"

    def __init__(
        self, comm: Any, progress: Progress, device: torch.device, traffic: Traffic, *, outermost: bool = False
    ) -> None:
        super().__init__(comm.Get_rank(), comm.Get_size(), device, traffic)
        self._comm = comm
        self._progress = progress
        self._outermost = outermost
        self._parts: list[Communicator] = []
        self._tag = 0

    @classmethod
    def over(cls, comm: Any, timeout: float, gpu: torch.device | None = None) -> MpiCommunicator:
        """Work on a private copy of the mpi4py communicator `comm`. Collective. A `gpu` needs a CUDA-aware library."""
        # While a GPU computes, the host is free to wait for messages, which moves them.
        traffic = Traffic()
        progress = Progress(timeout, traffic, background=gpu is None)
        copy, request = comm.Idup()
        progress.start(iter([[request]]), traffic.phase).wait()
        copy.Set_errhandler(MPI.ERRORS_RETURN)
        return cls(copy, progress, gpu or torch.device("cpu"), traffic, outermost=True)

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        if len(groups) == 1:
            return self
        members = next(group for group in groups if self.rank in group)
        if len(groups) < self.size:
            self._start(iter([[self._comm.Ibarrier()]])).wait()  # Split has no deadline, so first see that all came
            part = self._comm.Split(members[0] if len(members) > 1 else MPI.UNDEFINED, self.rank)
            if len(members) > 1:
                self._parts.append(MpiCommunicator(part, self._progress, self.device, self.traffic))
                return self._parts[-1]
        return LocalCommunicator(self.device, self.traffic)

    def close(self) -> None:
        if self._outermost:
            self._say_farewell()
            self._progress.close()
        while self._parts:
            self._parts.pop().close()
        if self._comm and not self._progress.failed and not MPI.Is_finalized():
            self._comm.Free()

    def _say_farewell(self) -> None:
        """MPI has no closed socket by which a rank that still waits would learn that this one has ended."""
        is_failing = sys.exc_info()[0] not in (None, SystemExit) or hasattr(sys, "last_value")
        if self.traffic.has_met and self._comm and not (is_failing or self._progress.failed or MPI.Is_finalized()):
            self._progress.timeout = math.inf  # Another rank may have hours of work of its own left.
            with suppress(UsageError):  # The ranks that waited report it.
                meet(self, "the end of the job")

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        """Each rank combines one shard, in rank order, and hands it back."""
        shards = self._shards(_memory(tensor), tensor.element_size())
        mine = shards[self.rank]
        # Drawn now: second stages start in any order.
        first_tag, second_tag = self._next_tag(), self._next_tag()

        def stages() -> Stages:
            terms = _matrix_like(mine, self.size)
            terms[self.rank] = mine
            yield self._exchange(list(terms), shards, first_tag)
            if len(mine):
                total, *others = torch.as_tensor(terms, device=self.device).view(tensor.dtype)
                for other in others:
                    _COMBINE[reduction](total, other, out=total)
                mine[:] = terms[0]
            yield self._exchange(shards, [mine] * self.size, second_tag)

        return self._start(stages())

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        width, tag = source.shape[1], self._next_tag()
        incoming = _cut(_memory(output), [rows * width for rows in output_rows])
        outgoing = _cut(_memory(source), [rows * width for rows in source_rows])

        def stages() -> Stages:
            incoming[self.rank][:] = outgoing[self.rank]
            yield self._exchange(incoming, outgoing, tag)

        return self._start(stages())

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        """The root deals out one shard to each rank, which passes it on to the others."""
        shards = self._shards(_memory(tensor), 1)
        nothing = [shards[0][:0]] * self.size
        from_root, to_others = list(nothing), [shards[self.rank]] * self.size
        from_root[root], to_others[root] = shards[self.rank], nothing[root]
        first_tag, second_tag = self._next_tag(), self._next_tag()

        def stages() -> Stages:
            if self.rank == root:
                yield self._exchange(nothing, shards, first_tag) + self._exchange(nothing, to_others, second_tag)
            else:
                own = self._exchange(from_root, nothing, first_tag)
                the_rest = self._exchange(shards, nothing, second_tag)
                yield own
                yield the_rest + self._exchange(nothing, to_others, second_tag)

        return self._start(stages())

    def _shards(self, data: Memory, width: int) -> list[Memory]:
        """Bytes cut evenly among the ranks, between elements of this `width`."""
        count = len(data) // width
        return _cut(data, [(count + self.size - 1 - peer) // self.size * width for peer in range(self.size)])

    def _exchange(self, incoming: Sequence[Memory], outgoing: Sequence[Memory], tag: int) -> list[Any]:
        """Post one message from and to each other rank; an empty one costs nothing."""
        _finish_kernels(self.device)
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        receipts = [self._comm.Irecv(piece, peer, tag) for peer in peers for piece in _pieces(incoming[peer])]
        return receipts + [self._comm.Isend(piece, peer, tag) for peer in peers for piece in _pieces(outgoing[peer])]

    def _next_tag(self) -> int:
        self._tag = (self._tag + 1) % _TAGS
        return self._tag

    def _start(self, stages: Stages) -> Work:
        return self._progress.start(stages, self.traffic.phase)


def _memory(tensor: Tensor) -> Memory:
    """Out of autograd's sight, as for the other transports."""
    return bytes_of(tensor).data if tensor.is_cuda else bytes_of(tensor).numpy()


def _matrix_like(row: Memory, count: int) -> Memory:
    return np.empty((count, len(row)), np.uint8) if isinstance(row, np.ndarray) else row.new_empty(count, len(row))


def _cut(data: Memory, sizes: Sequence[int]) -> list[Memory]:
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _finish_kernels(device: torch.device) -> None:
    """MPI knows nothing of streams, and earlier kernels may still write what it sends, or use what it overwrites."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _pieces(data: Memory) -> list[Any]:
    """A GPU's are bare addresses, so the caller keeps the tensor alive."""
    pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
    if isinstance(data, np.ndarray):
        return pieces
    return [MPI.buffer.fromaddress(piece.data_ptr(), len(piece)) for piece in pieces]
