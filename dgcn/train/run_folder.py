"""The RUN folder. Only rank 0 touches it, so the ranks need no shared file system."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dgcn.errors import UsageError
from dgcn.files import PARTIAL, to_json, write_atomically, write_error
from dgcn.train.lock import LOCK, lock_folder
from dgcn.train.record import CHECKPOINTS, CONFIG, METRICS, MODEL, RECORD, SEEN, SUMMARY, TENSORBOARD
from dgcn.train.run_flags import OutputOptions

_OURS = (SUMMARY, MODEL, CHECKPOINTS, TENSORBOARD, METRICS, SEEN, CONFIG, RECORD)


class RunFolder:
    """A folder that this job alone may write, until `close`."""

    def __init__(self, options: OutputOptions, graph_name: str, warn: Callable[[str], None]) -> None:
        self.path = _fresh_folder(graph_name) if options.out is None else Path(options.out).expanduser()
        self._options, self._warn = options, warn
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file, not a folder")
        self._made_here = options.out is None or not self.path.exists()
        self._unwritten: list[dict[str, Any]] = []
        self._metrics_size = 0
        self._lock = lock_folder(self.path, warn)
        try:
            self._refuse_to_destroy()
        except BaseException:
            self.close()
            raise

    def _refuse_to_destroy(self) -> None:
        present = [name for name in _OURS if os.path.lexists(self.path / name)]
        # Other programs also write a config.json and checkpoints, which not even --overwrite may remove.
        is_run = RECORD in present and b'"format_version"' in (self.path / RECORD).read_bytes()
        is_run = is_run or any((self.path / CHECKPOINTS).glob("epoch-*.safetensors"))
        if present and not is_run:
            raise UsageError(f"{self.path} is not a run folder, but holds {present[0]}; choose another --out")
        if present and not (self._options.overwrite or self._options.resume):
            remedy = "add --resume to continue it, --overwrite to replace it, or choose another --out"
            raise UsageError(f"{self.path} already holds a run; {remedy}")

    def begin(self, files: Mapping[str, bytes], epoch: int) -> list[dict[str, Any]]:
        """Write the `files` that describe a run that has done `epoch` epochs, and return those epochs' metrics."""
        for name in _OURS:
            for leftover in self.path.glob(f"{name}/epoch-*{PARTIAL}" if name == CHECKPOINTS else f"{name}.*{PARTIAL}"):
                leftover.unlink()
            # The record stays to mark the folder as a run, in case the job is killed here.
            if self._options.overwrite and name != RECORD:
                _remove(self.path / name)
        for name, content in files.items():
            self.write(name, content)
        kept = [line for line in read_metrics(self.path, self._warn) if line["epoch"] <= epoch]
        content = _as_lines(kept)
        write_atomically(self.path / METRICS, content)
        self._metrics_size = len(content)
        return kept

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    @property
    def behind(self) -> bool:
        """Whether some metrics could not be written."""
        return bool(self._unwritten)

    def append_metrics(self, line: dict[str, Any]) -> None:
        """Never fails, since the other ranks would not know; `sync_metrics` tries again, and does."""
        self._unwritten.append(line)
        with suppress(OSError):
            self._write_metrics(sync=False)

    def sync_metrics(self) -> None:
        try:
            self._write_metrics(sync=True)
        except OSError as error:
            raise write_error(self.path / METRICS, error) from None

    def _write_metrics(self, *, sync: bool) -> None:
        content = _as_lines(self._unwritten)
        try:
            with (self.path / METRICS).open("r+b") as file:
                file.seek(self._metrics_size)
                file.write(content)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError:
            os.truncate(self.path / METRICS, self._metrics_size)  # half a line would trip the user's own scripts
            raise
        self._metrics_size += len(content)
        self._unwritten.clear()

    def close(self) -> None:
        with self._lock, suppress(OSError):
            if self._made_here and os.listdir(self.path) == [LOCK]:
                shutil.rmtree(self.path)


def read_metrics(run: Path, warn: Callable[[str], None]) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, each epoch once. A last line that a crash cut short needs no warning."""
    path = run / METRICS
    content = path.read_bytes() if path.exists() else b""
    texts = content.decode(json.detect_encoding(content), "replace").splitlines(keepends=True)
    lines, unreadable = {}, []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if isinstance(line, dict) and isinstance(line.get("epoch"), int):
            lines[line["epoch"]] = line
        elif text.strip() and text.endswith(("\n", "\r")):
            unreadable.append(number)
    if unreadable:
        others = f" and {len(unreadable) - 1} more" if unreadable[1:] else ""
        warn(f"{path} is damaged; leaving out line {unreadable[0]}{others}")
    return [lines[epoch] for epoch in sorted(lines)]


def _as_lines(lines: list[dict[str, Any]]) -> bytes:
    return "".join(to_json(line) + "\n" for line in lines).encode()


def _fresh_folder(graph_name: str) -> Path:
    label = re.sub(r"[^\w-]+", "-", Path(graph_name).name.split(".")[0]).strip("-")[:40] or "graph"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
