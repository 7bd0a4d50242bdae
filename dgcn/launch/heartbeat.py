"""Heartbeats between every rank and rank 0, on sockets beside the transport, which decide why a job ends.

The transports cannot tell: MPI and NCCL do not notice a dead peer, gloo blames an innocent one, and none
notices anything while its rank computes. Here a closed socket is a death and a silent one is a stall.
Rank 0 takes the first cause, shows it once and tells everyone. If rank 0 is the one that is lost, rank 1 shows it.
Until the transport has started, the same sockets carry the ranks' few start-up messages.
"""

from __future__ import annotations

import json
import math
import queue
import selectors
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from dgcn._util.units import name_ranks
from dgcn.errors import CommunicationError
from dgcn.launch.failure import Failure
from dgcn.launch.handshake import Link

_CAUSE_WAIT = 1.0
"""Seconds that a symptom waits for its cause to be reported."""
_TICK = 0.05
_ANSWER_WAIT = 10.0
"""Seconds that a rank with an error of its own waits for rank 0 to show it."""


class Heartbeat:
    def __init__(self, rank: int, timeout: float, show: Callable[[Failure], None]) -> None:
        self.rank = rank
        self.links: dict[int, Link] = {}
        self.timeout = timeout
        """Seconds of silence that end the job."""
        self.phase: Callable[[], str] = lambda: "start-up"
        self.on_verdict: Callable[[Failure], None] = lambda verdict: None
        self.verdict: Failure | None = None
        """The one failure that the whole job reports."""
        self._longest_wait = timeout
        self._show = show
        self._decided = threading.Event()
        self._lock = threading.RLock()
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._silence: dict[int, float] = defaultdict(float)
        self._symptom: tuple[float, Failure] | None = None
        self._started = self._closed = False

    def add(self, link: Link) -> None:
        link.socket.settimeout(_ANSWER_WAIT)
        if link.socket.family != socket.AF_UNIX:
            link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.links[link.rank] = link

    def start(self) -> None:
        self._started = True
        threading.Thread(target=self._listen, name="dgcn heartbeat", daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's JSON `value`, in rank order. The other ranks do not wait, and get an empty list."""
        if self.rank != 0:
            self._send(0, "data", value)
            return []
        return [value, *(theirs for _, theirs in sorted(self._receive().items()))]

    def scatter(self, values: list[Any]) -> Any:
        """This rank's entry of rank 0's `values`."""
        if self.rank != 0:
            return self._receive()[0]
        for rank in self.links:
            self._send(rank, "data", values[rank])
        return values[0]

    def finish(self) -> None:
        """Wait for every rank to finish, since launchers kill the rest when one exits with a non-zero status."""
        self.gather(None)
        if self.rank == 0:
            self._closed = True
            for rank in self.links:
                self._send(rank, "goodbye", None)
        else:
            self._receive()
        self.close()

    def fail(self, failure: Failure) -> Failure:
        """Report this rank's failure, and return the job's."""
        self._report(failure)
        is_symptom = failure.kind == "symptom"
        if self._started and not self._closed:
            self._decided.wait(_ANSWER_WAIT + (self.timeout if is_symptom and self.timeout < math.inf else 0))
        return self._conclude(self._with_suspects(failure) if is_symptom else failure, show_here=True)

    def leave(self, reason: Failure) -> None:
        """Close, and tell why, in case the others still need this rank."""
        self._report(reason)
        self.close()

    def close(self) -> None:
        self._closed = True
        for link in self.links.values():
            with suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)  # the listening thread closes it, once it has read everything

    def _report(self, failure: Failure) -> None:
        if self.rank != 0:
            self._send(0, "failure", asdict(failure))
        elif self._started:
            self._consider(failure)

    def _send(self, rank: int, kind: str, value: Any) -> None:
        with self._lock, suppress(OSError):  # a lost peer is noticed by reading
            self.links[rank].socket.sendall(json.dumps([kind, value]).encode() + b"\n")

    def _receive(self) -> dict[int, Any]:
        """One value from each link. A rank can be stuck while its heart still beats, so this has a deadline too."""
        received: dict[int, Any] = {}
        waited = 0.0 if self.rank == 0 else -2 * _CAUSE_WAIT  # rank 0 knows who is late, so it gives up first
        while missing := self.links.keys() - received.keys():
            try:
                rank, value = self._inbox.get(timeout=_TICK)
                received[rank] = value
            except queue.Empty:
                waited += _TICK
            if self.verdict is not None:
                raise CommunicationError(self.verdict.text.removeprefix("error: "))
            if waited > self._longest_wait:
                raise CommunicationError(
                    f"timed out after {self._longest_wait:g} s during {self.phase()}, waiting for {name_ranks(missing)}"
                )
        return received

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            for link in self.links.values():
                selector.register(link.socket, selectors.EVENT_READ, (link, bytearray()))
            last_beat = time.monotonic()
            while selector.get_map():
                interval = min(1.0, self.timeout / 8)
                for key, _ in selector.select(interval / 2):
                    if not self._read(*key.data):
                        selector.unregister(key.fileobj)
                        key.data[0].socket.close()
                if (elapsed := time.monotonic() - last_beat) >= interval and not self._closed:
                    last_beat += elapsed
                    self._beat(min(elapsed, 2 * interval))  # time that we spent suspended is not their silence
                if self._symptom and time.monotonic() > self._symptom[0]:
                    self._conclude(self._with_suspects(self._symptom[1]), show_here=True)

    def _read(self, link: Link, pending: bytearray) -> bool:
        """Handle what has arrived; false once the link has ended."""
        try:
            received = link.socket.recv(65536)
        except ConnectionError:
            received = b""
        except OSError:
            self._lose(f"the link to {link.name} broke during {self.phase()}")
            return False
        if not received:
            self._lose(f"{link.name} died during {self.phase()}: it crashed, was killed or ran out of memory")
            return False
        self._silence[link.rank] = 0.0
        pending += received
        while (end := pending.find(b"\n")) >= 0:
            kind, value = json.loads(pending[:end])
            del pending[: end + 1]
            if kind == "failure":
                self._consider(Failure(**value))
            elif kind == "verdict":
                self._conclude(Failure(**value), show_here=False)
            elif kind != "beat":
                self._closed = self._closed or kind == "goodbye"
                self._inbox.put((link.rank, value))
        return True

    def _beat(self, elapsed: float) -> None:
        for rank in self.links:
            self._send(rank, "beat", None)
            self._silence[rank] += elapsed
        if max(self._silence.values()) > self.timeout + elapsed:
            text = f"error: timed out after {self.timeout:g} s during {self.phase()}"
            self._conclude(self._with_suspects(Failure(text, kind="symptom")), show_here=self.rank <= 1)

    def _lose(self, reason: str) -> None:
        if not self._closed:
            self._conclude(Failure(f"error: {reason}", kind="death"), show_here=self.rank <= 1)

    def _consider(self, failure: Failure) -> None:
        if failure.kind != "symptom":
            self._conclude(failure, show_here=True)
        elif self._symptom is None:
            self._symptom = (time.monotonic() + _CAUSE_WAIT, failure)

    def _with_suspects(self, symptom: Failure) -> Failure:
        silent = [rank for rank, seconds in list(self._silence.items()) if seconds > min(self.timeout / 2, 5.0)]
        if not silent:
            return symptom
        who = self.links[silent[0]].name if len(silent) == 1 else name_ranks(silent)
        return Failure(f"{symptom.text}: no answer from {who}; a stall or a cut link", kind="symptom")

    def _conclude(self, failure: Failure, show_here: bool) -> Failure:
        with self._lock:
            if self.verdict is None:
                self.verdict = failure
                if show_here:
                    self._show(failure)
                if self.rank == 0:
                    for rank in self.links:
                        self._send(rank, "verdict", asdict(failure))
                self.on_verdict(failure)
                self._decided.set()
            return self.verdict
