"""Turning an exception into what the user should read."""

from __future__ import annotations

import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from dgcn.errors import CommunicationError, DgcnError, UsageError, is_out_of_memory
from dgcn.launch.signals import Stopped


@dataclass(frozen=True)
class Failure:
    text: str
    status: int = 1
    kind: Literal["cause", "death", "symptom"] = "cause"
    """A failed collective is only a symptom: the cause is usually on another rank."""


def describe(error: BaseException, who: str = "", phase: str = "") -> Failure:
    """One line for what users can act on, and a traceback for a bug. `who` names the rank, if there are several."""
    prefix = f"{who}: " if who else ""
    during = f" during {phase}" if phase else ""
    message = " ".join(str(error).splitlines())
    if isinstance(error, KeyboardInterrupt):
        number = error.number if isinstance(error, Stopped) else signal.SIGINT
        return Failure(f"stopped by {signal.Signals(number).name}{during}", 128 + number)
    if isinstance(error, CommunicationError):
        return Failure(f"error: {message}", kind="symptom")
    if isinstance(error, DgcnError):
        return Failure(f"error: {message}", 2 if isinstance(error, UsageError) else 1)
    if is_out_of_memory(error):
        detail = f" ({message.rpartition('DefaultCPUAllocator: ')[2][:200]})" if message else ""
        return Failure(f"error: {prefix}out of memory{during}{detail}; use more ranks or hosts, or a smaller model")
    if isinstance(error, OSError):
        return Failure(f"error: {prefix}{message}")
    if isinstance(error, SystemExit):
        return Failure(f"error: {prefix}exited{during}: {message}", error.code if isinstance(error.code, int) else 1)
    trace = "".join(traceback.format_exception(error))
    return Failure(f"{trace}error: {prefix}unexpected {type(error).__name__}{during}; the traceback is above")


def show(failure: Failure) -> None:
    with suppress(OSError, ValueError):
        erase_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        sys.stderr.write(f"{erase_progress_bar}{failure.text}\n")
        sys.stderr.flush()
