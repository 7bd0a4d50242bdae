"""Delimited text, in one file or many, read by Arrow a block of lines at a time."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dgcn.errors import DataError
from dgcn.partition.files import estimate_lines
from dgcn.partition.raw import MAX_WIDTH, Context
from dgcn.partition.tables.cells import infer_decimal
from dgcn.partition.tables.dialect import COMMENT, DELIMITER_NAMES, Dialect, sniff
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.lines import QUOTED, regularised, split_rows
from dgcn.partition.tables.table import SAMPLE_ROWS, Cells, Table, refuse_width

_SAMPLE_BYTES = 1 << 18
_PADDING = " \t\xa0\u202f"
_LEAST_SNIFFED_ROWS, _MOST_SNIFFED_ROWS = 24, 200
_SOUGHT_NAMES = 16


class TextTable(Table):
    typed = False

    def __init__(
        self, name: str, parts: list[tuple[Path, Dialect]], context: Context, decimal: str | None, role: str = "edges"
    ) -> None:
        self.flags, self._parts, self._decimal = FileFlags(context, role, name), parts, decimal
        first_path, dialect = parts[0]
        self.has_header = dialect.header is not None
        self.doubts = [part.doubt for _, part in parts if part.doubt and part.doubt == dialect.doubt]
        self.names = list(dialect.header or map(str, range(dialect.width)))
        scale = sum(path.stat().st_size for path, _ in parts) / first_path.stat().st_size
        self.estimated_rows = int(estimate_lines(first_path) * scale)
        first = next(self._read(range(dialect.width), _SAMPLE_BYTES), None)
        empty = pa.array([], pa.string())
        self.sample = [cells.values[:SAMPLE_ROWS] for cells in first] if first else [empty] * dialect.width
        self._decimal = decimal or infer_decimal(self.sample, context.request.legacy)
        # A delimiter at the end of every line makes a column of nothing.
        while len(self.names) > 1 and self.sample[-1].null_count == len(self.sample[-1]):
            if self.has_header and self.names[-1]:
                break
            del self.names[-1], self.sample[-1]

    @classmethod
    def sniffed(cls, paths: list[Path], flags: FileFlags) -> TextTable:
        parts: list[tuple[Path, Dialect]] = []
        skipped = int(flags.get("skip_lines") or 0)
        for path in paths:
            if dialect := sniff(_opening(path, flags, skipped), flags, parts[0][1] if parts else None):
                parts.append((path, replace(dialect, skipped_lines=max(dialect.skipped_lines, skipped))))
                _require_same_columns(*parts[-1], *parts[0])
        if not parts:
            raise DataError(f"{flags.name} is empty")
        table = cls(flags.name, parts, flags.context, flags.get("decimal"), flags.role)
        flags.context.note(table._description())
        return table

    def _description(self) -> str:
        (path, dialect), width = self._parts[0], len(self.names)
        read = [f"separated by {DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))}"] * (dialect.width > 1)
        read.append("with a header" if dialect.header else f"with no header (or say --header {self.flags.scope})")
        read += ["with decimal commas"] * (self._decimal == "comma")
        read += [f"without {dialect.width - width:,} empty ones at the end"] * (width < dialect.width)
        if dialect.skipped_lines > self.has_header:
            above = [line.strip() for line in _opening(path, self.flags, 0)[: dialect.skipped_lines] if line.strip()]
            if skipped := len(above) - self.has_header:
                read.append(f"below {skipped:,} line{'s' * (skipped > 1)} of title or comments, from {above[0][:60]!r}")
        return f"{self.name} was read as {width:,} column{'s' * (width > 1)}, {', '.join(read)}"

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        return self._read(columns, max(self.flags.context.workspace.block_bytes // 4, 1 << 12))

    def _read(self, columns: Sequence[int], size: int) -> Iterator[list[Cells]]:
        first_header, dropped, kept = self._parts[0][1].header, Counter[str](), Counter[str]()
        for path, dialect in self._parts:
            places = list(columns)
            if dialect.header and first_header and dialect.header != first_header:
                moved = {name: place for place, name in enumerate(dialect.header)}
                places = [moved[first_header[column]] for column in columns]
            line = 0
            for block in self.flags.text_blocks(path, size, quotes=True):
                text, first_line = block.decode(), line
                line += text.count("\n")
                if first_line < dialect.skipped_lines:
                    skipped = min(dialect.skipped_lines, line) - first_line
                    text = "\n" * skipped + text.split("\n", skipped)[-1]
                text = self._without_comments(text, dialect, path, first_line, dropped)
                text = _without_empty_rows(regularised(text, dialect.delimiter), dialect, dropped)
                is_no_row = dialect.proved or self.flags.legacy
                text, repeats = _header_repeats(text, dialect, drop=is_no_row)
                (dropped if is_no_row else kept)["repeats of the header"] += repeats
                if not text.strip("\n"):
                    continue
                where = functools.partial(_where, path, text, dialect.delimiter, first_line)
                arrays = zip(columns, _parse(text, dialect, places, path, first_line), strict=True)
                yield [Cells(array, self.title(column), where, self._decimal, path) for column, array in arrays]
        if counts := [f"{count:,} {kind}" for kind, count in dropped.items() if count]:
            self.flags.context.note(f"among the rows of {self.name}, these were skipped: {', '.join(counts)}")
        if kept.total():  # One column often holds its header's value, and a row too many is noticed there.
            say = self.flags.context.warn if len(self.names) > 1 else self.flags.context.note
            say(
                f"{kept.total():,} rows of {self.name} equal its header, and were read as data; if they head"
                " parts that were joined, delete them or name the parts' folder"
            )

    def _without_comments(self, text: str, dialect: Dialect, path: Path, first_line: int, dropped: Counter[str]) -> str:
        """Lines are emptied, so that the others keep their numbers."""

        def emptied(match: re.Match[str]) -> str:
            if (line := match["comment"]) is None:
                return match[0]
            if dialect.may_be_row(line):
                number, mark = first_line + text.count("\n", 0, match.start()) + 1, line.strip()[0].replace("/", "//")
                if not self.flags.legacy:
                    raise DataError(
                        f"{path}, line {number}: {line[:60]!r} may be a comment or a row; say"
                        f" {self.flags.either('comment', repr(mark), 'none')}"
                    )
                if dialect.text_ids and re.match(r"[#%]\w", line):
                    return line
            dropped["comment lines"] += 1
            return ""

        is_unmarked = dialect.comment.startswith(COMMENT) and not any(mark in text for mark in "#%/")
        if is_unmarked or not re.search(f"\n{dialect.comment}", f"\n{text}"):
            return text
        return re.sub(f"(?P<comment>^{dialect.comment}.*)|{QUOTED}", emptied, text, flags=re.MULTILINE)


def _opening(path: Path, flags: FileFlags, skipped: int) -> list[str]:
    """The first lines, of which `skipped` are emptied."""
    lines: list[str] = []
    rows = 0
    for block in flags.text_blocks(path, _SAMPLE_BYTES, quotes=True):
        for line in block.decode().split("\n")[:-1]:
            if len(line) > MAX_WIDTH:  # Before anything is parsed, which takes kilobytes a column.
                refuse_width(path, max(len(line.split()), *(line.count(mark) + 1 for mark in "\t;|,")))
            lines.append(line if len(lines) >= skipped else "")
            rows += bool(lines[-1].strip()) and not re.match(COMMENT, line)
            if rows >= _MOST_SNIFFED_ROWS or len(lines) > skipped + 100_000:
                return lines
        if rows >= _LEAST_SNIFFED_ROWS:
            break
    return lines or [""]


def _require_same_columns(path: Path, dialect: Dialect, first_path: Path, first: Dialect) -> None:
    if dialect.width != first.width or (dialect.header and sorted(dialect.header) != sorted(first.header or ())):
        shown = [", ".join(part.header or [f"{part.width} unnamed"])[:80] for part in (dialect, first)]
        raise DataError(f"{path} has the columns {shown[0]}, but {first_path} has {shown[1]}; name only the parts")


def _without_empty_rows(text: str, dialect: Dialect, dropped: Counter[str]) -> str:
    delimiter = dialect.delimiter
    starts = {" ", "\t", delimiter} | ({'""'} if dialect.width > 1 else set())
    if any(text.startswith(start) or f"\n{start}" in text for start in starts if start[0] in text):
        quotes = '|""' if dialect.width > 1 else ""
        text, count = re.subn(rf"^(?:[ \t{re.escape(delimiter)}]{quotes})+$", "", text, flags=re.MULTILINE)
        dropped["rows of empty cells"] += count
    return text


def _header_repeats(text: str, dialect: Dialect, *, drop: bool) -> tuple[str, int]:
    """Counts the lines that equal the header, as in parts that were joined by cat, and with `drop` empties them."""
    if not (header := dialect.header) or max(header, key=len) not in text:
        return text, 0
    start = f'[ "]*{re.escape(dialect.delimiter)}[ "]*'.join(map(re.escape, header[:_SOUGHT_NAMES]))
    pattern = re.compile(f'\n[ "]*{start}.*')
    found = pattern.findall(f"\n{text}")
    repeats = {line for line in found if tuple(c.strip(' "\n') for c in line.split(dialect.delimiter)) == header}
    if drop and repeats:
        text = pattern.sub(lambda match: "\n" if match[0] in repeats else match[0], f"\n{text}")[1:]
    return text, sum(line in repeats for line in found)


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
                is_last = len(cells) < dialect.width and not text.split("\n", line + 1)[-1].strip()
                cause = "is the file truncated?" if is_last else "every row of a table needs the same number"
                raise DataError(
                    f"{path}, line {first_line + line + 1}: {len(cells)} columns where the other lines have"
                    f" {dialect.width}, in {dialect.delimiter.join(cells)[:60]!r}; {cause} (see also --delimiter,"
                    " --comment, --header and --skip-lines; for a vertex and a list on each line, say --edge-layout"
                    " adjlist or --label-layout lists)"
                ) from None
        raise DataError(f"{path} is damaged after line {first_line}: {str(error).splitlines()[0]}") from None
    arrays = [table.column(str(column)).combine_chunks() for column in columns]
    padded = any(space in text for space in _PADDING if space != dialect.delimiter)
    return [pc.utf8_trim(array, _PADDING + "\n") for array in arrays] if padded else arrays


def _where(path: Path, text: str, delimiter: str, first_line: int, row: int) -> str:
    return f"{path}, line {first_line + split_rows(text, delimiter)[row][0] + 1}"
