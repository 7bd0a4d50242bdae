"""Delimited text, read strictly: what dgcn would have to infer about a file is refused here, or asked for."""

from __future__ import annotations

import csv
import gzip
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Row = list[str]

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


def read_rows(path: Path, encoding: str) -> list[Row]:
    """Without empty lines, or comments that start with # or % and a space. All rows have one width."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding, newline="") as file:
            rows = [[cell.strip() for cell in row] for row in _split(iter(file))]
    except (UnicodeError, csv.Error, EOFError) as error:
        raise ValueError(f"{path} is not a table in {encoding} text ({error}); see --encoding") from None
    if not (rows := [row for row in rows if any(row)]):
        raise ValueError(f"{path} is empty")
    if any("\0" in cell for cell in rows[0]):
        raise ValueError(f"{path} is not a table in {encoding} text; see --encoding")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(f"{path}: row {number} has {len(row)} cells, and the first has {len(rows[0])}")
    return rows


def _split(lines: Iterator[str]) -> Iterator[Row]:
    lines = (line for line in lines if line.strip() and not line.startswith(("# ", "% ")))
    first = next(lines, "")
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = next((mark for mark in "\t;|," if mark in unquoted), None)
    lines = itertools.chain([first], lines)
    csv.field_size_limit(2**31 - 1)  # A cell may hold a long list.
    return csv.reader(lines, delimiter=delimiter, strict=True) if delimiter else map(str.split, lines)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_default_header(row: Row) -> bool:
    """pandas calls unnamed columns 0,1,2, which may as well be data."""
    return row == list(map(str, range(len(row))))


def numbers(cells: Sequence[str], title: str, missing: Sequence[str] = ()) -> np.ndarray:
    """float32, with NaN for the words that stand for a `missing` value."""
    spelled = ["nan" if cell in missing else _TRUTHS.get(cell, cell) for cell in map(str.lower, cells)]
    if wrong := [cell for cell in spelled if not (is_number(cell) or (missing and cell == "nan"))]:
        raise ValueError(f"{wrong[0]!r} in {title} is not a number")
    with np.errstate(over="ignore"):
        return np.array(spelled, np.float64).astype(np.float32)


def encoded(cells: Sequence[str], spec: Mapping[str, Any], missing: Sequence[str]) -> np.ndarray:
    """One column as the features that it stands for. `spec` has its `name`, `kind`, `width` and any `categories`."""
    title, width = f"column {spec['name']!r}", spec["width"]
    if spec["kind"] == "number":
        return numbers(cells, title, missing)[:, None]
    block = np.zeros((len(cells), width), np.float32)
    places = {category: place for place, category in enumerate(spec.get("categories", ()))}
    for row, cell in zip(block, cells, strict=True):
        if spec["kind"] == "category":  # One that training has not seen is all zeros.
            if (place := places.get(re.sub(r"^(-?\d+)\.0$", r"\1", cell))) is not None:
                row[place] = 1
        elif cell.lower() in missing:
            row[:] = np.nan if spec["kind"] == "values" else 0
        else:
            items = numbers(re.findall(r"[^\s;|,]+", cell.strip("[]()")), title, missing)
            if spec["kind"] == "values" and len(items) == width:
                row[:] = items
            elif spec["kind"] == "indices" and ((items >= 0) & (items < width) & (items % 1 == 0)).all():
                row[items.astype(np.int64)] = 1
            else:
                raise ValueError(f"{cell[:40]!r} in {title} does not fit its {width:,} {spec['kind']}")
    if places and (unseen := len(block) - int(block.sum())):
        print(f"note: {unseen:,} cells in {title} are empty or were not seen in training", file=sys.stderr)
    return block
