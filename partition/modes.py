"""Who may read what dgcn writes."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dgcn._util.access import Access

OTHER_USERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> None:
    """Creates the folder, or closes the one that is there, so that only its owner can enter."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        # Some network file systems give all our files another owner.
        with tempfile.TemporaryFile(dir=folder) as ours:
            if os.fstat(ours.fileno()).st_uid != status.st_uid:
                raise PermissionError(f"{folder} belongs to another user")
    _take_away(folder, OTHER_USERS)


def copy_access(old: Path, new: Path) -> None:
    descriptor = os.open(new, os.O_RDONLY)
    try:
        if (access := Access.of(old)) is not None:
            access.give_to(descriptor)
    finally:
        os.close(descriptor)


def limit_access(folder: Path, sources: Iterable[Path]) -> None:
    """Closes the folder and its files to those whom the mode of one of the sources keeps out."""
    group, rights = folder.stat().st_gid, 0
    for status in map(os.stat, sources):
        if not status.st_mode & stat.S_IROTH:
            shared = status.st_mode & stat.S_IRGRP and status.st_gid == group
            rights |= stat.S_IRWXO if shared else OTHER_USERS
    for path in (folder, *folder.iterdir()):
        _take_away(path, rights)


def _take_away(path: Path, rights: int) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & rights:
        path.chmod(mode & ~rights)
