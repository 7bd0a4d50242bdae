"""Where gloo's ranks post their addresses for each other.

torch's TCPStore would do, but it looks up the name of every address that it connects to. On a host whose name server
is out of reach, that stalls the start or prints a warning for each rank.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from dgcn.launch.meeting import Link


class _Notices:
    """Rank 0's copy. Notices are only ever added, so a reader needs just those after the ones that it has."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._posted: dict[str, str] = {}
        self._changed = threading.Condition()

    def ask(self, key: str, value: str | None, known: int) -> list[tuple[str, str]]:
        """Post `value`, or wait a while for someone to post `key`."""
        with self._changed:
            if value is not None:
                self._posted[key] = value
                self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._posted, self._timeout)
            return list(self._posted.items())[known:]

    def serve(self, link: Link) -> None:
        with suppress(OSError, ValueError), link.socket, link.socket.makefile("rb") as requests:
            for request in requests:
                link.socket.sendall(json.dumps(self.ask(*json.loads(request))).encode() + b"\n")


class Board(dist.Store):
    """`links` are rank 0's to all the others, or another rank's one link to rank 0."""

    def __init__(self, rank: int, links: Sequence[Link], timeout: float) -> None:
        super().__init__()
        self._known: dict[str, str] = {}
        self._lock = threading.Lock()
        self._notices = _Notices(timeout) if rank == 0 else None
        self._socket = None if rank == 0 else links[0].socket
        for link in links:
            link.socket.settimeout(None if rank == 0 else timeout + 1)
            if self._notices:
                threading.Thread(target=self._notices.serve, args=[link], name="dgcn board", daemon=True).start()

    def set(self, key: str, value: Any) -> None:
        self._ask(key, value.hex())

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._known[key])

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            if key not in self._known:
                self._ask(key, None)
            if key not in self._known:
                raise RuntimeError("timed out")

    def __del__(self) -> None:
        if self._socket:
            self._socket.close()

    def _ask(self, key: str, value: str | None) -> None:
        with self._lock:
            request = key, value, len(self._known)
            self._known.update(self._notices.ask(*request) if self._notices else self._ask_rank_0(request))

    def _ask_rank_0(self, request: tuple[str, str | None, int]) -> list[tuple[str, str]]:
        assert self._socket is not None
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            with self._socket.makefile("rb") as replies:
                return json.loads(replies.readline())
        except TimeoutError as error:
            raise RuntimeError("timed out") from error
        except (OSError, ValueError) as error:
            raise RuntimeError("rank 0 has gone") from error  # as torch's own stores raise it
