"""The life of a command on one rank: connect, run, and end with the first cause shown once."""

from __future__ import annotations

import argparse
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from dgcn.errors import DgcnError, UsageError
from dgcn.launch.discovery import Placement, discover
from dgcn.launch.failure import Failure, describe, show
from dgcn.launch.heartbeat import Heartbeat
from dgcn.launch.local_rank import LocalRank, leave
from dgcn.launch.options import LaunchOptions
from dgcn.launch.signals import STOP_SIGNALS, StopSignals
from dgcn.launch.supervisor import supervise
from dgcn.launch.world import build_world, join_ranks

if TYPE_CHECKING:
    from dgcn.comm import Communicator

Body = Callable[["Communicator"], int]


class _Launched(Protocol):
    @property
    def launch(self) -> LaunchOptions: ...


Config = TypeVar("Config", bound=_Launched)

_UNWIND_SECONDS = 2.0
"""How long a doomed rank may go on computing or cleaning up."""
_SPEAKING_SECONDS = 5.0


def run_command(module: str, argv: Sequence[str], options: LaunchOptions, body: Body) -> int:
    """Run `body(world)` on every rank and return its exit status. `python -m module argv` is this same command.

    With several ranks a failure ends the process, since neither gloo nor MPI can be shut down once a peer is lost.
    """
    # SIGUSR1 only asks for a checkpoint, so it waits here until the body's own StopSignals inherits it.
    with StopSignals(interrupting=(signal.SIGTERM, signal.SIGHUP, signal.SIGINT)):
        if local := LocalRank.from_environment():
            return _run_rank(local.placement, options, body, local)
        try:
            placement = discover()
        except DgcnError as error:
            return _show_alone(describe(error))
        if options.nproc is not None and placement.size > 1:
            return fail_early(f"{placement.launcher} has started {placement.size} ranks already; leave out --nproc")
        if options.nproc in (None, 1):
            return _run_rank(placement, options, body)
        command = [sys.executable, "-m", module, *argv]
        return supervise(command, options, lambda local: _run_rank(local.placement, options, body, local))


def run_job(
    module: str,
    argv: Sequence[str] | None,
    parse: Callable[[Sequence[str]], Config],
    job: Callable[[Communicator, Config], object],
) -> int:
    """A command that parses its arguments to a configuration with `launch` options, and runs `job` on every rank."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        config = parse(arguments)
    except DgcnError as error:
        return fail_early(str(error))

    def body(world: Communicator) -> int:
        job(world, config)
        return 0

    return run_command(module, arguments, config.launch, body)


def run_alone(body: Callable[[], int]) -> int:
    """A command that needs no ranks. Returns the exit status, and shows an error as one line."""
    try:
        return body()
    except (DgcnError, OSError, KeyboardInterrupt) as error:
        return _show_alone(describe(error))


def fail_early(message: str) -> int:
    """Show an error found before connecting, once for the whole job, and return the exit status."""
    failure = describe(UsageError(message))
    try:
        placement = discover()
    except DgcnError:
        return _show_alone(failure)
    heartbeat = Heartbeat(placement.rank, LaunchOptions(timeout=1).startup_timeout, show)
    try:
        join_ranks(placement, heartbeat)  # the other ranks may have no such error, and must not wait for this one
    except (DgcnError, OSError, KeyboardInterrupt):
        if not heartbeat.links:
            return _show_alone(failure, speak=placement.rank == 0)
    status = heartbeat.fail(failure).status
    if placement.size > 1:
        leave(status)
    return status


class Parser(argparse.ArgumentParser):
    """Errors are one line, and errors and help appear once for the job rather than once for each rank."""

    def error(self, message: str) -> NoReturn:
        raise SystemExit(fail_early(f"{message} (see --help)"))

    def print_help(self, file: Any = None) -> None:
        with suppress(DgcnError):
            if discover().rank != 0:
                return
        super().print_help(file)


def _run_rank(placement: Placement, options: LaunchOptions, body: Body, local: LocalRank | None = None) -> int:
    heartbeat = Heartbeat(placement.rank, options.startup_timeout, local.report if local else show)
    if placement.size > 1:
        heartbeat.on_verdict = _leave_soon
    try:
        if local:
            local.follow_supervisor()
        join_ranks(placement, heartbeat, local.rendezvous() if local else None)
        world = build_world(placement, options, heartbeat)
        heartbeat.phase, heartbeat.timeout = lambda: world.traffic.phase, options.timeout
        status = body(world)
        heartbeat.finish()
        world.close()
        if local:
            local.report(None)
        return status
    except BaseException as error:
        if placement.size == 1:
            if isinstance(error, SystemExit):
                raise
            return _show_alone(describe(error, phase=heartbeat.phase()))
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # launchers answer the first exit with SIGTERM
        failure = describe(error, f"rank {placement.rank}", heartbeat.phase())
        if not heartbeat.links and not local:
            return _show_alone(failure, speak=placement.rank == 0 or failure.kind == "symptom")
        verdict = heartbeat.fail(failure)
        if verdict.kind != "cause" and placement.rank > 1 and not local:
            time.sleep(0.5)  # rank 1 may be speaking for a lost rank 0, and our exit would get it killed
        leave(verdict.status)


def _leave_soon(verdict: Failure) -> None:
    timer = threading.Timer(_UNWIND_SECONDS, leave, [verdict.status])
    timer.daemon = True
    timer.start()


def _show_alone(failure: Failure, speak: bool = True) -> int:
    """For ranks that could not connect. They all have the same reason, so the quiet ones give rank 0 time to speak."""
    if speak:
        show(failure)
    elif failure.status < 128:
        time.sleep(_SPEAKING_SECONDS)
    return failure.status
