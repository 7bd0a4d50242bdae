"""What one job leaves to the next on the same ranks, so that a sweep loads and plans its graph once."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from dgcn.runs.console import Console

Value = TypeVar("Value")


class Kept:
    """One value under each name. Keys must be alike on all ranks, since making a value may be collective."""

    def __init__(self, console: Console | None = None) -> None:
        self.console = console
        """Says how a graph was read, where the jobs themselves are quiet."""
        self._values: dict[str, tuple[Any, Any]] = {}

    def get(self, name: str, key: Any, make: Callable[[], Value]) -> Value:
        """The value that was made for an equal `key`, or a new one.

        Values rest on those that were made before them, so replacing one first frees all the later ones.
        """
        if name in self._values and self._values[name][0] != key:
            names = list(self._values)
            for outdated in names[names.index(name) :]:
                del self._values[outdated]
            gc.collect()  # A graph refers to itself, and may be most of the memory.
        if name not in self._values:
            self._values[name] = key, make()
        return self._values[name][1]
