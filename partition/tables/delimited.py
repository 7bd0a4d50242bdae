"""Delimited text, in one file or many, read by Arrow a block of lines at a time."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dgcn.errors import DataError
from dgcn.partition.files import estimate_lines, text_blocks
from dgcn.partition.raw import Context
from dgcn.partition.tables.cells import infer_decimal
from dgcn.partition.tables.dialect import (
    COMMENT,
    COMMENT_MARKS,
    DELIMITER_NAMES,
    SAMPLE_ROWS,
    Dialect,
    is_full_row,
    parse_delimiter,
    regularised,
    sniff,
    split_rows,
)
from dgcn.partition.tables.table import Cells, Table

_SAMPLE_BYTES = 1 << 18
_LEAST_SAMPLE_LINES = 24
_COMMENT = re.compile(f"^{COMMENT}.*", re.MULTILINE)
_ANY_COMMENT = re.compile(f'(^{COMMENT}.*)|"[^"]*"', re.MULTILINE)
_COLUMN_FLAGS = ("source_column", "target_column", "weight_column", "id_column", "label_column", "split_column")


class TextTable(Table):
    def __init__(self, name: str, parts: list[tuple[Path, Dialect]], context: Context, decimal: str | None) -> None:
        self.name, self._parts, self._context, self._decimal = name, parts, context, decimal
        dialect = parts[0][1]
        self.has_header, self.first_row_in_doubt = dialect.header is not None, dialect.first_row_in_doubt
        self.names = list(dialect.header or map(str, range(dialect.width)))
        first_path = parts[0][0]
        scale = sum(path.stat().st_size for path, _ in parts) / first_path.stat().st_size
        self.estimated_rows = int(estimate_lines(first_path) * scale)
        first = next(self._read(range(dialect.width), _SAMPLE_BYTES), None)
        empty = pa.array([], pa.string())
        self.sample = [cells.values[: 5 * SAMPLE_ROWS] for cells in first] if first else [empty] * dialect.width
        self._decimal = decimal or infer_decimal(self.sample)
        # A delimiter at the end of every line makes a column of nothing.
        while len(self.names) > 1 and self.sample[-1].null_count == len(self.sample[-1]):
            if self.has_header and self.names[-1]:
                break
            del self.names[-1], self.sample[-1]

    @classmethod
    def sniffed(cls, name: str, paths: list[Path], role: str, context: Context) -> TextTable:
        request = context.request
        given = [getattr(request, flag) for flag in (*_COLUMN_FLAGS, "feature_columns", "categorical")]
        named = {word.lower() for text in given if text for word in text.split(",")}
        delimiter, parts = parse_delimiter(request.delimiter), list[tuple[Path, Dialect]]()
        for path in paths:
            if parts:
                dialect = _later_part(path, *parts[0])
            else:
                dialect = sniff(_opening(path), str(path), delimiter, request.has_header(role), named)
            if dialect is not None:
                parts.append((path, dialect))
        if not parts:
            raise DataError(f"{name} is empty")
        table, dialect = cls(name, parts, context, request.decimal), parts[0][1]
        read = [f"separated by {DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))}"] * (dialect.width > 1)
        read.append("with a header" if dialect.header else f"with no header (or say --header {role})")
        read += ["with decimal commas"] * (table._decimal == "comma")
        read += [f"below the title {dialect.title!r}"] * bool(dialect.title)
        context.note(f"{name} was read as {len(table.names):,} column{'s' * (len(table.names) > 1)}, {', '.join(read)}")
        return table

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        return self._read(columns, max(self._context.workspace.block_bytes // 4, 1 << 12))

    def _read(self, columns: Sequence[int], size: int) -> Iterator[list[Cells]]:
        first_header = self._parts[0][1].header
        for path, dialect in self._parts:
            places = list(columns)
            if dialect.header and first_header and dialect.header != first_header:
                places = [dialect.header.index(first_header[column]) for column in columns]
            line = 0
            for block in text_blocks(path, size, quotes=True):
                text, first_line = block.decode(), line
                line += text.count("\n")
                if first_line < dialect.skipped_lines:
                    skipped = min(dialect.skipped_lines, line) - first_line
                    text = "\n" * skipped + text.split("\n", skipped)[-1]
                text = _only_rows(text, dialect)
                if not text.strip("\n"):
                    continue
                where = functools.partial(_where, path, text, dialect.delimiter, first_line)
                arrays = _parse(text, dialect, places, path, first_line)
                yield [Cells(a, self.title(c), where, self._decimal) for c, a in zip(columns, arrays, strict=True)]


def _opening(path: Path) -> str:
    lines: list[str] = []
    rows = 0
    for block in text_blocks(path, _SAMPLE_BYTES, quotes=True):
        for line in block.decode().split("\n")[:-1]:
            lines.append(line)
            rows += bool(line.strip()) and not line.startswith(COMMENT_MARKS)
            if rows >= SAMPLE_ROWS or len(lines) > 100_000:
                return "\n".join([*lines, ""])
        if rows >= _LEAST_SAMPLE_LINES:
            break
    return "\n".join([*lines, ""])


def _later_part(path: Path, first_path: Path, first: Dialect) -> Dialect | None:
    """It may repeat the first part's header, in any order, or go without."""
    text, named = _opening(path), {name.lower() for name in first.header or ()}
    dialect = sniff(text, str(path), first.delimiter, None if first.header else False, named)
    if dialect is None:
        return None
    if dialect.width != first.width or sorted(dialect.header or first.header or ()) != sorted(first.header or ()):
        shown = [", ".join(part.header or [f"{part.width} unnamed"])[:80] for part in (dialect, first)]
        raise DataError(f"{path} has the columns {shown[0]}, but {first_path} has {shown[1]}; name only the parts")
    return replace(dialect, text_first=first.text_first)


def _only_rows(text: str, dialect: Dialect) -> str:
    """Empties the lines that hold no data, so that the others keep their numbers."""
    delimiter = dialect.delimiter

    def without_comment(match: re.Match[str]) -> str:
        quoted = match.re is _ANY_COMMENT and match[1] is None
        return match[0] if quoted or (dialect.text_first and is_full_row(match[0], delimiter, dialect.width)) else ""

    if any(mark[0] in text for mark in COMMENT_MARKS):
        text = (_ANY_COMMENT if '"' in text else _COMMENT).sub(without_comment, text)
    text = regularised(text, delimiter)
    starts = {" ", "\t", delimiter} | ({'""'} if dialect.width > 1 else set())
    if any(text.startswith(start) or f"\n{start}" in text for start in starts if start[0] in text):
        quotes = '|""' if dialect.width > 1 else ""
        text = re.sub(rf"^(?:[ \t{re.escape(delimiter)}]{quotes})+$", "", text, flags=re.MULTILINE)
    if dialect.header and (probe := max(dialect.header, key=len)) in text and probe:
        cells = (f'"?{re.escape(name)}"?' for name in dialect.header)  # Parts joined by cat repeat the header.
        text = re.sub(f"^{f' *{re.escape(delimiter)} *'.join(cells)}$", "", text, flags=re.MULTILINE)
    return text


def _parse(text: str, dialect: Dialect, columns: list[int], path: Path, first_line: int) -> list[pa.Array]:
    data, wanted = text.encode(), list(dict.fromkeys(map(str, columns)))
    try:
        if text.count('"') % 2 and re.search(rf'(^|{re.escape(dialect.delimiter)})"[^"]*\Z', text, re.MULTILINE):
            line = first_line + text.count("\n", 0, text.rfind('"')) + 1
            raise DataError(f"{path}, line {line}: a quotation is never closed; is the file truncated?")
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(dialect.width)))
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=wanted,
            ),
        )
    except pa.ArrowInvalid as error:
        for line, cells in split_rows(text, dialect.delimiter):
            if len(cells) != dialect.width:
                raise DataError(
                    f"{path}, line {first_line + line + 1}: {len(cells)} columns where the other lines have"
                    f" {dialect.width}, in {dialect.delimiter.join(cells)[:60]!r}; is the file truncated, or does it"
                    " need another --delimiter?"
                ) from None
        raise DataError(f"{path} is damaged after line {first_line}: {str(error).splitlines()[0]}") from None
    arrays = [table.column(str(column)).combine_chunks() for column in columns]
    padded = any(space in text for space in " \t" if space != dialect.delimiter)
    return [pc.ascii_trim_whitespace(array) for array in arrays] if padded else arrays


def _where(path: Path, text: str, delimiter: str, first_line: int, row: int) -> str:
    return f"{path}, line {first_line + split_rows(text, delimiter)[row][0] + 1}"
