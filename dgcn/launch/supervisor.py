"""--nproc: start the ranks on this host, pass signals on, and leave no process behind."""

from __future__ import annotations

import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field

from dgcn.launch.addresses import LOOPBACK
from dgcn.launch.discovery import Placement
from dgcn.launch.failure import Failure, describe, show
from dgcn.launch.local_rank import VARIABLE, LocalRank, leave
from dgcn.launch.options import LaunchOptions
from dgcn.launch.rendezvous import listen_on_free_port
from dgcn.launch.signals import STOP_SIGNALS, StopSignals
from dgcn.launch.threads import POOL_VARIABLES, cpu_budget, share_threads

_GRACE_SECONDS = 2.0
"""How long the other ranks get to end by themselves after a failure."""


@dataclass
class _Child:
    rank: int
    pid: int
    """Also its process group, which holds whatever the rank starts."""
    channel: socket.socket
    received: bytearray = field(default_factory=bytearray)
    status: int | None = None
    """Negative for a signal."""

    def reports(self) -> list[Failure | None]:
        """None stands for a normal end."""
        lines = self.received.split(b"\n")[:-1]
        return [None if fields is None else Failure(**fields) for fields in map(json.loads, lines)]

    def failed(self) -> bool:
        return any(self.reports()) or (self.status is not None and (self.status < 0 or not self.reports()))

    def send(self, number: int) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def supervise(command: list[str], options: LaunchOptions, run_rank: Callable[[LocalRank], int]) -> int:
    """Run `options.nproc` ranks, as forks that call `run_rank` where that is safe, and otherwise as `command`."""
    children: list[_Child] = []
    try:
        _start(children, command, options, run_rank)
        with _forwarding_signals(children):
            _wait(children)
        failure = _first_cause(children)
    except (OSError, MemoryError, KeyboardInterrupt) as error:
        failure = describe(error)
    finally:
        for child in children:
            if child.status is None:
                child.send(signal.SIGKILL)
                child.kill_group()
                os.waitpid(child.pid, 0)
            child.channel.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if failure is None:
        return max(child.status or 0 for child in children)
    show(failure)
    return failure.status


def _start(
    children: list[_Child], command: list[str], options: LaunchOptions, run_rank: Callable[[LocalRank], int]
) -> None:
    size = options.nproc or 1
    threads = share_threads([cpu_budget(Placement(), options.threads)] * size)[0]
    pools = dict.fromkeys(POOL_VARIABLES, str(threads))
    # Forks share one import of torch. That is safe only before OpenMP, CUDA or any other thread has started.
    forking = sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1
    if forking:
        os.environ.update(pools)
        importlib.import_module("torch")
        gc.freeze()  # or the first collection in each rank copies every shared page
    sys.stdout.flush()
    sys.stderr.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until each process has its handlers
    listener, root = listen_on_free_port(LOOPBACK)
    for rank in range(size):
        ours, theirs = socket.socketpair()
        with listener, theirs:
            local = LocalRank(rank, size, root, theirs.fileno(), None if rank else listener.fileno())
            inherited = [ours, *(child.channel for child in children)]
            pid = _fork(local, run_rank, inherited) if forking else _spawn(local, command, pools)
        children.append(_Child(rank, pid, ours))


def _fork(local: LocalRank, run_rank: Callable[[LocalRank], int], foreign: list[socket.socket]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setpgid(0, 0)
        for channel in foreign:
            channel.close()
        status = run_rank(local)
    finally:
        leave(status)


def _spawn(local: LocalRank, command: list[str], pools: dict[str, str]) -> int:
    for descriptor in (local.channel, local.listener):
        if descriptor is not None:
            os.set_inheritable(descriptor, True)
    environment = {**os.environ, **pools, VARIABLE: json.dumps(asdict(local))}
    return os.posix_spawn(command[0], command, environment, setpgroup=0)


@contextmanager
def _forwarding_signals(children: list[_Child]) -> Iterator[None]:
    """The ranks are in process groups of their own, so a terminal's signals reach them once, through us."""

    def send(number: int) -> None:
        for child in children:
            child.send(number)

    def suspend(number: int, frame: object) -> None:
        send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    with StopSignals(forward=send) as signals, ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, suspend))
        if signals.received:
            send(signals.received)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield


def _wait(children: list[_Child]) -> None:
    """Until all have ended, or for a short while after the first failure."""
    deadline = float("inf")
    with selectors.DefaultSelector() as selector:
        for child in children:
            child.channel.setblocking(False)
            selector.register(child.channel, selectors.EVENT_READ, child)
        while (running := [child for child in children if child.status is None]) and time.monotonic() < deadline:
            ending = len(selector.get_map()) < len(running)
            for key, _ in selector.select(0.005 if ending else 0.5):
                if not _read(key.data):
                    selector.unregister(key.fileobj)
            for child in running:
                pid, status = os.waitpid(child.pid, os.WNOHANG)
                if pid:
                    child.status = os.waitstatus_to_exitcode(status)
                    child.kill_group()
                    _read(child)
            if any(child.failed() for child in children):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _read(child: _Child) -> bool:
    """Take what the rank has written; false once it has closed the channel."""
    try:
        while part := child.channel.recv(65536):
            child.received += part
    except BlockingIOError:
        return True
    return False


def _first_cause(children: list[_Child]) -> Failure | None:
    reports = [report for child in children for report in child.reports() if report]
    if cause := next((report for report in reports if report.kind == "cause"), None):
        return cause
    for child in children:
        if child.status is not None and child.status < 0:  # we know more of a death than the other ranks do
            hint = ", perhaps for lack of memory" if child.status == -signal.SIGKILL else ""
            name = next((known.name for known in signal.Signals if known == -child.status), f"signal {-child.status}")
            return Failure(f"error: rank {child.rank} (process {child.pid}) was killed by {name}{hint}")
    silent = (child for child in children if child.failed())
    exits = (Failure(f"error: rank {child.rank} exited early with status {child.status}") for child in silent)
    return reports[0] if reports else next(exits, None)
