"""One writer at a time, for run folders, stores and the cache, across all the hosts that share a file system.

`flock` cannot serve: some cluster mounts refuse it, and others grant it on every node at once. Creating a file
exclusively works on all of them. The holder renews the file's time stamp, which tells it from one that was killed.
"""

from __future__ import annotations

import os
import re
import socket
import threading
import time
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

LEASE_SECONDS = 30.0
"""A holder on another host is taken for dead once it has been watched for this long without a renewal."""

_RENEWAL_SECONDS = 1.0
_LONG_AGO_SECONDS = 600.0
"""More than hosts' clocks differ by, so a lock that is this old needs no watching."""

_SIGNATURE = re.compile(r"(process ([0-9]+) on .*)\n(.*)\n([0-9]+)\n")


class LockHeldError(Exception):
    """Another process has the lock. The message names it."""


class Lock:
    """Held from construction until `close`, as a file that exists for just that long.

    Args:
        path: the file. Its folder is made if need be.
        patience: seconds to wait for a living holder, before raising `LockHeldError`.
    """

    def __init__(self, path: Path, patience: float) -> None:
        started = watched_since = time.monotonic()
        last: _Sighting | None = None
        renewed = False
        while not self._create(path):
            seen, now = _Sighting.of(path), time.monotonic()
            if seen != last:
                last, watched_since, renewed = seen, now, last is not None
            if seen is None:
                continue
            alive = seen.runs_here()
            expired = now - watched_since > LEASE_SECONDS or time.time() - seen.renewed > _LONG_AGO_SECONDS
            if alive is False or (alive is None and expired):
                _break(path, seen)
            elif (alive or renewed) and now - started >= patience:
                raise LockHeldError(seen.holder)
            else:
                time.sleep(min(0.02 + (now - started) / 10, 1))  # a thousand ranks may be asking one file server

    @property
    def held(self) -> bool:
        """False once the file was removed, by a user or by a process that took this one for dead."""
        return self._release.alive and _is_at(self._file, self._name, self._folder)

    def close(self) -> None:
        self._release()

    def _create(self, path: Path) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)  # which follows the folder if it is renamed
        except FileNotFoundError:  # A holder that gives up may remove the folder.
            return False
        try:
            file = os.open(path.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        except OSError as error:
            removed = not _is_at(folder, str(path.parent))
            os.close(folder)
            if removed or isinstance(error, FileExistsError):
                return False
            raise OSError(error.errno, error.strerror, str(path)) from None
        self._file, self._name, self._folder, released = file, path.name, folder, threading.Event()
        renewer = threading.Thread(target=_renew, args=[file, released], name="dgcn lock", daemon=True)
        self._release = weakref.finalize(self, _release, file, path.name, folder, released, renewer, os.getpid())
        signature = f"process {os.getpid()} on {socket.gethostname()}\n{_process_table()}\n{os.fstat(file).st_ino}\n"
        with suppress(OSError):  # On a full disk, the renewals alone speak for the holder.
            os.write(file, signature.encode())
            os.fsync(file)
        _stamp(file)
        renewer.start()
        return True


class _Sighting(NamedTuple):
    """Another process's lock, at one moment."""

    inode: int
    renewed: float
    signature: str

    @classmethod
    def of(cls, path: Path) -> _Sighting | None:
        signature = b""
        try:
            # Opening also makes NFS ask its server for the time stamp.
            with suppress(PermissionError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                signature = file.read(1000)
            status = path.lstat()
        except FileNotFoundError:
            return None
        return cls(status.st_ino, status.st_mtime, signature.decode(errors="replace"))

    @property
    def holder(self) -> str:
        return match[1] if (match := _SIGNATURE.fullmatch(self.signature)) else "an unnamed process"

    def runs_here(self) -> bool | None:
        """None if the holder is not among the processes that this one can see."""
        import psutil

        match = _SIGNATURE.fullmatch(self.signature)
        if not match or match[3] != _process_table():
            return None
        if int(match[4]) != self.inode:
            return False  # a copy, which came with a copy of the folder
        try:
            process = psutil.Process(int(match[2]))
            # A process that began after the last renewal has only inherited the number.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= self.renewed + 1
        except psutil.Error:  # Other users' processes may be hidden, though not from a signal.
            return None if psutil.pid_exists(int(match[2])) else False


def _break(path: Path, dead: _Sighting) -> None:
    """Under a second lock: of two waiters that both removed the file, the later would remove the earlier one's."""
    with closing(Lock(path.with_name(f"{path.name}+"), patience=LEASE_SECONDS)):
        if _Sighting.of(path) == dead:
            path.unlink(missing_ok=True)


def _renew(file: int, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SECONDS):
        _stamp(file)


def _stamp(file: int) -> None:
    """With this host's clock, since the file server's may be far off."""
    with suppress(OSError):
        os.utime(file, (now := time.time(), now))


def _release(file: int, name: str, folder: int, released: threading.Event, renewer: threading.Thread, pid: int) -> None:
    if pid != os.getpid():  # a fork that ends
        return
    released.set()
    with suppress(RuntimeError):
        renewer.join()
    ours = _is_at(file, name, folder)
    os.close(file)  # first, since NFS keeps a removed file in its folder for as long as it is open
    if ours:
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)
    os.close(folder)


def _is_at(file: int, name: str, folder: int | None = None) -> bool:
    try:
        return os.path.samestat(os.stat(name, dir_fd=folder), os.fstat(file))
    except OSError:
        return False


def _process_table() -> str:
    """Equal for processes that know each other by the same numbers, which containers on one host do not."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    return " ".join(parts)
