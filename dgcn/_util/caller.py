"""Where in the user's own program a call was made."""

from __future__ import annotations

import sys
from types import FrameType

_LIBRARIES = frozenset({"dgcn", "torch", "torch_geometric", "torch_sparse", "torch_scatter", "contextlib", "functools"})


def users_frame() -> FrameType | None:
    """The innermost frame outside dgcn, torch and PyG. A thread of autograd's has none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return "backward" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
