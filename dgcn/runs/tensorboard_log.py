"""`--tensorboard`: the metrics again, as TensorBoard events."""

from __future__ import annotations

import importlib.util
import io
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from dgcn.errors import DgcnError, UsageError


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard")


def event_file_name() -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return "events.out.tfevents.{:010d}.{:09d}.dgcn".format(*divmod(time.time_ns(), 10**9))


def is_our_event_file(name: str, read: Callable[[str, int], bytes]) -> bool:
    """`read(name, size)` gives a file's start. Release 0.1 used torch's names, so its files are known by their tags."""
    match = re.fullmatch(
        r"events\.out\.tfevents\.[0-9]+\.(?:([0-9]+\.dgcn)|.+\.[0-9]+\.[0-9]+)", os.path.basename(name)
    )
    return match is not None and (bool(match[1]) or b"bytes/adjacency" in read(name, 4096))


class TensorBoardLog:
    """A failure to write only ends the logging, since metrics.jsonl has the same numbers.

    torch's SummaryWriter opens its file by name for each write, and would follow that name into another job's folder.
    """

    def __init__(self, new_file: Callable[[], BinaryIO], warn: Callable[[str], None]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._records = Event, RecordWriter
        self._new_file, self._warn = new_file, warn
        self._file: BinaryIO | None = None
        self._stopped = False

    def add(self, line: dict[str, Any]) -> None:
        if self._stopped:
            return
        scalars = {name: value for name, value in line.items() if name not in ("epoch", "bytes")}
        scalars |= {f"bytes/{kind}": size for kind, size in line["bytes"].items()}
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        events: list[dict[str, Any]] = [{"summary": {"value": values}}]
        try:
            if self._file is None:
                self._file = io.BufferedWriter(self._new_file())  # type: ignore[type-var]
                # A session's start hides the epochs that a killed job logged after its last checkpoint.
                events = [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}, *events]
            for fields in events:
                event = self._event(wall_time=time.time(), step=line["epoch"], **fields)
                self._records(self._file).write(event.SerializeToString())
            self._file.flush()
        except (OSError, DgcnError) as error:
            self._warn(f"TensorBoard logging has stopped: {error}")
            self._stopped = True

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # `add` has warned of it
                self._file.close()
