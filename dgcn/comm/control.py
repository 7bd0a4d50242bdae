"""Small agreements among ranks, carried as JSON so that nothing is unpickled."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dgcn.comm.base import Communicator
from dgcn.comm.uneven import exchange_bytes
from dgcn.errors import DataError, DgcnError, UsageError


def gather_json(group: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order, on every rank."""
    return [json.loads(part) for part in exchange_bytes(group, [json.dumps(value).encode()] * group.size)]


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
