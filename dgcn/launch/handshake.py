"""Connecting every rank to rank 0, the root. Rank 0 speaks first, so that nothing is ever sent to a stranger's port."""

from __future__ import annotations

import json
import os
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dgcn._util.units import name_ranks
from dgcn.errors import CommunicationError, UsageError
from dgcn.launch import addresses
from dgcn.launch.discovery import Placement
from dgcn.launch.rendezvous import Endpoint, Rendezvous

_HELLO_BYTES = 512


@dataclass
class Link:
    rank: int
    """The rank at the other end."""
    name: str
    socket: socket.socket

    def outward_address(self) -> str | None:
        """This end's address, if the other end is on another host."""
        if self.socket.family == socket.AF_UNIX:
            return None
        ends = self.socket.getsockname(), self.socket.getpeername()
        ours, theirs = (end[0].removeprefix("::ffff:") for end in ends)  # IPv4 in IPv6's form
        return None if ours == theirs or addresses.is_loopback(theirs) else ours


def handshake(placement: Placement, rendezvous: Rendezvous, timeout: float) -> Iterator[Link]:
    """Rank 0's links to all the others as they arrive, or another rank's one link to rank 0."""
    if rendezvous.listener is None:
        yield _connect_to_root(placement, rendezvous, timeout)
        return
    root = rendezvous.look_up()
    assert root is not None
    missing = set(range(1, placement.size))
    with rendezvous.listener as listener:
        for connection, hello in _greet_all(listener, _hello(placement, root.token), timeout):
            if (peer := _parse_hello(hello, root.token)) is None:
                connection.close()
                continue
            rank, size, name = peer
            yield Link(rank if rank in missing else -1, name, connection)
            if size != placement.size:
                raise UsageError(f"{name} was started as one of {size} ranks, but rank 0 as one of {placement.size}")
            if rank not in missing:
                raise UsageError(f"two processes were started as rank {rank}; do two jobs share MASTER_PORT?")
            missing.remove(rank)
            if not missing:
                return
    advice = rendezvous.advice and f"; if they are running, {rendezvous.advice}"
    raise CommunicationError(f"{name_ranks(missing)} did not join within {timeout:g} s during start-up{advice}")


def own_name(rank: int) -> str:
    return f"rank {rank} (process {os.getpid()} on {socket.gethostname()[:64]})"


def _hello(placement: Placement, token: str) -> bytes:
    name = own_name(placement.rank)
    return json.dumps([token, placement.rank, placement.size, name]).encode().ljust(_HELLO_BYTES)


def _parse_hello(hello: bytes, token: str) -> tuple[int, int, str] | None:
    with suppress(ValueError, TypeError):
        their_token, rank, size, name = json.loads(hello)
        if their_token == token:
            return int(rank), int(size), str(name)
    return None


def _greet_all(listener: socket.socket, greeting: bytes, timeout: float) -> Iterator[tuple[socket.socket, bytes]]:
    """Greet each connection and yield it with its answer. One that stays silent holds up no other."""
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if key.fileobj is listener:
                    with suppress(ConnectionError):
                        connection = listener.accept()[0]
                        connection.sendall(greeting)
                        selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
                    continue
                connection, answer = key.data
                part = b""
                with suppress(OSError):
                    part = connection.recv(_HELLO_BYTES - len(answer))
                answer += part
                if not part or len(answer) == _HELLO_BYTES:
                    selector.unregister(connection)
                    yield connection, bytes(answer)


def _connect_to_root(placement: Placement, rendezvous: Rendezvous, timeout: float) -> Link:
    start = time.monotonic()
    tried: list[Endpoint] = []
    # A little longer than rank 0 waits, since its message names all that are missing.
    while (waited := time.monotonic() - start) < timeout + 2:
        if root := rendezvous.look_up():
            tried = root.endpoints
            for endpoint in tried:
                if link := _try_endpoint(placement, endpoint, root.token, patience=min(1 + waited, 10)):
                    return link
        time.sleep(min(0.01 + waited / 20, 1))
    places = ", ".join(f"{endpoint[0]} port {endpoint[1]}" for endpoint in tried[:3] if isinstance(endpoint, tuple))
    advice = rendezvous.advice and f" (tried {places or 'no address'}); if it is running, {rendezvous.advice}"
    raise CommunicationError(f"rank {placement.rank} did not reach rank 0 within {timeout:g} s during start-up{advice}")


def _try_endpoint(placement: Placement, endpoint: Endpoint, token: str, patience: float) -> Link | None:
    family = socket.AF_UNIX if isinstance(endpoint, str) else socket.AF_INET6 if ":" in endpoint[0] else socket.AF_INET
    with suppress(OSError), socket.socket(family) as connection:
        connection.settimeout(patience)
        connection.connect(endpoint)
        with connection.makefile("rb") as reader:
            greeting = reader.read(_HELLO_BYTES)
        if root := _parse_hello(greeting, token):
            connection.sendall(_hello(placement, token))
            return Link(0, root[2], connection.dup())
    return None
