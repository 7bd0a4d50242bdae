"""Where the cache is, who may enter it, and its locks."""

from __future__ import annotations

import math
import os
import stat
from contextlib import closing, suppress
from pathlib import Path

from dgcn._util.lock import Lock, LockHeldError
from dgcn.errors import DataError
from dgcn.partition.modes import OTHER_USERS, make_private
from dgcn.partition.progress import Progress

SECTIONS = ("stores", "downloads", "checksums", "set-up")


def cache_folder() -> Path:
    if chosen := os.environ.get("DGCN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dgcn")


def is_cached(store: Path) -> bool:
    return store.resolve().parent == (cache_folder() / "stores").resolve()


def private_folder(section: str) -> Path:
    """One of `SECTIONS`, closed to other users. So is the cache itself, unless it also serves something else."""
    root = cache_folder()
    with suppress(OSError):  # The section's own mode is enough.
        if not root.exists() or not os.environ.get("DGCN_CACHE") or _is_only_ours(root):
            make_private(root)
    try:
        make_private(root / section)
        if (root / section).stat().st_mode & OTHER_USERS:
            raise PermissionError("its file system ignores modes")
    except OSError as error:
        cause = error.strerror or error
        raise DataError(f"cannot keep a private cache in {root / section} ({cause}); DGCN_CACHE moves it") from None
    return root / section


def locked(file: Path, progress: Progress) -> closing[Lock]:
    """Waits for as long as another process holds the lock."""
    try:
        try:
            return closing(Lock(file, patience=5))
        except LockHeldError as error:
            progress.say(f"waiting for the process that holds {file} ({error})")
            return closing(Lock(file, math.inf))
    except OSError as error:
        raise DataError(f"cannot take the lock {file} ({error}); DGCN_CACHE moves the cache") from None


def _is_only_ours(root: Path) -> bool:
    """Not a home or a folder like /tmp, even an empty one, and not a folder that holds other things."""
    shared = root.stat().st_mode & stat.S_ISVTX or root.resolve() == Path(os.path.expanduser("~")).resolve()
    return not shared and set(os.listdir(root)) <= set(SECTIONS)
