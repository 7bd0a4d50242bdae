"""Puts measured rows into the tables of a Markdown page."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from scripts.bench.common import table_line


def write_rows(page: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Into the table that has this header. A row replaces the one with its first cell, or else goes last."""
    lines = page.read_text(encoding="utf-8").split("\n")
    if table_line(header) not in lines:
        raise SystemExit(f"error: {page} has no table with the header {table_line(header)}")
    start = lines.index(table_line(header)) + 2
    old = list(takewhile(lambda line: line.startswith("|"), lines[start:]))
    by_name = {line.split("|")[1]: line for line in (*old, *map(table_line, rows))}
    lines[start : start + len(old)] = by_name.values()
    page.write_text("\n".join(lines), encoding="utf-8")
