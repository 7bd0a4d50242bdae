"""What a compressor may ask of the network, and how a bucket's requests become a few collectives.

Nothing here runs on another thread or asks whether work has finished. A collective starts only where the program calls
in, so all ranks start theirs in the same order.
"""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from dgcn.comm import Communicator, Reduction, Work, bytes_of

T = TypeVar("T")


@dataclass
class Request:
    """A collective on `tensor`, which is copied and never changed. Its shape and dtype are the same on every rank."""

    tensor: Tensor
    preliminary: bool = False
    """It only prepares for the payload, so the caller waits for it before going back to other work."""


class _Reduce(Request):
    reduction: ClassVar[Reduction]


class Sum(_Reduce):
    """A compressor's request for the elementwise sum of a tensor over the ranks: `answer = yield Sum(tensor)`.

    Args:
        tensor: this rank's part, of the same shape and dtype on every rank. It is copied and never changed.
        preliminary: it only prepares for the payload, so the reducer waits for it before backward goes on.

    Shapes:
        tensor: (*)
        answer: (*), with the same bits on every rank
    """

    reduction = "sum"


class Max(_Reduce):
    """A compressor's request for the elementwise maximum of a tensor over the ranks: `answer = yield Max(tensor)`.

    Args:
        tensor, preliminary: as for `Sum`, and so is the answer's shape.
    """

    reduction = "max"


class Min(_Reduce):
    """A compressor's request for the elementwise minimum of a tensor over the ranks: `answer = yield Min(tensor)`.

    Args:
        tensor, preliminary: as for `Sum`, and so is the answer's shape.
    """

    reduction = "min"


class Gather(Request):
    """A compressor's request for every rank's tensor: `answer = yield Gather(tensor)`.

    Args:
        tensor, preliminary: as for `Sum`.

    Shapes:
        tensor: (*)
        answer: (W, *) on W ranks, in rank order
    """


class GatherUneven(Request):
    """As `Gather`, for tensors whose length differs by rank: `answer = yield GatherUneven(tensor)`.

    The lengths travel first, in a round of their own.

    Args:
        tensor: this rank's part. Its dtype, and its shape after the first dimension, are the same on every rank.
        preliminary: as for `Sum`.

    Shapes:
        tensor: (k, *), where k may be 0
        answer: a list with each rank's tensor, in rank order
    """


class _Scatter(Request):
    """Row p goes to rank p. Answered with the rows that arrive, in rank order."""


@dataclass
class SizedGather(Request):
    """A `GatherUneven`, once every rank's length is known."""

    lengths: Sequence[int] = ()


@dataclass
class _Pass(Request):
    incoming: int = 0


Rounds = Generator[Request | tuple[Request, ...], Any, T]
"""An exchange between the ranks. In each round it yields a request, or a tuple of them, and is sent the answers."""


def sum_in_two_hops(tensor: Tensor, size: int, preliminary: bool) -> Rounds[Tensor]:
    """As `Sum`, with the same payload: each rank adds up one share, and the shares are gathered."""
    padded = torch.nn.functional.pad(tensor.reshape(-1), (0, -tensor.numel() % size))
    first, *others = yield _Scatter(padded.view(size, -1), preliminary=True)
    shares = yield Gather(sum(others, first), preliminary)
    return shares.view(-1)[: tensor.numel()].view(tensor.shape)


def pass_along(payload: Tensor) -> Rounds[Tensor]:
    """Send a uint8 vector to the next rank of the ring, and return that of the previous one."""
    length = yield _Pass(as_bytes(torch.tensor([len(payload)], device=payload.device)), preliminary=True, incoming=8)
    return (yield _Pass(payload, incoming=int(from_bytes(length, torch.int64))))


def as_bytes(tensor: Tensor) -> Tensor:
    return bytes_of(tensor.contiguous())


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterpret a copy, since a slice of a message may be misaligned."""
    values = torch.empty(data.numel() // dtype.itemsize, dtype=dtype, device=data.device)
    as_bytes(values).view(data.shape).copy_(data)
    return values


class _Message:
    """Requests of one kind, joined into one collective."""

    def __init__(self, group: Communicator, requests: list[Request]) -> None:
        self._group = group
        self._requests = requests
        self._home = requests[0].tensor.device
        self._copied: torch.cuda.Event | None = None
        self._outgoing = self._stage(torch.cat([self._flatten(request.tensor) for request in requests], -1))

    def _flatten(self, tensor: Tensor) -> Tensor:
        return as_bytes(tensor)

    def _stage(self, joined: Tensor) -> Tensor:
        if joined.is_cuda and self._group.device.type == "cpu" and self._group.size > 1:
            pinned = torch.empty(joined.shape, dtype=joined.dtype, pin_memory=True)
            pinned.copy_(joined, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(joined.device))
            return pinned
        return joined if self._group.size == 1 else joined.to(self._group.device)

    def start(self) -> Work:
        if self._copied is not None:
            self._copied.synchronize()
        return self._start()

    def answers(self) -> list[Any]:
        return self._split(self._incoming.to(self._home, non_blocking=self._copied is not None))

    def _receive(self, *shape: int) -> Tensor:
        pinned = self._copied is not None
        self._incoming = torch.empty(shape, dtype=torch.uint8, device=self._outgoing.device, pin_memory=pinned)
        return self._incoming

    def _start(self) -> Work:
        raise NotImplementedError

    def _split(self, incoming: Tensor) -> list[Any]:
        raise NotImplementedError


class _ReduceMessage(_Message):
    def _flatten(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()

    def _start(self) -> Work:
        request = self._requests[0]
        assert isinstance(request, _Reduce)
        self._incoming = self._outgoing
        return self._group.all_reduce(self._outgoing, request.reduction, kind="gradients")

    def _split(self, incoming: Tensor) -> list[Any]:
        parts = incoming.split_with_sizes([request.tensor.numel() for request in self._requests])
        return [part.view(request.tensor.shape) for part, request in zip(parts, self._requests, strict=True)]


class _GatherMessage(_Message):
    def _start(self) -> Work:
        incoming = self._receive(self._group.size, len(self._outgoing))
        return self._group.all_gather(incoming, self._outgoing, kind="gradients")

    def _split(self, incoming: Tensor) -> list[Any]:
        sent = [request.tensor for request in self._requests]
        parts = incoming.split_with_sizes([tensor.nbytes for tensor in sent], dim=1)
        return [
            from_bytes(part, tensor.dtype).view(self._group.size, *tensor.shape)
            for part, tensor in zip(parts, sent, strict=True)
        ]


class _ScatterMessage(_Message):
    def _flatten(self, tensor: Tensor) -> Tensor:
        return as_bytes(tensor).view(len(tensor), -1)

    def _start(self) -> Work:
        incoming, one_each = self._receive(*self._outgoing.shape), [1] * self._group.size
        return self._group.all_to_all(incoming, self._outgoing, one_each, one_each, kind="gradients")

    def _split(self, incoming: Tensor) -> list[Any]:
        sent = [request.tensor for request in self._requests]
        parts = incoming.split_with_sizes([tensor[0].nbytes for tensor in sent], dim=1)
        return [from_bytes(part, tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, sent, strict=True)]


class _UnevenMessage(_Message):
    def _start(self) -> Work:
        self._sized = [request for request in self._requests if isinstance(request, SizedGather)]
        sizes = [
            [length * each.tensor.shape[1:].numel() * each.tensor.element_size() for length in each.lengths]
            for each in self._sized
        ]
        self._by_rank = list(zip(*sizes, strict=True))
        totals = [sum(row) for row in self._by_rank]
        size = self._group.size
        self._copies = self._outgoing.repeat(size)
        own = [len(self._outgoing)] * size
        return self._group.all_to_all(self._receive(sum(totals)), self._copies, totals, own, kind="gradients")

    def _split(self, incoming: Tensor) -> list[Any]:
        parts = incoming.split_with_sizes([length for row in self._by_rank for length in row])
        return [
            [
                from_bytes(part, each.tensor.dtype).view(length, *each.tensor.shape[1:])
                for part, length in zip(parts[position :: len(self._sized)], each.lengths, strict=True)
            ]
            for position, each in enumerate(self._sized)
        ]


class _RingMessage(_Message):
    def _start(self) -> Work:
        self._lengths = [request.incoming for request in self._requests if isinstance(request, _Pass)]
        rank, size = self._group.rank, self._group.size
        receive, send = [0] * size, [0] * size
        receive[(rank - 1) % size] = sum(self._lengths)
        send[(rank + 1) % size] = len(self._outgoing)
        return self._group.all_to_all(self._receive(sum(receive)), self._outgoing, receive, send, kind="gradients")

    def _split(self, incoming: Tensor) -> list[Any]:
        return list(incoming.split_with_sizes(self._lengths))


def _message_type(request: Request) -> type[_Message]:
    if isinstance(request, _Reduce):
        return _ReduceMessage
    if isinstance(request, Gather):
        return _GatherMessage
    if isinstance(request, _Scatter):
        return _ScatterMessage
    if isinstance(request, SizedGather):
        return _UnevenMessage
    if isinstance(request, _Pass):
        return _RingMessage
    raise TypeError(f"a compressor must yield Sum, Max, Min, Gather or GatherUneven, not {type(request).__name__}")


class _Round:
    """Requests in flight together: one collective for each kind of request, and for each dtype that is reduced."""

    def __init__(self, group: Communicator, requests: Sequence[Request], serial: bool) -> None:
        kinds: dict[tuple[Any, ...], list[int]] = {}
        for position, request in enumerate(requests):
            dtype = request.tensor.dtype if _message_type(request) is _ReduceMessage else None
            kinds.setdefault((type(request), dtype), []).append(position)
        self.preliminary = any(request.preliminary for request in requests)
        self._positions = list(kinds.values())
        # All copies to the host are queued first, so that the next one runs while this one is reduced.
        self._messages = [
            _message_type(requests[positions[0]])(group, [requests[position] for position in positions])
            for positions in self._positions
        ]
        self._works = [message.start() for message in self._messages]
        if serial:
            self._wait()

    def _wait(self) -> None:
        while self._works:
            self._works.pop(0).wait()

    def answers(self) -> list[Any]:
        """Wait, and return the answers in the order of the requests."""
        self._wait()
        found: dict[int, Any] = {}
        for positions, message in zip(self._positions, self._messages, strict=True):
            found.update(zip(positions, message.answers(), strict=True))
        return [found[position] for position in range(len(found))]


@dataclass
class Statistics:
    """A reducer's running totals."""

    steps: int = 0
    gradients: int = 0
    gradient_bytes: int = 0
    """Of the tensors handed in for reduction."""
    compressed_bytes: int = 0
    """The part of `gradient_bytes` that went through a lossy compressor."""
    bytes_sent: int = 0
    """From this rank to others, with scales, masks, padding, lengths, second rounds and headers."""
    collectives: int = 0
    most_in_flight: int = 0
    slow_buckets: int = 0


class PendingBucket:
    """One bucket on its way. Its exchanges advance in lockstep, so that they share each round's collectives."""

    def __init__(
        self, group: Communicator, exchanges: Sequence[Rounds[None]], statistics: Statistics, serial: bool
    ) -> None:
        self.seconds = 0.0
        """Host time spent coding and waiting; what overlapped with other work is left out."""
        self._group = group
        self._statistics = statistics
        self._serial = serial
        self._waiting: list[tuple[Rounds[None], int | None]] = []
        self._round: _Round | None = None
        start = time.perf_counter()
        self._resume([(exchange, None) for exchange in exchanges])
        while self._round is not None and self._round.preliminary:
            self._advance(self._round)
        self.seconds += time.perf_counter() - start

    def wait(self) -> None:
        start = time.perf_counter()
        while self._round is not None:
            self._advance(self._round)
        self.seconds += time.perf_counter() - start

    def _advance(self, current: _Round) -> None:
        answers = iter(current.answers())
        self._resume(
            [
                (exchange, next(answers) if count is None else tuple(next(answers) for _ in range(count)))
                for exchange, count in self._waiting
            ]
        )

    def _resume(self, replies: list[tuple[Rounds[None], Any]]) -> None:
        self._waiting, self._round = [], None
        requests: list[Request] = []
        for exchange, reply in replies:
            try:
                asked = exchange.send(reply)
            except StopIteration:
                continue
            self._waiting.append((exchange, len(asked) if isinstance(asked, tuple) else None))
            requests += asked if isinstance(asked, tuple) else [asked]
        if self._waiting:
            traffic = self._group.traffic
            sent, collectives = traffic.sent["gradients"], traffic.collectives
            self._round = _Round(self._group, requests, self._serial)
            self._statistics.bytes_sent += traffic.sent["gradients"] - sent
            self._statistics.collectives += traffic.collectives - collectives
