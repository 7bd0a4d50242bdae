"""A rank started by --nproc, and its channel to the process that supervises it."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import NoReturn

from dgcn.launch.discovery import Placement
from dgcn.launch.failure import Failure
from dgcn.launch.rendezvous import Rendezvous, RootAddress
from dgcn.launch.signals import STOP_SIGNALS

VARIABLE = "DGCN_LOCAL_RANK"


@dataclass(frozen=True)
class LocalRank:
    rank: int
    size: int
    root: str
    """Rank 0's `RootAddress`, as JSON."""
    channel: int
    """A socket's descriptor. The rank reports there how it ended; the supervisor never writes."""
    listener: int | None

    @classmethod
    def from_environment(cls) -> LocalRank | None:
        text = os.environ.pop(VARIABLE, None)  # the rank's own children are not ranks
        return cls(**json.loads(text)) if text else None

    @property
    def placement(self) -> Placement:
        return Placement("nproc", self.rank, self.size)

    def rendezvous(self) -> Rendezvous:
        listener = None if self.listener is None else socket.socket(fileno=self.listener)
        return Rendezvous(lambda: RootAddress.decode(self.root), listener)

    def follow_supervisor(self) -> None:
        """Die when the supervisor does, and start taking the signals that it held back."""

        def watch() -> None:
            with suppress(OSError):
                os.read(self.channel, 1)
            os.killpg(os.getpid(), signal.SIGKILL)

        os.set_inheritable(self.channel, False)
        threading.Thread(target=watch, name="dgcn supervisor", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def report(self, failure: Failure | None) -> None:
        """None stands for a normal end."""
        with suppress(OSError), open(self.channel, "w", closefd=False) as channel:
            channel.write(json.dumps(failure and asdict(failure)) + "\n")


def leave(status: int) -> NoReturn:
    """End this process and its children now, without the destructors that would wait for lost peers."""
    try:
        kill_children()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        os._exit(status)


def kill_children(spare: frozenset[int] = frozenset()) -> None:
    import psutil

    for child in psutil.Process().children():
        if child.pid not in spare:
            with suppress(psutil.Error):
                for process in (*child.children(recursive=True), child):
                    process.kill()
