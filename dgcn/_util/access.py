"""Who may read a file, to be handed on to the file that takes its place."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Access:
    mode: int
    owner: int
    group: int
    acl: bytes | None

    @classmethod
    def of(cls, path: str | Path, folder: int | None = None) -> Access | None:
        """None if there is no such file. `folder` is the descriptor of the folder that `path` starts from."""
        try:
            status = os.stat(path, dir_fd=folder)
        except FileNotFoundError:
            return None
        acl = None
        if sys.platform == "linux":
            with suppress(OSError):
                acl = os.getxattr(path if folder is None else f"/proc/self/fd/{folder}/{path}", _ACL)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def give_to(self, file: int) -> None:
        """`file` must be private so far. Where the system refuses a step, it ends up more private, never less."""
        for owner, group in ((-1, self.group), (self.owner, -1)):
            with suppress(OSError):
                os.fchown(file, owner, group)
        same_group = os.fstat(file).st_gid == self.group
        with suppress(OSError):
            if sys.platform == "linux":
                with suppress(OSError):
                    os.removexattr(file, _ACL)  # the folder's default, which the earlier file may not have had
                if self.acl and same_group:
                    os.setxattr(file, _ACL, self.acl)
            os.fchmod(file, self.mode if same_group else self.mode & ~stat.S_IRWXG)
