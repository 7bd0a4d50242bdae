"""The interface of a table, and choosing its columns by name or position."""

from __future__ import annotations

import difflib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dgcn.errors import DataError
from dgcn.partition.tables.words import plain


@dataclass(frozen=True)
class Cells:
    """Some rows of one column."""

    values: pa.Array
    column: str
    where: Callable[[int], str]
    """A row's file and line, for a message."""
    decimal: str | None = None

    def __len__(self) -> int:
        return len(self.values)

    def error(self, row: int, problem: str) -> DataError:
        shown = repr(self.values[int(row)].as_py() if self.values[int(row)].is_valid else "")
        shown = shown if len(shown) < 60 else f"{shown[:56]}…"
        return DataError(f"{self.where(int(row))}: {shown} in column {self.column} {problem}")


class Table(ABC):
    name: str
    names: list[str]
    """Without a header, the positions as text."""
    has_header: bool
    estimated_rows: int
    sample: list[pa.Array]
    """The first rows."""
    first_row_in_doubt: bool = False
    """It was taken for data, though it may be a header."""

    @abstractmethod
    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """These columns of all the rows; no chunk is empty."""

    def title(self, column: int) -> str:
        return repr(self.names[column]) if self.has_header else str(column)

    def named(self, words: Collection[str]) -> list[int]:
        """The columns with one of these names, whatever their case and punctuation."""
        return [column for column, name in enumerate(self.names) if self.has_header and plain(name) in words]

    def lookup(self, text: str) -> int | None:
        """A name outranks a position."""
        for matches in (
            [column for column, name in enumerate(self.names) if name == text],
            [column for column, name in enumerate(self.names) if name.lower() == text.strip().lower()],
        ):
            if len(matches) > 1:
                raise DataError(f"{self.name} has several columns named {text!r}; choose by position, from 0")
            if matches:
                return matches[0]
        if re.fullmatch(r"-?\d{1,9}", text) and -len(self.names) <= int(text) < len(self.names):
            return int(text) % len(self.names)
        return None

    def column(self, text: str, flag: str) -> int:
        if (column := self.lookup(text)) is not None:
            return column
        listed = ", ".join(map(repr, self.names[:12])) + (", …" if len(self.names) > 12 else "")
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
            last = self.column(ends[2], flag) if ends[2] else len(self.names) - 1
            if last < first:
                raise DataError(f"{flag} {item} runs backwards in {self.name}")
            chosen += range(first, last + 1)
        return list(dict.fromkeys(chosen))
