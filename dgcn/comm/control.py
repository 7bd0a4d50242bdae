"""Small agreements among ranks, carried as JSON so that nothing is unpickled."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dgcn.comm.base import Communicator
from dgcn.errors import DataError, DgcnError, UsageError


def gather_json(group: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order, on every rank."""
    encoded = json.dumps(value).encode()
    if group.size == 1:
        return [json.loads(encoded)]
    lengths = torch.empty(group.size, dtype=torch.int64, device=group.device)
    group.all_gather(lengths, torch.tensor([len(encoded)], device=group.device), kind="control").wait()
    sizes = lengths.tolist()
    copies = torch.frombuffer(bytearray(encoded * group.size), dtype=torch.uint8).to(group.device)
    received = copies.new_empty(sum(sizes))
    group.all_to_all(received, copies, sizes, [len(encoded)] * group.size, kind="control").wait()
    return [json.loads(part.numpy().tobytes()) for part in received.cpu().split(sizes)]


@contextmanager
def together(group: Communicator) -> Iterator[None]:
    """Run a block that has no collectives; a `DgcnError` or `OSError` on any rank is raised on all of them."""
    failure: Exception | None = None
    try:
        yield
    except (DgcnError, OSError) as error:
        failure = error
    report = None if failure is None else [type(failure).__name__, str(failure)]
    for reported in gather_json(group, report):
        if reported is not None:
            name, message = reported
            error_type = {"UsageError": UsageError, "DataError": DataError}.get(name, DgcnError)
            raise error_type(message) from failure
