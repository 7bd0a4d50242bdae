"""One writer for each run folder. The kernel holds the lock, so a killed job leaves no stale one behind."""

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
from typing import BinaryIO

from dgcn.errors import UsageError

LOCK = ".lock"
PATIENCE = 3.0
"""Seconds, for the rank of a job that was just killed to go."""


def lock_folder(folder: Path, warn: Callable[[str], None]) -> BinaryIO:
    """Make the folder if need be. It is this job's until the returned file is closed."""
    path, deadline = folder / LOCK, time.monotonic() + PATIENCE
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that gives up removes its empty folder, and the lock file with it.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
        except (BlockingIOError, PermissionError, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                file.close()
                raise
            warn(f"the file system of {folder} has no locks, so nothing stops a second job from writing there")
            break
        with file:
            if time.monotonic() > deadline:
                file.seek(0)
                holder = file.read(200).decode(errors="replace").strip()
                raise UsageError(f"another job is writing to {folder}" + (f" ({holder})" if holder else ""))
        time.sleep(0.05)
    with suppress(OSError):  # the name only helps a message, and the disk may be full
        file.seek(0)
        if re.fullmatch(rb"(process [0-9]+ on \S*\n)?", file.read(400)):  # or the file is another program's
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
    return file
