"""The interface of a table, and choosing its columns by name or position."""

from __future__ import annotations

import difflib
import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dgcn._util.units import first_few
from dgcn.errors import DataError
from dgcn.partition.raw import MAX_WIDTH
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.words import plain

SAMPLE_ROWS = 1000
GLANCED_ROWS = 100


@dataclass(frozen=True)
class Cells:
    """Some rows of one column."""

    values: pa.Array
    column: str
    where: Callable[[int], str]
    """A row's file and line, for a message."""
    decimal: str | None = None
    part: Path | None = None

    def __len__(self) -> int:
        return len(self.values)

    def error(self, row: int, problem: str) -> DataError:
        shown = repr(self.values[int(row)].as_py() if self.values[int(row)].is_valid else "")
        shown = shown if len(shown) < 60 else f"{shown[:56]}…"
        return DataError(f"{self.where(int(row))}: {shown} in column {self.column} {problem}")


def refuse_width(name: object, columns: int) -> None:
    if columns > MAX_WIDTH:
        raise DataError(f"{name} has {columns:,} columns; the limit is {MAX_WIDTH:,}")


class Table(ABC):
    flags: FileFlags
    names: list[str]
    """Without a header, the positions as text."""
    has_header: bool
    estimated_rows: int
    sample: list[pa.Array]
    """The first rows."""
    typed: bool = True
    """The format has types and nulls, so that text is never a number or a missing value."""
    has_own_ids: bool = False
    """The format says which column is the ids, such as the keys of a JSON object."""
    index: int | None = None
    """The column that pandas says is the index."""
    doubts: Sequence[tuple[str, ...]] = ()
    """The first row, for each part that starts with it, if it was taken for data though it may be a header."""
    added: int = 0
    """How many of the last columns are the names of folders."""

    @property
    def name(self) -> str:
        return self.flags.name

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """These columns of all the rows; no chunk is empty."""
        left = GLANCED_ROWS if self.flags.context.glance else math.inf
        for chunk in self._chunks(columns):
            yield chunk if len(chunk[0]) <= left else [replace(cells, values=cells.values[:left]) for cells in chunk]
            if (left := left - len(chunk[0])) <= 0:
                return

    @abstractmethod
    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]: ...

    def doubt(self, id_columns: Sequence[int], *, settles_numbers: bool) -> Doubt | None:
        """Asks about pandas' 0,1,2 at once, since any graph may have those ids, unless the caller `settles_numbers`."""
        if not self.doubts:
            return None
        if self.doubts[0][0] == "0" and not settles_numbers:
            self.ask_about_header("pandas numbers its columns so")
        return Doubt(self, [cell for column, cell in enumerate(self.doubts[0]) if column in id_columns])

    def ask_about_header(self, evidence: str) -> None:
        self.flags.ask_about_header(self.doubts[0], evidence)

    def title(self, column: int) -> str:
        return repr(self.names[column]) if self.has_header or column >= len(self.names) - self.added else str(column)

    def named(self, words: Collection[str]) -> list[int]:
        """The columns with one of these names, whatever their case and punctuation."""
        first = 0 if self.has_header else len(self.names) - self.added
        return [column for column in range(first, len(self.names)) if plain(self.names[column]) in words]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[int]]:
        """By the name in lower case."""
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            columns.setdefault(name.lower(), []).append(column)
        return columns

    def lookup(self, text: str) -> int | None:
        """A name outranks a position."""
        exact = [column for column in self._by_name.get(text.lower(), ()) if self.names[column] == text]
        if len(matches := exact or self._by_name.get(text.strip().lower(), [])) > 1:
            raise DataError(f"{self.name} has several columns named {text!r}; choose by position, from 0")
        width = len(self.names) - self.added
        if not matches and re.fullmatch(r"-?\d{1,9}", text) and -width <= int(text) < width:
            return int(text) % width
        return matches[0] if matches else None

    def column(self, text: str, flag: str) -> int:
        if (column := self.lookup(text)) is not None:
            return column
        listed = first_few(self.names, 12, repr)
        known = f"its columns are {listed}" if self.has_header else f"it has {len(self.names)}, with no header"
        near = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(text, self.names[:2000], 1))
        raise DataError(f"{self.name} has no column {text!r} for {flag}: {known}{near if self.has_header else ''}")

    def columns(self, text: str, flag: str) -> list[int]:
        """A comma-separated list of columns and of ranges such as 2-9, 2- or first:last, with both ends included."""
        chosen: list[int] = []
        for item in [text] if self.lookup(text) is not None else text.split(","):
            ends = re.fullmatch(r"(\d+)-(\d*)", item) or re.fullmatch(r"([^:]*):([^:]*)", item)
            if ends is None or self.lookup(item) is not None:
                chosen.append(self.column(item, flag))
                continue
            first = self.column(ends[1], flag) if ends[1] else 0
            last = self.column(ends[2], flag) if ends[2] else len(self.names) - self.added - 1
            if last < first:
                raise DataError(f"{flag} {item} runs backwards in {self.name}")
            chosen += range(first, last + 1)
        return list(dict.fromkeys(chosen))


class Doubt(NamedTuple):
    """A table whose first row may be a header."""

    table: Table
    ids: list[str]
    """Those in that row; none if the rows have no ids."""
