"""Finding the files that a flag names, and the cache."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dgcn.errors import DataError
from dgcn.partition.progress import Progress

_NOT_DATA = re.compile(r"[._~].*|(readme|licen[cs]e).*|.*\.crc", re.IGNORECASE)


def cache_folder() -> Path:
    if chosen := os.environ.get("DGCN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dgcn")


@contextmanager
def locked(file: Path, progress: Progress) -> Iterator[None]:
    """Waits for as long as another process holds the lock, which the system releases if that process dies."""
    lock = FileLock(file)
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock.acquire(timeout=5))
            except Timeout:
                progress.say(f"waiting for the process that holds {file}")
                stack.enter_context(lock.acquire())
        except (OSError, NotImplementedError) as error:
            raise DataError(f"cannot take the lock {file} ({error}); DGCN_CACHE moves the cache") from None
        yield


def list_parts(text: str) -> list[Path]:
    """One file, a glob's matches, or the files under a folder, without markers such as _SUCCESS."""
    path = Path(text).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _files_under(path)
    elif path.exists():
        raise DataError(f"{text} is not a regular file; save the data first, since it is read more than once")
    elif re.search(r"[*?\[]", text):
        matches = map(Path, glob.glob(str(path), recursive=True))
        found = [file for file in matches if file.is_file() and not _NOT_DATA.fullmatch(file.name)]
    else:
        raise DataError(f"{text} does not exist")
    if not found:
        raise DataError(f"there are no files in {text}")
    return sorted(found, key=_numeric_order)


def source_files(text: str) -> list[Path]:
    """The files whose change makes a cached store stale. Of a dataset folder, only the parts that are read."""
    path = Path(text).expanduser()
    if (path / "raw").is_dir():
        return sorted(file for part in ("raw", "split") for file in _files_under(path / part))
    return list_parts(text)


def _files_under(folder: Path) -> list[Path]:
    found, cache = [], cache_folder()
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] not in "._" and Path(parent, name).absolute() != cache]
        found += [Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name)]
    return [file for file in found if file.is_file()]


def _numeric_order(path: Path) -> list[str]:
    """Puts part-9 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]
