"""Work that may outlast --timeout, such as writing a store."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from dgcn.errors import CommunicationError, DgcnError
from dgcn.launch.local_rank import kill_children
from dgcn.launch.signals import Stopped, StopSignals

if TYPE_CHECKING:
    from dgcn.comm import Communicator

T = TypeVar("T")

_LONGEST_PAUSE = 0.2
_FINISH_SECONDS = 3.0
"""How long a request to stop waits for the function: if it ends by then, the job can still save a checkpoint."""


def outside_timeout(world: Communicator, function: Callable[[], T]) -> T:
    """Run a long `function`, which has no collectives, on every rank; polling keeps --timeout from firing.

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
        _poll_until_settled(world, outcome)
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


def _poll_until_settled(world: Communicator, outcome: Future[Any]) -> None:
    """Until the function has returned on every rank or raised on one."""
    import torch

    signals = StopSignals.innermost()
    start, pause = time.monotonic(), 0.002
    while True:
        # A rank that is done waits in the collective instead, and so leaves as soon as the last one is.
        wait([outcome], timeout=pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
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
