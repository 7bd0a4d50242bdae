"""Text for people on standard output, which may be narrow in its encoding, or closed."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO


def say(text: str, write: Callable[..., None] = print, stream: TextIO | None = None) -> None:
    """A reader that has left, as `head` or a closed terminal does, must not cost the work that the text is about."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    with _if_read(stream):
        write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    # Text that a progress bar left waiting in either stream would fail again at exit, and change the exit status.
    for each in (sys.stdout, sys.stderr):
        with _if_read(each):
            each.flush()


@contextmanager
def _if_read(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
