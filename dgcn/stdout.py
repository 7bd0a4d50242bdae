"""Text for people on standard output, which may be narrow in its encoding, or closed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def say(text: str, write: Callable[[str], None] = print) -> None:
    """A reader that has left, as `head` does, must not cost the work that the text is about."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
