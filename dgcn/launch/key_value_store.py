"""The key-value store through which gloo's ranks learn each other's addresses.

torch's TCPStore would do, but it looks up the name of every address that it connects to. On a host whose name server
is out of reach, that stalls the start or prints a warning for each rank.
"""

from __future__ import annotations

import json
import socket
import threading
import zlib
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_LINES_AT_ONCE = 8


class KeyValueStore(dist.Store):
    """`sockets` are rank 0's to all the others, or another rank's one socket to rank 0."""

    def __init__(self, rank: int, sockets: list[socket.socket], timeout: float) -> None:
        super().__init__()
        self._known: dict[str, str] = {}
        self._received, self._lock = 0, threading.Lock()
        if rank == 0:  # it serves itself as it serves the others
            self._socket, served = socket.socketpair()
            server = _Server(timeout)
            for client in (served, *sockets):
                threading.Thread(target=server.serve, args=[client], name="dgcn key-value store", daemon=True).start()
        else:
            (self._socket,) = sockets
        self._socket.settimeout(timeout + 1)

    def set(self, key: str, value: Any) -> None:
        # gloo's entries count up the ranks, and every rank reads all of them.
        self._request(key, zlib.compress(value).hex())

    def get(self, key: str) -> bytes:
        self.wait([key])
        return zlib.decompress(bytes.fromhex(self._known[key]))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            if key not in self._known:
                self._request(key, None)
            if key not in self._known:
                raise RuntimeError("timed out")

    def __del__(self) -> None:
        self._socket.close()

    def _request(self, key: str, value: str | None) -> None:
        """Set `key`, or with None wait a while for someone to. Errors are RuntimeErrors, as in torch's own stores."""
        try:
            with self._lock, self._socket.makefile("rb") as replies:
                self._socket.sendall(json.dumps([key, value, self._received]).encode() + b"\n")
                count = int(replies.readline())
                self._known.update(json.loads(replies.readline()) for _ in range(count))
                self._received += count
        except (OSError, ValueError) as error:
            raise RuntimeError("timed out" if isinstance(error, TimeoutError) else "rank 0 has gone") from error


class _Server:
    """On rank 0. Entries are only ever added, so a reply holds just those after the ones that the client has."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._keys: set[str] = set()
        self._lines: list[bytes] = []
        self._changed = threading.Condition()

    def serve(self, client: socket.socket) -> None:
        client.settimeout(None)
        if client.family != socket.AF_UNIX:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, ValueError), client, client.makefile("rb") as requests:
            for request in requests:
                lines = self._reply(*json.loads(request))
                # A few at a time, or a thousand threads would each hold a copy of them all.
                for start in range(0, len(lines), _LINES_AT_ONCE):
                    client.sendall(b"".join(lines[start : start + _LINES_AT_ONCE]))

    def _reply(self, key: str, value: str | None, known: int) -> list[bytes]:
        with self._changed:
            if value is not None:
                self._keys.add(key)
                self._lines.append(json.dumps([key, value]).encode() + b"\n")
                self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._keys, self._timeout)
            return [b"%d\n" % (len(self._lines) - known), *self._lines[known:]]
