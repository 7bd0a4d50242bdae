"""The rounds that go before a compressor's own, so that every rank knows what will arrive."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from dgcn.errors import UsageError
from dgcn.reducers.wire import Gather, GatherUneven, Request, Rounds, SizedGather

T = TypeVar("T")


def announced(exchange: Rounds[T], check_on: torch.device | None) -> Rounds[T]:
    """`exchange`, with the lengths of its uneven requests sent first.

    With `check_on`, the ranks also compare what they ask for, on that device. A transport that is given unequal sizes
    aborts the process, or hangs.
    """
    reply: Any = None
    while True:
        try:
            asked = exchange.send(reply)
        except StopIteration as end:
            yield from _sized([], check_on)
            return end.value
        requests = yield from _sized(asked if isinstance(asked, tuple) else [asked], check_on)
        reply = yield tuple(requests) if isinstance(asked, tuple) else requests[0]


def _sized(requests: Sequence[Request], check_on: torch.device | None) -> Rounds[Sequence[Request]]:
    if check_on is not None:
        forms = ", ".join(map(_form, requests))
        digests = yield Gather(torch.tensor(zlib.crc32(forms.encode()), device=check_on), preliminary=True)
        if (digests != digests[0]).any():
            raise UsageError(
                "the compressor's requests differ between ranks in kind, number, shape or dtype; send a tensor whose "
                "length differs by rank with dgcn.reducers.GatherUneven"
            )
    uneven = [request.tensor for request in requests if isinstance(request, GatherUneven)]
    if not uneven:
        return requests
    if any(tensor.dim() == 0 for tensor in uneven):
        raise UsageError("GatherUneven takes a tensor of at least one dimension; gather a scalar with Gather")
    table = yield Gather(torch.tensor(list(map(len, uneven)), device=uneven[0].device), preliminary=True)
    rows = iter(table.t().tolist())
    return [
        SizedGather(each.tensor, each.preliminary, next(rows)) if isinstance(each, GatherUneven) else each
        for each in requests
    ]


def _form(request: Request) -> str:
    if not isinstance(request, Request):
        return type(request).__name__  # which the wire refuses
    shape = request.tensor.shape[isinstance(request, GatherUneven) :]
    return f"{type(request).__name__} {request.preliminary} {request.tensor.dtype} {request.tensor.dim()} {list(shape)}"
