"""metrics.jsonl: one line for each epoch, whatever becomes of the file while the job runs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from dgcn._util.access import Access
from dgcn._util.files import to_json
from dgcn.runs.held_folder import HeldFolder
from dgcn.runs.record import METRICS

Line = dict[str, Any]


class MetricsFile:
    """The file stays open, so that its lines can be written again if it is moved, removed or replaced."""

    def __init__(self, folder: HeldFolder, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._file: BinaryIO | None = None
        self._size = 0
        self._access: Access | None = None

    def begin(self, epoch: int, access: Access | None) -> list[Line]:
        """Keep the lines up to `epoch`, and return them."""
        lines, unreadable = _parse(self._folder.read(METRICS))
        if unreadable:
            self._set_aside(_damage(unreadable))
        kept = [line for line in lines if line["epoch"] <= epoch]
        self._access = access
        self._rewrite(kept)
        return kept

    def append(self, lines: list[Line], *, sync: bool) -> None:
        """All the lines or none."""
        self._folder.require_held()
        file = self._file
        assert file is not None
        if not self._folder.has(METRICS, file) or file.seek(0, os.SEEK_END) != self._size:
            file = self._restore(file)
        rest = content = _as_bytes(lines)
        try:
            file.seek(self._size)
            while rest:
                rest = rest[file.write(rest) :]
            if sync:
                os.fsync(file.fileno())
        except OSError:
            file.truncate(self._size)  # half a line would trip the user's own scripts
            raise
        self._size += len(content)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _restore(self, file: BinaryIO) -> BinaryIO:
        found, unreadable = _parse(self._folder.read(METRICS))
        ours = found
        with suppress(OSError):  # NFS cannot read a file that another host has removed
            file.seek(0)
            ours = _parse(file.read())[0]
        self._access = self._folder.access(METRICS) or self._access
        by_epoch = {line["epoch"]: line for line in ours}
        if unreadable or any(by_epoch.get(line["epoch"]) != line for line in found):
            self._set_aside("has lines that this run did not write")
        return self._rewrite(ours)

    def _rewrite(self, lines: list[Line]) -> BinaryIO:
        content = _as_bytes(lines)
        self._folder.write(METRICS, content, self._access)
        file = self._folder.open(METRICS)
        self.close()
        self._file, self._size = file, len(content)
        return file

    def _set_aside(self, reason: str) -> None:
        self._warn(f"{self._folder.path / METRICS} {reason}; the file is kept as {self._folder.set_aside(METRICS)}")


def read_metrics(run: Path, warn: Callable[[str], None]) -> list[Line]:
    path = run / METRICS
    lines, unreadable = _parse(path.read_bytes() if path.exists() else b"")
    if unreadable:
        warn(f"{path} {_damage(unreadable)}")
    return lines


def _parse(content: bytes) -> tuple[list[Line], list[int]]:
    """Each epoch's line, and the numbers of the unreadable ones. A last line that a crash cut short is neither."""
    texts = content.decode(json.detect_encoding(content), "replace").splitlines(keepends=True)
    lines, unreadable = {}, []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        cut_short = not text.endswith(("\n", "\r")) and '{"epoch"'.startswith(text[:8])
        if isinstance(line, dict) and isinstance(line.get("epoch"), int):
            lines[line["epoch"]] = line
        elif text.strip() and not cut_short:
            unreadable.append(number)
    return [lines[epoch] for epoch in sorted(lines)], unreadable


def _damage(unreadable: list[int]) -> str:
    others = f" and {len(unreadable) - 1} more" if unreadable[1:] else ""
    return f"is damaged; leaving out line {unreadable[0]}{others}"


def _as_bytes(lines: list[Line]) -> bytes:
    return "".join(to_json(line) + "\n" for line in lines).encode()
