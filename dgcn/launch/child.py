"""A command that this process starts and waits for."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence

from dgcn.errors import UsageError
from dgcn.launch.signals import StopSignals


def run_child(command: Sequence[str]) -> tuple[int, int]:
    """Its exit status, and any signal that asked this process to stop, which the command then got too."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    with child, StopSignals(forward=child.send_signal) as signals:
        try:
            return child.wait(), signals.received
        finally:
            child.terminate()  # after a second Ctrl-C; it does nothing to a child that has ended
