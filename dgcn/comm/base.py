"""The communicator protocol. It checks arguments and counts bytes; transports only move them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from dgcn.errors import CommunicationError

Kind = Literal["adjacency", "activations", "gradients", "control"]
Reduction = Literal["sum", "max", "min"]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_REDUCIBLE = frozenset((*_FLOATS, torch.uint8, torch.int8, torch.int32, torch.int64))
"""What every transport reduces alike. A sum of bools counts on gloo, but is an "or" on NCCL."""


class Work(Protocol):
    """A collective in flight. Its tensors must stay untouched until `wait` returns."""

    def wait(self) -> None:
        """Block until the result is written; raise `CommunicationError` on failure or at the deadline."""


class Done:
    """Work that has already finished."""

    def wait(self) -> None:
        return None


@dataclass
class Traffic:
    """What one rank has sent to other ranks, shared by a communicator and all that are split from it."""

    sent: Counter[str] = field(default_factory=Counter)
    collectives: int = 0
    has_met: bool = False
    """Whether the ranks check that they are in step, as those of a script do."""
    phase: str = "start-up"
    """What the rank is doing, for error messages."""
    diagnose: Callable[[CommunicationError], Exception] = field(default=lambda symptom: symptom)
    """Finds out why a collective failed. A transport can name only the peer that it was waiting for."""

    @property
    def total(self) -> int:
        return sum(self.sent.values())


class Communicator(ABC):
    """A group of ranks. All of them call the same collectives in the same order, on contiguous tensors."""

    transport: str

    def __init__(self, rank: int, size: int, device: torch.device, traffic: Traffic | None = None) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.traffic = Traffic() if traffic is None else traffic

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum", *, kind: Kind) -> Work:
        """Reduce in place; every rank gets the same bits. Counted as a ring: 2(W − 1)/W of the tensor."""
        _require_contiguous(tensor)
        if tensor.dtype == torch.bool and reduction != "sum":
            tensor = tensor.view(torch.uint8)
        if tensor.dtype not in _REDUCIBLE:
            raise ValueError(f"ranks cannot take the {reduction} of {tensor.dtype} tensors")
        if self.size == 1 or tensor.numel() == 0:
            return Done()
        self._count(kind, 2 * (self.size - 1) * tensor.nbytes // self.size)
        return self._all_reduce(tensor, reduction)

    def all_to_all(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], source_rows: Sequence[int], *, kind: Kind
    ) -> Work:
        """Send `source_rows[p]` consecutive rows to each peer p, and receive `output_rows[p]` from it."""
        _require_contiguous(output, source)
        if output.dtype != source.dtype or output.shape[1:] != source.shape[1:]:
            raise ValueError(f"rows differ: {source.dtype}{list(source.shape)} into {output.dtype}{list(output.shape)}")
        for tensor, rows in ((output, output_rows), (source, source_rows)):
            if len(rows) != self.size or sum(rows) != len(tensor):
                raise ValueError(f"{list(rows)} does not cut {len(tensor)} rows among {self.size} ranks")
        if self.size == 1:
            output.copy_(source)
            return Done()
        row_bytes = math.prod(source.shape[1:]) * source.element_size()
        if row_bytes == 0:
            return Done()
        self._count(kind, (len(source) - source_rows[self.rank]) * row_bytes)
        output_bytes, source_bytes = (bytes_of(tensor).view(len(tensor), row_bytes) for tensor in (output, source))
        return self._all_to_all(output_bytes, source_bytes, list(output_rows), list(source_rows))

    def all_gather(self, output: Tensor, source: Tensor, *, kind: Kind) -> Work:
        """Fill `output[p]` with rank p's `source`, which has the same shape everywhere."""
        copies = source.reshape(1, -1).expand(self.size, -1).contiguous()
        one_each = [1] * self.size
        return self.all_to_all(output.view(copies.shape), copies, one_each, one_each, kind=kind)

    def broadcast(self, tensor: Tensor, root: int, *, kind: Kind) -> Work:
        """Copy the tensor of rank `root` (in this group) to the others. The root is charged for every copy."""
        _require_contiguous(tensor)
        if self.size == 1 or tensor.numel() == 0:
            return Done()
        self._count(kind, (self.size - 1) * tensor.nbytes if self.rank == root else 0)
        return self._broadcast(bytes_of(tensor), root)

    def barrier(self) -> None:
        token = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.all_reduce(token, kind="control").wait()
        token.item()  # on a GPU, waiting only orders the stream

    def follow(self, device: torch.device) -> None:
        """Learn where the caller's tensors lie. It matters only to a borrowed group, which has no device of its own."""
        return None

    @abstractmethod
    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        """Return this rank's part. Every rank passes the same sorted, disjoint groups, which cover all ranks."""

    @abstractmethod
    def close(self) -> None:
        """Release the transport, and that of every communicator split from this one."""

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work: ...

    @abstractmethod
    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        """Both tensors are uint8 matrices."""

    @abstractmethod
    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        """The tensor is a uint8 vector."""

    def _count(self, kind: Kind, size: int) -> None:
        self.traffic.sent[kind] += size
        self.traffic.collectives += 1


def _require_contiguous(*tensors: Tensor) -> None:
    # gloo silently corrupts a strided output.
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("collectives need contiguous tensors")


def bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, as a vector. A plain view would trip over the stride of a dimension of one."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
