"""The file of the block picture, which bears a mark so that no other file is replaced by mistake."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgcn.errors import UsageError
from dgcn.files import replacing, write_error

_MARK = "dgcn block picture"


def is_our_picture(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return start.startswith(b"\x89PNG") and b"tEXtSoftware\0" + _MARK.encode() in start


@dataclass(frozen=True)
class PictureFile:
    path: Path
    overwrite: bool = False

    def is_foreign(self) -> bool:
        return os.path.lexists(self.path) and not is_our_picture(self.path)

    def check(self) -> None:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise UsageError(f"{self.path} is not a regular file; name another with --picture")
        if self.is_foreign() and not self.overwrite:
            raise UsageError(
                f"{self.path} exists and is no picture that dgcn drew; name another file with --picture, or replace"
                " it with --overwrite"
            )

    def save(self, figure: Any) -> None:
        self.check()  # The file may have appeared in the meantime.
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(self.path, error) from None
        with replacing(self.path) as file:
            figure.savefig(file, format="png", dpi=110, metadata={"Software": _MARK})
