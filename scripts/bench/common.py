"""What the benchmarks share: a training run as a command, and a table for the docs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from safetensors.numpy import load_file

NO_KEPT_SET_UP = {"DGCN_CACHE_LIMIT": "0"}


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any]
    epochs: list[dict[str, Any]]
    weights: dict[str, Any]
    began: float | None = None
    """The `time.time()` at which the first epoch started."""

    @property
    def losses(self) -> list[float]:
        return [line["loss"] for line in self.epochs]

    @property
    def epoch_seconds(self) -> float:
        return median(line["seconds"] for line in self.epochs)


def training_command(flags: Iterable[object], out: Path) -> list[str]:
    return [sys.executable, "-m", "dgcn.train", *map(str, flags), "--quiet", "--out", str(out)]


def read_run(out: Path) -> Run:
    return Run(
        json.loads((out / "summary.json").read_text()),
        [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()],
        load_file(out / "model.safetensors"),
        (out / "run.json").stat().st_mtime,  # it is written just before
    )


def run_training(*flags: object, launcher: Sequence[str] = (), deadline: float = 3600, cwd: Path | None = None) -> Run:
    """`python -m dgcn.train` with a RUN folder that is removed afterwards. It does all of its own set-up."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        command, environment = [*launcher, *training_command(flags, out)], os.environ | NO_KEPT_SET_UP
        subprocess.run(command, check=True, timeout=deadline, cwd=cwd, env=environment)
        return read_run(out)


def table_line(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is known."""
    print(f"{table_line(header)}\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(table_line(row), flush=True)
    print()
