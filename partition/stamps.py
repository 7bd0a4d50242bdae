"""What a store was made from: each question that the readers put to the file system, and its answer.

Readers find their files through `Stamps` alone, which the tests check against what is really opened.
"""

from __future__ import annotations

import glob
import os
import stat
import time
from pathlib import Path
from typing import Any

from dgcn.errors import DataError
from dgcn.partition.paths import list_parts, refuse_broken_link

_COARSEST_TICK_SECONDS = 2


class Stamps:
    def __init__(self, answers: dict[str, dict[str, Any]] | None = None) -> None:
        self.answers = answers or {"file": {}, "matches": {}, "parts": {}}
        """By question and absolute path, as JSON can hold them."""

    def path(self, path: Path) -> Path:
        """One that may be read or be missing. Its later appearance is a change too."""
        refuse_broken_link(path)
        if (key := str(path.absolute())) not in self.answers["file"]:
            _outlast_tick(path)
            self.answers["file"][key] = _answer("file", key)
        return path

    def matches(self, folder: Path, pattern: str) -> list[Path]:
        """The folder's entries that fit the pattern, in order."""
        key = os.path.join(glob.escape(str(self.path(folder).absolute())), pattern)
        if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
            raise DataError(f"cannot read {folder}: Permission denied")
        names = self.answers["matches"].setdefault(key, _answer("matches", key))
        return [self.path(folder / name) for name in names]

    def parts(self, text: str, *, aliases: bool = False) -> list[Path]:
        """As `list_parts`."""
        path = Path(text).expanduser()
        key = str(path.absolute() if os.path.lexists(path) else Path(glob.escape(os.getcwd()), path))
        self.answers["parts"].setdefault(key, _answer("parts", key))
        return [self.path(part) for part in list_parts(text, aliases=aliases)]

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in self.answers["file"] if os.path.isfile(path)]

    def first_change(self) -> str | None:
        """A path about which the answer is no longer the same."""
        asked = ((question, *item) for question, answers in self.answers.items() for item in answers.items())
        return next((path for question, path, answer in asked if _answer(question, path) != answer), None)


def _answer(question: str, path: str) -> Any:
    try:
        if question == "parts":
            return [[str(part), os.path.realpath(part)] for part in list_parts(path, aliases=True)]
        if question == "matches":
            return sorted(map(os.path.basename, glob.glob(path)))
        status = os.stat(path)
    except (OSError, DataError):
        return "a broken link" if os.path.islink(path) else "nothing"
    if not stat.S_ISREG(status.st_mode):
        return [os.path.realpath(path)]
    # The change time catches a file that was replaced by one of the same size and date.
    return [os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _outlast_tick(path: Path) -> None:
    """Where time stamps are whole seconds, a second change within the same one would leave no trace."""
    if os.path.isfile(path) and (changed := os.stat(path).st_ctime).is_integer():
        time.sleep(min(max(changed + _COARSEST_TICK_SECONDS - time.time(), 0), _COARSEST_TICK_SECONDS))
