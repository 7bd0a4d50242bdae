"""One writer at a time, for run folders, stores and the cache. A process that is killed leaves no stale lock."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # 524 is Linux's ENOTSUPP, which Cray's DVS returns
_SIGNATURE = re.compile(r"process ([0-9]+) on (\S*)\n?")


class LockHeldError(Exception):
    """Another process has the lock. The message names it."""


class Lock:
    """An exclusive `flock` on a file, from construction until `close`.

    Where the file system has no `flock`, a marker beside the file stands in. Only the holder's own host can tell that
    a marker is stale, so a caller that must never be locked out passes `go_unlocked`.

    Args:
        path: made if need be, with its folder.
        patience: seconds to wait for another holder, before raising `LockHeldError`.
        follow_link: whether `path` may be a symbolic link.
        go_unlocked: called in place of setting a marker.
    """

    def __init__(
        self, path: Path, patience: float, *, follow_link: bool = False, go_unlocked: Callable[[], None] | None = None
    ) -> None:
        self._marker: Path | None = None
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | (0 if follow_link else os.O_NOFOLLOW)
        deadline = time.monotonic() + patience
        while True:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = os.fdopen(os.open(path, flags, 0o666), "r+b", buffering=0)
            try:
                self._take(path, go_unlocked)
                break
            except BaseException as error:
                self.file.close()
                if not isinstance(error, LockHeldError) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.05)
        with suppress(OSError):  # the signature only helps a message, and the disk may be full
            if not (text := self._read()) or _SIGNATURE.fullmatch(text):  # or the file is another program's
                self.file.truncate(0)
                self.file.write(f"{_signature()}\n".encode())

    def close(self) -> None:
        if self._marker and not self.file.closed:
            self._marker.unlink(missing_ok=True)
        self.file.close()

    def _take(self, path: Path, go_unlocked: Callable[[], None] | None) -> None:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A holder that gives up may remove its folder, and the file with it.
            if not os.path.samestat(os.fstat(self.file.fileno()), path.stat()):
                raise FileNotFoundError
        except (BlockingIOError, PermissionError, FileNotFoundError):
            raise LockHeldError(self._read().strip() or "an unnamed process") from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            if go_unlocked:
                return go_unlocked()
            self._marker = _set_marker(Path(f"{path}.held"))

    def _read(self) -> str:
        return os.pread(self.file.fileno(), 400, 0).decode(errors="replace")


def _set_marker(marker: Path) -> Path:
    """A link whose target names this process. Making a link is atomic, on network file systems too."""
    import psutil

    with suppress(FileExistsError):
        marker.symlink_to(_signature())
        return marker
    with suppress(FileNotFoundError):  # it has just been released
        holder = _SIGNATURE.fullmatch(signature := os.readlink(marker))
        if not holder or holder[2] != socket.gethostname() or psutil.pid_exists(int(holder[1])):
            raise LockHeldError(f"{signature}; if that has ended, remove {marker}")
        if os.readlink(marker) == signature:  # or it released the lock before it ended
            # A dead holder's marker stays: of two waiters that removed it, the second would remove the first one's.
            marker = Path(f"{marker}+")
    return _set_marker(marker)


def _signature() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"
