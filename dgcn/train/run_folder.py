"""The RUN folder. Only rank 0 touches it, so the ranks need no shared file system."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.train.files import PARTIAL, read_json, to_json, write_atomically, write_json
from dgcn.train.run_flags import OutputOptions

FORMAT_VERSION = 1

CONFIG = "config.json"
RECORD = "run.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
_LOCK = ".lock"
_OURS = (SUMMARY, MODEL, CHECKPOINTS, TENSORBOARD, METRICS, CONFIG, RECORD)
_LOCK_PATIENCE = 3.0
"""Seconds, for the rank of a job that was just killed to go."""


@dataclass(frozen=True)
class RunRecord:
    """What a run was trained on, which resuming and predicting hold others to."""

    identity: dict[str, Any]
    """What a resumed run must share."""
    facts: dict[str, Any]
    schema: dict[str, Any]
    store: str

    @classmethod
    def read(cls, run: Path) -> RunRecord:
        path = run / RECORD
        if not path.exists():
            raise DataError(f"{run} is not a run folder: it has no {RECORD}")
        record = read_json(path)
        version = record.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DataError(f"{run} has format {version}, and this dgcn reads up to {FORMAT_VERSION}; upgrade dgcn")
        for name, kind in (("identity", dict), ("facts", dict), ("schema", dict), ("store", str)):
            if not isinstance(record.get(name), kind):
                raise DataError(f"{path} is damaged: it has no {name}")
        return cls(record["identity"], record["facts"], record["schema"], record["store"])


class RunFolder:
    """A folder that this job alone may write, until `close`."""

    def __init__(self, options: OutputOptions, graph_name: str) -> None:
        self.path = _fresh_folder(graph_name) if options.out is None else Path(options.out).expanduser()
        self._options = options
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file, not a folder")
        self._made_here = options.out is None or not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path / _LOCK, thread_local=False)
        try:
            self._lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout:
            raise UsageError(f"another job is writing to {self.path}") from None
        present = [name for name in _OURS if (self.path / name).exists()]
        if present and not (options.overwrite or (options.resume and RECORD in present)):
            self.close()
            remedy = "add --resume to continue it, --overwrite to replace it, or " if RECORD in present else ""
            raise UsageError(f"{self.path} already holds a run ({present[0]}); {remedy}choose another --out")

    def earlier_record(self) -> RunRecord | None:
        return RunRecord.read(self.path) if self._options.resume and (self.path / RECORD).exists() else None

    def begin(self, record: RunRecord, flags: dict[str, Any], epoch: int) -> list[dict[str, Any]]:
        """Make the folder describe a run that has done `epoch` epochs, and return their metrics."""
        if self._options.overwrite:
            for name in _OURS:
                _remove(self.path / name)
        for leftover in (*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"{CHECKPOINTS}/*{PARTIAL}")):
            if leftover.name.removesuffix(PARTIAL) in _OURS or leftover.parent.name == CHECKPOINTS:
                leftover.unlink()
        write_json(self.path / RECORD, {"format_version": FORMAT_VERSION, **asdict(record)})
        write_json(self.path / CONFIG, flags)
        kept = [line for line in read_metrics(self.path) if line["epoch"] <= epoch]
        write_atomically(self.path / METRICS, "".join(to_json(line) + "\n" for line in kept).encode())
        return kept

    def append_metrics(self, line: dict[str, Any], *, sync: bool) -> None:
        try:
            with (self.path / METRICS).open("a") as file:
                file.write(to_json(line) + "\n")
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise DgcnError(f"cannot write {self.path / METRICS}: {error.strerror}") from None

    def close(self) -> None:
        if self._made_here and {entry.name for entry in self.path.iterdir()} <= {_LOCK}:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without any that a crash cut short."""
    path = run / METRICS
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("epoch"), int):
            lines.append(line)
    return lines


def _fresh_folder(graph_name: str) -> Path:
    label = re.sub(r"[^\w-]+", "-", Path(graph_name).name.split(".")[0]).strip("-")[:40] or "graph"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
