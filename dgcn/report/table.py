"""The table of runs, which the page and the CSV file share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from dgcn._util.spreadsheet import csv_header, csv_rows
from dgcn._util.units import BYTE_KINDS, printable, readable_bytes, readable_memory, readable_seconds
from dgcn.report.comparison import Comparison
from dgcn.report.runs import Run


@dataclass(frozen=True)
class Column:
    name: str
    heading: str
    read: Callable[[Run], Any]
    show: Callable[[float], str] | None = None
    """How the page shows a number; None for a column of text."""


def show_score(score: float) -> str:
    return f"{score:.4f}" if abs(score) < 1e4 else f"{score:.4g}"


def metric_title(metric: str) -> str:
    if "@" in metric or metric == "mrr":
        return metric.capitalize() if metric.startswith(("hits", "recall")) else metric.upper()
    words = metric.split("_")
    return " ".join(
        word.upper() if word in ("roc", "auc", "f1", "mae", "mse", "rmse", "r2") else word for word in words
    )


def run_columns(comparison: Comparison) -> list[Column]:
    first = [
        Column("run", "run", lambda run: run.name),
        Column("status", "status", lambda run: run.status),
        Column("graph", "graph", lambda run: comparison.graphs[run.graph]),
        Column("ranks", "ranks", lambda run: run.ranks, str),
        Column("grid", "grid", lambda run: printable(run.grid)),
        Column("seed", "seed", partial(comparison.setting, name="seed")),
    ]
    results = [
        Column("epochs", "epochs", lambda run: run.epochs, str),
        Column("best_epoch", "best epoch", lambda run: run.number("best_epoch"), str),
        *(
            Column(f"{split}_{metric}", f"{split} {metric_title(metric)}", _reader(f"{split}_{metric}"), show_score)
            for metric in comparison.metrics
            for split in ("val", "test")
        ),
        Column("epoch_seconds", "epoch time", lambda run: run.epoch_seconds, readable_seconds),
        Column("setup_seconds", "set-up time", _reader("setup_seconds"), readable_seconds),
        *(Column(f"{kind}_bytes", f"{kind} per epoch", bytes_reader(kind), readable_bytes) for kind in BYTE_KINDS),
        Column("peak_memory_bytes", "peak memory", lambda run: run.peak_memory, readable_memory),
    ]
    taken = {column.name for column in (*first, *results)}
    settings = []
    for name in comparison.varying:
        heading = printable(f"{name}_setting" if name in taken else name)
        settings.append(Column(heading, heading.replace("_", " "), partial(comparison.setting, name=name)))
    return [*first, *settings, *results]


def bytes_reader(*kinds: str) -> Callable[[Run], float | None]:
    return lambda run: sum(run.epoch_bytes[kind] for kind in kinds) if run.epoch_bytes else None


def render_csv(comparison: Comparison) -> bytes:
    columns = run_columns(comparison)
    names = [column.name for column in columns]
    cells = [
        pa.array([column.read(run) for run in comparison.runs], pa.string())
        if column.show is None
        else pa.array([_plain(column.read(run)) for run in comparison.runs], pa.float64())
        for column in columns
    ]
    return csv_header(names) + csv_rows(pa.table(cells, names))


def _reader(name: str) -> Callable[[Run], float | None]:
    return lambda run: run.number(name)


def _plain(number: float | None) -> float | None:
    return None if number is None else float(number)
