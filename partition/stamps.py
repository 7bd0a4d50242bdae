"""What a store was made from: each question that the readers put to the file system, and its answer.

The questions are overheard, not declared, so a new reader cannot forget one. Arrow opens files without Python's
knowledge, but only those that `list_parts` has listed.
"""

from __future__ import annotations

import functools
import os
import stat
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from dgcn.errors import DataError
from dgcn.partition.paths import LISTING_EVENT, list_parts

_QUESTIONS = {"open": "file", "os.listdir": "names", "os.scandir": "names", LISTING_EVENT: "parts"}
"""By audit event."""
_COARSEST_TICK_SECONDS = 2
_listener: ContextVar[Callable[[str, Any], None] | None] = ContextVar("listener", default=None)


class Stamps:
    def __init__(self, answers: dict[str, dict[str, Any]] | None = None) -> None:
        self.answers = answers or {question: {} for question in _QUESTIONS.values()}
        """By question and absolute path, as JSON can hold them."""

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in self.answers["file"] if os.path.isfile(path)]

    def first_change(self) -> str | None:
        """A path about which the answer is no longer the same."""
        asked = ((question, *item) for question, answers in self.answers.items() for item in answers.items())
        return next((path for question, path, answer in asked if _answer(question, path) != answer), None)

    @contextmanager
    def recording(self, output: Path) -> Iterator[None]:
        """Overhears this thread, but not in `output`. Refuses a result whose sources changed on the way."""
        ignored = (os.path.join(os.path.realpath(output), ""), "/proc/", "/sys/")
        depth = _nested_calls()

        def note(question: str, path: Any) -> None:
            if isinstance(path, str | bytes | os.PathLike) and (question == "parts" or _nested_calls() == depth):
                with unheard():
                    self._note(question, str(Path(os.fsdecode(path)).absolute()), ignored)

        _install_audit_hook()
        with _overhearing_stat(), _heard_by(note):
            yield
        if (path := self.first_change()) is not None:
            raise DataError(f"{path} changed while it was being read; start again once nothing writes to it")

    def _note(self, question: str, path: str, ignored: tuple[str, ...]) -> None:
        if path in self.answers[question] or os.path.join(os.path.realpath(path), "").startswith(ignored):
            return
        if question == "file":
            _outlast_tick(path)
        self.answers[question][path] = answer = _answer(question, path)
        for part in answer if question == "parts" and isinstance(answer, list) else ():
            self._note("file", part, ignored)


def unheard() -> AbstractContextManager[None]:
    """For files that are no source, such as the cache's own."""
    return _heard_by(None)


def _answer(question: str, path: str) -> Any:
    try:
        if question == "parts":
            return list(map(str, list_parts(path, aliases=True)))
        if question == "names":
            return sorted(os.listdir(path))
        status = os.stat(path)
    except (OSError, DataError):
        return "a broken link" if os.path.islink(path) else "nothing"
    if not stat.S_ISREG(status.st_mode):
        return [os.path.realpath(path)]
    # The change time catches a file that was replaced by one of the same size and date.
    return [os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _outlast_tick(path: str) -> None:
    """Where time stamps are whole seconds, a second change within the same one would leave no trace."""
    if os.path.isfile(path) and (changed := os.stat(path).st_ctime).is_integer():
        time.sleep(min(max(changed + _COARSEST_TICK_SECONDS - time.time(), 0), _COARSEST_TICK_SECONDS))


def _nested_calls() -> int:
    """How deep the caller is in imports, which read no data, and in `list_parts`, of which only the result matters."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code is list_parts.__code__ or code.co_filename.startswith("<frozen importlib") for code in codes)


@contextmanager
def _heard_by(listener: Callable[[str, Any], None] | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@functools.cache
def _install_audit_hook() -> None:
    """Once, since a hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _QUESTIONS and (listener := _listener.get()) is not None:
            listener(_QUESTIONS[event], arguments[0])

    sys.addaudithook(hook)


@contextmanager
def _overhearing_stat() -> Iterator[None]:
    """Asking whether a file exists raises no audit event, yet the file's later appearance may change the reading."""

    def overheard(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(path: Any, *args: Any, **options: Any) -> Any:
            if (listener := _listener.get()) is not None:
                listener("file", path)
            return function(path, *args, **options)

        return call

    with ExitStack() as stack:
        for owner, name in ((os, "stat"), (os, "lstat"), (Path, "stat")):  # Python 3.10's Path keeps its own os.stat.
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, overheard(getattr(owner, name)))
        yield
