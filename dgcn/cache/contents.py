"""The entries of the cache. Its folder may hold a user's files too, so only names that dgcn gives are touched."""

from __future__ import annotations

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dgcn._util.lock import Lock, LockHeldError
from dgcn._util.stdout import say
from dgcn._util.units import printable, readable_memory
from dgcn.errors import DataError, UsageError
from dgcn.partition import set_up_files
from dgcn.partition.cache_folder import SECTIONS, cache_folder
from dgcn.partition.catalogue import DATASETS
from dgcn.partition.download import LOCK_NAME

_STORE = re.compile(r"\.?([\w.-]+?-[0-9a-f]{16})(-[0-9a-f]{16}|\.json|\.new|\.new\.partial)")
"""The stores of one request, their index, and one that is being written."""
_FILES = {"checksums": re.compile("[0-9a-f]{64}"), set_up_files.SECTION: set_up_files.FILE_NAME}


def show() -> None:
    sizes = {name: sum(map(_size, paths)) for name, paths in _entries().items()}
    for name, size in sizes.items():
        limit = f" (at most {readable_memory(set_up_files.size_limit())})" if name == set_up_files.SECTION else ""
        say(f"{readable_memory(size):>9}  {name}{limit}")
    say(f"{readable_memory(sum(sizes.values())):>9}  in {printable(str(cache_folder()))}")


def clear(names: Sequence[str]) -> None:
    entries = _entries()
    if unknown := [name for name in names if name not in (*entries, *SECTIONS, "all")]:
        raise UsageError(f"the cache has no {unknown[0]!r}; dgcn cache lists what it has")
    chosen = [name for name in entries if {name, name.partition("/")[0], "all"} & set(names)]
    freed = sum(_size(path) for name in chosen for path in entries[name])
    with ExitStack() as locks:
        try:
            for name in chosen:
                if lock := _lock_of(name):
                    locks.enter_context(closing(Lock(lock, patience=0)))
            for name in chosen:
                for path in entries[name]:
                    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        except LockHeldError as error:
            raise DataError(f"{name} is being written by {error}, so nothing was removed") from None
        except OSError as error:
            raise DataError(f"cannot remove {name}: {error}") from None
    say(f"removed {readable_memory(freed)}")


def _entries() -> dict[str, list[Path]]:
    entries, downloads = defaultdict(list), {dataset.name for dataset in DATASETS}
    for section in SECTIONS:
        folder = cache_folder() / section
        for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
            if section == "stores" and (store := _STORE.fullmatch(name)):
                entries[f"{section}/{store[1]}"].append(folder / name)
            elif section == "downloads" and name in downloads and not (folder / name).is_symlink():
                entries[f"{section}/{name}"].append(folder / name)
            elif section in _FILES and _FILES[section].fullmatch(name):
                entries[section].append(folder / name)
    return entries


def _lock_of(entry: str) -> Path | None:
    path = cache_folder() / entry
    return {"stores": path.with_name(f"{path.name}.held"), "downloads": path / LOCK_NAME}.get(entry.partition("/")[0])


def _size(path: Path) -> int:
    total = 0
    for file in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
        with suppress(FileNotFoundError):
            total += 0 if file.is_dir() else file.lstat().st_size
    return total
