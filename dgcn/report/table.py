"""The columns of runs, which the page and the CSV files share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from dgcn._util.spreadsheet import csv_header, csv_rows
from dgcn._util.units import BYTE_KINDS, printable, readable_bytes, readable_memory, readable_seconds
from dgcn.report.comparison import Comparison
from dgcn.report.runs import REPEATED_OVER, Run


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
    runs, columns = comparison.runs, run_columns(comparison)
    table = {column.name: _cells([column.read(run) for run in runs], column.show is None) for column in columns}
    return _csv(table | _phase_columns([run.phases for run in runs]))


def render_means_csv(comparison: Comparison) -> bytes:
    """A row for each group of finished runs."""
    groups = [group for group in comparison.groups if group.runs[0].summary]
    columns = {column.name: column for column in run_columns(comparison)}
    table = {"variant": _cells([group.variant.label for group in groups], True)}
    for name, column in columns.items():
        if name not in ("run", "status", "grid", *REPEATED_OVER) and (column.show is None or name == "ranks"):
            table[name] = _cells([column.read(group.runs[0]) for group in groups], column.show is None)
    table["grid"] = _cells([group.place for group in groups], True)
    table["run_count"] = _cells([len(group.runs) for group in groups])
    table |= {f"{name}_count": _cells([group.count(name) for group in groups]) for name in REPEATED_OVER}
    for name, column in columns.items():
        if column.show and name != "ranks":
            table[f"{name}_mean"] = _cells([group.mean(column.read) for group in groups])
            table[f"{name}_deviation"] = _cells([group.deviation(column.read) for group in groups])
    scalings = [comparison.scaling(group) or (None, None) for group in groups]
    table |= {name: _cells([pair[at] for pair in scalings]) for at, name in enumerate(("speed_up", "efficiency"))}
    return _csv(table | _phase_columns([group.phases for group in groups]))


def _phase_columns(rows: Sequence[Mapping[str, float]]) -> dict[str, pa.Array]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        f"phase_{name.replace(' ', '_')}_seconds": _cells([row.get(name, 0) if row else None for row in rows])
        for name in names
    }


def _cells(values: Sequence[Any], are_text: bool = False) -> pa.Array:
    return pa.array(values, pa.string()) if are_text else pa.array(list(map(_plain, values)), pa.float64())


def _csv(columns: dict[str, pa.Array]) -> bytes:
    return csv_header(list(columns)) + csv_rows(pa.table(columns))


def _reader(name: str) -> Callable[[Run], float | None]:
    return lambda run: run.number(name)


def _plain(number: float | None) -> float | None:
    return None if number is None else float(number)
