"""Files at a path that the user names. Unasked, only dgcn's own unchanged output is replaced.

The proof is a checksum in an extended attribute, since formats such as CSV have no room for one.
"""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dgcn._util.files import replacing, write_error
from dgcn.errors import UsageError

_ATTRIBUTE = "user.dgcn.output"

Outputs = Mapping[Path, str]
"""Each file, and what it holds, such as "predictions"."""


def refuse_to_replace(outputs: Outputs, overwrite: bool) -> None:
    for path, kind in outputs.items():
        if not path.exists():
            continue
        if not path.is_file():
            raise UsageError(f"{path} is not a plain file; name another")
        if not overwrite and path.stat().st_size and (doubt := doubt_about(path, kind)):
            raise UsageError(f"{path} exists and {doubt}; add --overwrite to replace it, or name another file")


def require_writable(path: Path) -> None:
    """Makes the file's folder, and tries it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise write_error(path, error) from None


@contextmanager
def writing(outputs: Outputs, overwrite: bool) -> Iterator[list[BinaryIO]]:
    """Files that take their places once the block has ended well. Call `refuse_to_replace` before the work."""
    with ExitStack() as stack:
        for path in outputs:
            require_writable(path)
        # Opened last, the first file is the one that an error names.
        files = [stack.enter_context(replacing(path)) for path in reversed(list(outputs))][::-1]
        yield files
        for file, kind in zip(files, outputs.values(), strict=True):
            mark = _mark(file, kind)
            if sys.platform == "linux":
                with suppress(OSError):  # not every file system has extended attributes
                    os.setxattr(file.fileno(), _ATTRIBUTE, mark)
        refuse_to_replace(outputs, overwrite)  # a file may have appeared or changed during the work


def doubt_about(path: Path, kind: str) -> str | None:
    """Why the file may not be dgcn's own unchanged output of this kind, if anything says so."""
    mark = b""
    if sys.platform == "linux":
        with suppress(OSError):
            mark = os.getxattr(path, _ATTRIBUTE)
    if not mark.startswith(f"{kind}:".encode()):
        return f"is not marked as dgcn's {kind}"
    with path.open("rb") as file:
        return None if _mark(file, kind) == mark else "has changed since dgcn wrote it"


def _mark(file: BinaryIO, kind: str) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
    return f"{kind}:{digest.hexdigest()}".encode()
