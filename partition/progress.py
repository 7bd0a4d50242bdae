"""Progress bars for the steps that turn out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_BAR_DELAY_SECONDS = 1.0
_LINE_SECONDS = 15.0


@dataclass(frozen=True)
class Progress:
    shown: bool = False

    def say(self, text: str) -> None:
        if self.shown:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def bar(self, title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
        """Yields a function that adds to the count. Off a terminal, it prints a plain line now and then."""
        if self.shown and sys.stderr.isatty():
            from tqdm import tqdm

            with tqdm(
                desc=title, total=total, unit=unit, unit_scale=True, leave=False, delay=_BAR_DELAY_SECONDS
            ) as bar:
                yield bar.update
            return
        done, said = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, said
            done += count
            if time.monotonic() - said > _LINE_SECONDS:
                self.say(f"{title}: {min(done / total, 1):.0%}" if total else f"{title}: {done:,} {unit.strip()}")
                said = time.monotonic()

        yield advance
