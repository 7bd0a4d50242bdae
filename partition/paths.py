"""Finding the files that a flag names. What might be data is read or refused, never passed over."""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.cache_folder import SECTIONS, cache_folder
from dgcn.partition.clutter import is_clutter, is_doubtful

_WILDCARD = re.compile(r"[*?\[]")


def list_parts(text: str, *, aliases: bool = False) -> list[Path]:
    """One file, or the files under a folder or a glob's matches, without markers such as _SUCCESS.

    Links are followed. A file that has several names is listed under one, or with `aliases` under each.
    """
    path = Path(text).expanduser()
    is_glob = not os.path.lexists(path) and _WILDCARD.search(text)
    search = _Search()
    try:
        if is_glob:
            search.visit(Path(path.anchor), path.relative_to(path.anchor).parts)
        elif stat.S_ISREG(_mode(path)):
            return [path]
        else:
            search.visit(path, ())
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise DataError(f"{error.filename} does not exist") from None
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from None
    # Of a file's names, its own says best what it holds.
    by_target = {file.resolve(): file for file in sorted(search.files, key=_preference, reverse=True)}
    for file, culprit in search.doubtful.items():
        if file.resolve() not in by_target:
            raise DataError(f"cannot tell whether {culprit} is a part of {text}; rename it if so, or else move it away")
    if not by_target:
        raise DataError(f"there are no files in {text}")
    return sorted(search.files if aliases else by_target.values(), key=_numeric_order)


class _Search:
    """Unlike `glob` and `os.walk`, it reports what it cannot read, and follows links without going round in circles."""

    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.doubtful: dict[Path, Path] = {}
        """Each file that may or may not be data, and the file or folder whose name casts the doubt."""
        self._seen: set[tuple[Path, tuple[str, ...], bool]] = set()
        self._listed: set[Path] = set()
        self._cache = {(cache_folder() / section).resolve() for section in SECTIONS}

    def visit(self, path: Path, pattern: tuple[str, ...], doubt: Path | None = None) -> None:
        """Takes what matches `pattern` under `path`; with no pattern, everything."""
        mode = _mode(path)
        if stat.S_ISDIR(mode):
            self._enter(path, pattern, doubt)
        elif not pattern:
            self._take(path, mode, doubt)

    def _take(self, file: Path, mode: int, doubt: Path | None) -> None:
        if not stat.S_ISREG(mode):
            raise DataError(f"{file} is not a regular file; save the data first, since it is read more than once")
        if doubt is None:
            self.files.add(file)
        elif file.stat().st_size:
            self.doubtful[file] = doubt

    def _enter(self, folder: Path, pattern: tuple[str, ...], doubt: Path | None) -> None:
        real = folder.resolve()
        pattern = () if pattern == ("**",) else pattern
        if (real, pattern, doubt is None) in self._seen:
            return
        self._seen.add((real, pattern, doubt is None))
        head, rest = (pattern[0], pattern[1:]) if pattern else ("*", ())
        if not _WILDCARD.search(head):
            try:
                (folder / head).lstat()
            except FileNotFoundError:
                return
            return self.visit(folder / head, rest, doubt)
        if head == "**":
            self._enter(folder, rest, doubt)
            rest = pattern
        self._listed.add(real)
        for name in sorted(fnmatch.filter(os.listdir(folder), head)):
            entry = folder / name
            if is_clutter(entry) or (target := Path(os.path.realpath(entry))) in self._cache:
                continue
            if target in real.parents and target not in self._listed:
                raise DataError(f"{entry} is a link to {target}, which holds the parts and more; remove the link")
            self.visit(entry, rest, doubt or (entry if is_doubtful(entry, head) else None))


def refuse_broken_link(path: Path) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise DataError(f"{path} is a link to {os.readlink(path)}, which does not exist")


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        refuse_broken_link(path)
        raise


def _preference(path: Path) -> tuple[bool, list[str]]:
    return path.is_symlink(), _numeric_order(path)


def _numeric_order(path: Path) -> list[str]:
    """Puts part-9 before part-10."""
    return [*(piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))), "", str(path)]
