"""What the report reads from run folders, finished or not."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

from dgcn._util.files import read_json
from dgcn._util.flags import Tag
from dgcn._util.units import BYTE_KINDS, printable
from dgcn.config.settings import training_flags
from dgcn.errors import DataError
from dgcn.report.names import file_names, folder_names
from dgcn.runs.metrics_file import read_metrics
from dgcn.runs.record import CONFIG, METRICS, RECORD, SUMMARY, read_versioned

REPEATED_OVER = ("seed", "split")
"""Runs that differ only in these repeat one experiment."""


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    config: dict[str, Any]
    summary: dict[str, Any]
    """Empty while the run is unfinished."""
    lines: list[dict[str, Any]]
    record: dict[str, Any]

    def number(self, name: str) -> float | None:
        return _number(self.summary.get(name))

    @property
    def status(self) -> str:
        if not self.summary:
            return "unfinished"
        return "stopped early" if self.summary.get("stopped_early") else "finished"

    @property
    def epochs(self) -> int:
        return int(self.number("epochs") or (self.lines[-1]["epoch"] if self.lines else 0))

    @property
    def ranks(self) -> int | None:
        count = self.number("world_size") or _number(self.record.get("world_size"))
        return int(count) if count and count >= 1 else None

    @property
    def grid(self) -> str:
        return str(self.summary.get("grid") or "")

    @property
    def graph(self) -> str:
        """Tells graphs apart, wherever their files lay."""
        facts = _table(self.record.get("facts") or self.summary.get("graph"))
        return json.dumps(facts.get("fingerprint") or [self.config.get(name) for name in training_flags(Tag.PATH)])

    @property
    def graph_name(self) -> str:
        return printable(file_names(self.config.get("graph") or self.config.get("edges") or "")) or "graph"

    @property
    def recipe(self) -> str:
        """What the settings came to, but for the seed and the split. Equal flags can mean other things in another
        release, or with other code of the user's."""
        identity = _table(self.record.get("identity"))
        identity = {name: value for name, value in identity.items() if name not in REPEATED_OVER}
        identity["scaling"] = bool(identity.get("scaling"))  # It is fitted to the split.
        return json.dumps([self.record.get("format_version"), identity, self.record.get("code")], sort_keys=True)

    @property
    def hardware(self) -> str:
        return printable(" ".join(str(self.summary[name]) for name in ("device", "kernel") if name in self.summary))

    @cached_property
    def metric(self) -> str | None:
        """The score that chose the best weights."""
        scores = [name for source in (*self.lines[-1:], self.summary, *self.lines) for name in _scores(source)]
        wanted = str(self.summary.get("metric") or self.config.get("metric")).replace("-", "_")
        return wanted if wanted in scores else next((name for name in scores if name != "loss"), None)

    def score(self, split: str) -> float | None:
        return self.number(f"{split}_{self.metric}")

    def curve(self, name: str) -> dict[int, float]:
        return {line["epoch"]: value for line in self.lines if (value := _number(line.get(name))) is not None}

    @cached_property
    def epoch_seconds(self) -> float | None:
        seconds = self.curve("seconds").values()
        return self.number("epoch_seconds") or (median(seconds) if seconds else None)

    @cached_property
    def epoch_bytes(self) -> dict[str, float]:
        """The mean over epochs, since warm-up and flushes make some dearer than others."""
        sent = [_table(line.get("bytes")) for line in self.lines] or [_table(self.summary.get("epoch_bytes"))]
        return {kind: fmean(_number(line.get(kind)) or 0 for line in sent) for kind in BYTE_KINDS} if any(sent) else {}

    @property
    def peak_memory(self) -> float | None:
        peaks = self.summary.get("peak_memory_bytes")
        return max(filter(None, map(_number, peaks)), default=None) if isinstance(peaks, list) else None

    @property
    def phases(self) -> dict[str, float]:
        """Seconds per epoch, as the mean over ranks, with a phase's forward and backward parts together."""
        seconds: dict[str, float] = {}
        for name, phase in _table(self.summary.get("timing")).items():
            merged = printable(re.sub(r"^(forward|backward) ", "", name))
            seconds[merged] = seconds.get(merged, 0) + (_number(_table(_table(phase).get("seconds")).get("mean")) or 0)
        return seconds


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = list(
        {folder.resolve(): Path(os.path.abspath(folder)) for path in paths for folder in _find(path)}.values()
    )
    return list(map(_read_run, folders, folder_names(folders)))


def _find(path: Path) -> list[Path]:
    if _is_run(path):
        return [path]
    if not path.is_dir():
        raise DataError(
            f"{path} is not a run: {'it is a file, not a folder' if path.exists() else 'it does not exist'}"
        )
    inside = sorted(filter(_is_run, path.iterdir()), key=_natural_order)
    if not inside:
        raise DataError(f"{path} is not a run, and holds none: there is no {METRICS} or {SUMMARY}")
    return inside


def _is_run(path: Path) -> bool:
    return os.path.isfile(path / METRICS) or os.path.isfile(path / SUMMARY)


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]


def _read_run(folder: Path, name: str) -> Run:
    summary, record = (read_versioned(folder / file) if (folder / file).exists() else {} for file in (SUMMARY, RECORD))
    lines = read_metrics(folder, lambda text: print(f"warning: {printable(text)}", file=sys.stderr))
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else _table(summary.get("config"))
    wanted = 0 if summary.get("stopped_early") else _number(config.get("epochs")) or 0
    if (done := _number(summary.get("epochs"))) is not None and done < max(wanted, lines[-1]["epoch"] if lines else 0):
        summary = {}  # a finished run is being extended, and this is its earlier result
    return Run(name, config, summary, lines, record)


def _scores(source: dict[str, Any]) -> list[str]:
    matches = (
        re.fullmatch(r"(?:val|test)_([a-z0-9_@]+)", name) for name in source if _number(source[name]) is not None
    )
    return [match[1] for match in matches if match]


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < 1e300 else None


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
