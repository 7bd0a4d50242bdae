"""Writing that a crash or a full disk cannot leave half done, and reading that names what is wrong."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from dgcn._util.access import Access
from dgcn.errors import DataError, DgcnError

_PARTIAL = re.compile(r"(.+)\.[0-9a-f]{8}\.partial")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well and the bytes are on disk.

    It gets the permissions of the file that it replaces. A link stays, and the file that it leads to is replaced.
    """
    try:
        with replacing_entry(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise write_error(path, error) from None


@contextmanager
def replacing_entry(path: PurePath, folder: int | None = None, access: Access | None = None) -> Iterator[BinaryIO]:
    """As `replacing`, but a link is itself replaced, and errors are the system's.

    `path` starts from the descriptor `folder`. `access` serves where there is no file to replace.
    """
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    access = Access.of(str(path), folder) or access
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if access else 0o666, dir_fd=folder)
    try:
        with open(descriptor, "r+b") as file:
            yield file
            file.flush()
            if access := Access.of(str(path), folder) or access:  # it may have changed during a long write
                access.give_to(descriptor)
            os.fsync(descriptor)
        os.replace(partial, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(partial, dir_fd=folder)
    with suppress(OSError):  # some network file systems cannot sync a folder
        parent = os.open(path.parent, os.O_RDONLY, dir_fd=folder)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def intended_name(name: str) -> str | None:
    """The name that a file would have taken, if it is one that a kill left half written."""
    match = _PARTIAL.fullmatch(name)
    return match[1] if match else None


def write_error(path: Path, error: OSError) -> DgcnError:
    return DgcnError(f"cannot write {path}: {error.strerror or error}; what was saved before is intact")


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def json_file(value: Any) -> bytes:
    return (to_json(value, indent=2) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise DataError(f"{path} is damaged: it holds no JSON object")
    return value


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
