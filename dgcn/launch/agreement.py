"""Things that all ranks do together during start-up."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from dgcn.errors import CommunicationError, DgcnError, UsageError
from dgcn.launch.local_rank import kill_children
from dgcn.launch.meeting import name_ranks
from dgcn.launch.signals import Stopped, StopSignals

if TYPE_CHECKING:
    from dgcn.comm import Communicator

T = TypeVar("T")

_LONGEST_BEAT = 0.2
_FINISH_SECONDS = 3.0
"""How long a request to stop waits for the function: if it ends by then, the job can still save a checkpoint."""


def outside_timeout(world: Communicator, function: Callable[[], T]) -> T:
    """Run a long `function`, which has no collectives, on every rank, while heartbeats keep --timeout from firing.

    An error on one rank is raised on all. A dead peer or a signal ends the wait, and the function's child processes.
    """
    import psutil

    from dgcn.comm import gather_json, together

    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    older_children = frozenset(child.pid for child in psutil.Process().children())
    threading.Thread(target=run, name="dgcn long task", daemon=True).start()
    try:
        _beat_until_settled(world, outcome)
    finally:
        if not outcome.done():
            kill_children(spare=older_children)
    error = outcome.exception() if outcome.done() else None
    bug = None if isinstance(error, DgcnError | OSError) else error
    bugs = gather_json(world, None if bug is None else f"rank {world.rank} failed with {bug!r}")
    if any(bugs):
        raise bug or CommunicationError(next(filter(None, bugs)))  # the rank with the traceback is the one to show
    with together(world):
        if error is not None:
            raise error
    return outcome.result()


def _beat_until_settled(world: Communicator, outcome: Future[Any]) -> None:
    """Until the function has returned on every rank or raised on one."""
    import torch

    signals = StopSignals.innermost()
    start, pause = time.monotonic(), 0.002
    while True:
        # A rank that is done waits in the collective instead, and so leaves as soon as the last one is.
        wait([outcome], timeout=pause)
        pause = min(2 * pause, _LONGEST_BEAT)
        done = outcome.done()
        overdue = time.monotonic() - start > _FINISH_SECONDS
        state = [not done, done and outcome.exception() is not None, overdue, signals.received if signals else 0]
        flags = torch.tensor(state, dtype=torch.int32, device=world.device)
        world.all_reduce(flags, "max", kind="control").wait()
        running, failed, overdue, received = flags.tolist()
        if received and (failed or (running and overdue)):  # schedulers signal the function's children as well
            raise Stopped(received)
        if failed or not running:
            return


def require_same(world: Communicator, what: str, values: Mapping[str, Any]) -> None:
    """Raise on every rank unless all have the same `values`. `what` is a noun, such as "arguments" or "data"."""
    from dgcn.comm import gather_json

    encoded = {str(key): json.dumps(value, default=str, sort_keys=True) for key, value in values.items()}
    digests = gather_json(world, _digest(encoded))
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    everyone = gather_json(world, encoded)
    keys = dict.fromkeys([*everyone[0], *everyone[other]])
    key = next(key for key in keys if everyone[0].get(key) != everyone[other].get(key))
    seen = [theirs.get(key, "missing") for theirs in everyone]
    sides = [
        f"{value[:100]} on {name_ranks(rank for rank in range(world.size) if seen[rank] == value)}"
        for value in (seen[0], seen[other])
    ]
    raise UsageError(f"the ranks have different {what}: {key} is {sides[0]}, but {sides[1]}")


def _digest(encoded: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(encoded, sort_keys=True).encode()).hexdigest()[:16]
