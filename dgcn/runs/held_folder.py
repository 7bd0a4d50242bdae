"""A locked folder, reached by its descriptor: its name may pass to another job's folder at any time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import BinaryIO

from dgcn._util.access import Access
from dgcn._util.files import replacing_entry, write_error
from dgcn._util.lock import Lock, LockHeldError
from dgcn.errors import DgcnError, UsageError

LOCK = ".dgcn-lock"
DAMAGED = ".damaged"
PATIENCE = 3.0
"""Seconds to wait for the lock, so that the rank of a job that was just killed can go."""


class HeldFolder:
    """Names are relative to the folder. Whatever changes a file first makes sure that the lock still stands."""

    def __init__(self, path: Path) -> None:
        self._given = path
        try:
            self._lock = Lock(path / LOCK, PATIENCE)
        except LockHeldError as error:
            raise UsageError(f"another job is writing to {path} ({error})") from None
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    @property
    def path(self) -> Path:
        """Where the folder is now, if it was renamed and the system can tell."""
        for path in (self._given, Path(os.path.realpath(f"/proc/self/fd/{self._descriptor}"))):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(self._descriptor)):
                    return path
        return self._given

    def require_held(self) -> None:
        if not self._lock.held:
            cause = f"{self._given} or its {LOCK} was removed during the run"
            raise DgcnError(f"{cause}, so this job stops: the folder may be another job's by now")

    def has(self, name: str, file: BinaryIO) -> bool:
        """Whether `name` still leads to the open `file`."""
        try:
            return os.path.samestat(os.stat(name, dir_fd=self._descriptor), os.fstat(file.fileno()))
        except OSError:
            return False

    def files(self, subfolder: str = ".") -> list[str]:
        """In order, and with links but without folders."""
        try:
            descriptor = os.open(subfolder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return []
        try:
            with os.scandir(descriptor) as entries:
                return sorted(str(PurePath(subfolder, entry.name)) for entry in entries if not entry.is_dir())
        finally:
            os.close(descriptor)

    def access(self, name: str) -> Access | None:
        return Access.of(name, self._descriptor)

    def read(self, name: str, size: int = -1) -> bytes:
        """Empty if there is no such file."""
        with suppress(FileNotFoundError), open(name, "rb", opener=self._open) as file:
            return file.read(size)
        return b""

    def open(self, name: str) -> BinaryIO:
        """A file that this job has written, to go on writing."""
        self.require_held()
        return open(name, "r+b", buffering=0, opener=self._open)

    def write(self, name: str, content: bytes | Iterable[bytes], access: Access | None = None) -> None:
        """A link of that name is replaced and not followed: it may lead into another run."""
        self.require_held()
        try:
            with suppress(FileExistsError):
                os.mkdir(PurePath(name).parent, dir_fd=self._descriptor)
            with replacing_entry(PurePath(name), self._descriptor, access) as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                self.require_held()
        except OSError as error:
            self.require_held()
            raise write_error(self.path / name, error) from None

    def remove(self, name: str) -> None:
        self.require_held()
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def set_aside(self, name: str) -> str:
        """Rename a file to NAME.damaged, or to NAME.2.damaged and so on if that is taken, and return the new name."""
        self.require_held()
        path = PurePath(name)
        taken = self.files(str(path.parent))
        suffixes = (DAMAGED if number == 1 else f".{number}{DAMAGED}" for number in itertools.count(1))
        aside = next(other for suffix in suffixes if (other := str(path.with_suffix(suffix))) not in taken)
        os.rename(name, aside, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        return aside

    def close(self, *, remove_if_empty: bool) -> None:
        self._lock.close()
        with suppress(OSError):
            if remove_if_empty and os.path.samestat(self._given.stat(), os.fstat(self._descriptor)):
                self._given.rmdir()
        os.close(self._descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, dir_fd=self._descriptor)
