"""How a text table is laid out, worked out from its first lines: delimiter, title, header and comments."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass

from dgcn.errors import DataError, UsageError
from dgcn.partition.tables import words
from dgcn.partition.tables.cells import NUMBER

SAMPLE_ROWS = 200
COMMENT_MARKS = ("#", "%", "//")
COMMENT = r"[ \t]*(?!#N/A|#[A-Z/0]+[!?])(?:#|%|//)"
"""The start of a comment line. A spreadsheet's error cell is not one."""
DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}

_MOST_TITLE_ROWS = 12
_QUOTED = r'"[^"]*"'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    width: int
    skipped_lines: int = 0
    """Before the first row of data."""
    header: tuple[str, ...] | None = None
    title: str | None = None
    text_first: bool = False
    """The first column is text, so a full row that starts like #tag is data and not a comment."""
    first_row_in_doubt: bool = False


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]


def parse_delimiter(text: str | None) -> str | None:
    names = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";"}
    delimiter = names.get(text or "", text)
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise UsageError(f"--delimiter takes one character, tab or space, not {text!r}")
    return delimiter


def regularised(text: str, delimiter: str) -> str:
    """Spellings that Arrow's reader does not know, rewritten without moving any line."""
    if delimiter == " ":
        text = text.replace("\t", " ")
    mark = re.escape(delimiter)
    has_quotes = '"' in text  # One character is far quicker to search for than two.
    if has_quotes and '="' in text:
        text = re.sub(rf'(^|{mark})=(?=")', r"\1", text, flags=re.MULTILINE)  # Excel's ="007".
    if has_quotes and ' "' in text and delimiter != " ":
        text = re.sub(rf'({_QUOTED})|(^|{mark}) +(?=")', r"\1\2", text, flags=re.MULTILINE)
    if "[" in text or "{" in text:
        bare_list = rf'({_QUOTED})|(?:^|(?<={mark})) *(\[[^]"\n]*]|{{[^}}"\n]*}})'
        text = re.sub(bare_list, lambda match: match[1] or f'"{match[2]}"', text, flags=re.MULTILINE)
    if delimiter == " ":
        if "  " in text:
            text = re.sub(f"({_QUOTED})|( ) +", r"\1\2", text) if has_quotes else re.sub("  +", " ", text)
        text = text.replace("\n ", "\n").replace(" \n", "\n").lstrip(" ")
    return text


def split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row's first line, from 0, and its cells. For samples and messages; Arrow reads the data."""
    csv.field_size_limit(1 << 30)
    reader, line, rows = csv.reader((f"{line}\n" for line in text.split("\n")[:-1]), delimiter=delimiter), 0, []
    for cells in reader:
        if cells:
            rows.append((line, [cell.strip() for cell in cells]))
        line = reader.line_num
    return rows


def sniff(text: str, name: str, delimiter: str | None, header: bool | None, named: set[str]) -> Dialect | None:
    """None if there are no rows. `named` holds column names that the user gave."""
    lines = text.split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):
        delimiter, lines[0] = delimiter or declared[1], ""
    comments = {number: line for number, line in enumerate(lines) if re.match(COMMENT, line)}
    tags = {number: line for number, line in comments.items() if re.match(r'[#%]\w[^"]*$', line)}
    body = [("" if number in comments else line) for number, line in enumerate(lines)]
    if not any(map(str.strip, body)):
        body = [tags.get(number, "") for number in range(len(lines))]
    delimiter = delimiter or _choose_delimiter("\n".join(body))
    if not (rows := _rows("\n".join(body), delimiter)):
        return None
    width = _usual_width(rows)
    text_first = not any(_is_number(row.cells[0]) for row in rows[len(rows) // 2 :])
    if text_first and (kept := {n: line for n, line in tags.items() if is_full_row(line, delimiter, width)}):
        rows = _rows("\n".join(kept.get(number, line) for number, line in enumerate(body)), delimiter)

    at = None if header is False else _find_header(rows, width, named)
    first = next((index for index, row in enumerate(rows) if not _is_title(row, width, text_first)), 0)
    if at is None and header:
        at = first
    if at is None and header is None and first and _lacks_row_name(rows[first - 1], lines, width):
        at = first - 1
    if at is not None:
        names = [""] * (width - len(rows[at].cells)) + rows[at].cells
        for row in rows[:at]:
            if not _has_text(row):
                raise DataError(f"{name}, line {row.line + 1}: numbers above the header in line {rows[at].line + 1}")
        names[0] = names[0].lstrip("#% ") or names[0]
        skipped = rows[at + 1].line if at + 1 < len(rows) else len(lines) - 1
        return Dialect(delimiter, len(names), skipped, tuple(names), _title(rows[:at], lines), text_first)
    above = [line for number, line in comments.items() if number < rows[first].line]
    commented = _commented_header(above[-1], delimiter, width, named) if above and header is None else None
    doubt = header is None and not commented and not re.search(r"\d", lines[rows[first].line])
    return Dialect(delimiter, width, rows[first].line, commented, _title(rows[:first], lines), text_first, doubt)


def is_full_row(line: str, delimiter: str, width: int) -> bool:
    return bool(re.match(r"[#%]\w", line)) and len(line.split(None if delimiter == " " else delimiter)) == width


def _rows(text: str, delimiter: str) -> list[_Row]:
    rows = split_rows(regularised(text, delimiter), delimiter)
    return [_Row(line, cells) for line, cells in rows if any(cells) or cells == [""]]


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _choose_delimiter(text: str) -> str:
    """The one that gives the most rows the same number of cells."""
    best, best_share = ",", 0.0
    for delimiter in DELIMITER_NAMES:
        rows = _rows(text, delimiter) if delimiter in text or delimiter == " " else []
        if not rows or (width := _usual_width(rows)) < 2:
            continue
        share = sum(len(row.cells) == width for row in rows) / len(rows)
        # In "1 2 0,5" the comma is a decimal mark.
        numeric = delimiter == " " and best == "," and all(map(_is_spaced_number, rows[-1].cells))
        if share >= 0.5 and (share > best_share or (share == best_share and numeric)):
            best, best_share = delimiter, share
    return best


def _is_spaced_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(,\d+)?([eE][-+]?\d+)?", cell))


def _is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell, re.ASCII))


def _is_word(cell: str) -> bool:
    return (
        not re.match(r"[\[({]|[-+\d.,eE\s;|]*\d$", cell) and not _is_number(cell) and cell.lower() not in words.MISSING
    )


def _has_text(row: _Row) -> bool:
    return any(map(_is_word, row.cells))


def _is_title(row: _Row, width: int, text_first: bool) -> bool:
    padded = width > 1 and not any(row.cells[1:]) and not text_first
    return (len(row.cells) != width or padded) and _is_word(row.cells[0])


def _title(rows: list[_Row], lines: list[str]) -> str | None:
    return lines[rows[0].line].strip()[:60] if rows else None


def _lacks_row_name(row: _Row, lines: list[str], width: int) -> bool:
    """R writes a quoted header with no cell above the row names."""
    return len(row.cells) == width - 1 and lines[row.line].count('"') == 2 * len(row.cells)


def _find_header(rows: list[_Row], width: int, named: set[str]) -> int | None:
    full = [index for index, row in enumerate(rows[:SAMPLE_ROWS]) if len(row.cells) == width]
    for place, index in enumerate(full[:_MOST_TITLE_ROWS]):
        cells = rows[index].cells
        below = [rows[other].cells for other in full[place + 1 :] if rows[other].cells != cells]
        if width > 1 and not any(cells[1:]):
            continue
        if _names_columns(cells, below, named, strict=place > 0):
            return index
        if not _has_text(rows[index]):
            break
    return None


def _names_columns(cells: list[str], below: list[list[str]], named: set[str], strict: bool) -> bool:
    """`strict` is for a row that is not the first, where a mistake would drop the rows above it."""
    if len(cells) > 2 and cells == ["", *map(str, range(len(cells) - 1))]:
        return True
    known = [
        cell
        for column, cell in enumerate(cells)
        if (words.plain(cell) in words.HEADER or (cell.lower() in named and _is_word(cell)))
        and not any(cell in row[:2] or cell == row[column] for row in below)
    ]
    numbers = any(map(_is_number, cells))
    if len(known) > 1 or (known and not strict and len(known[0]) > 1 and (not numbers or known[0] == cells[0])):
        return True
    # Beside a word, only a count such as 2019, 2020 makes numbers the names of columns.
    start = int(cells[1]) if len(cells) > 2 and re.fullmatch(r"[0-9]{1,4}", cells[1]) else None
    if numbers and (start is None or cells[1:] != list(map(str, range(start, start + len(cells) - 1)))):
        return False
    for column, cell in enumerate(cells[:64]):
        values = [row[column] for row in below if row[column].lower() not in words.MISSING]
        if not values or not _is_word(cell) or (numbers and column):
            continue
        if not any(map(_is_word, values)):
            return True
        if len(values) > 2 and not numbers and not re.search(r"\d", cell) and all(re.search(r"\d", v) for v in values):
            return True
    return False


def _commented_header(line: str, delimiter: str, width: int, named: set[str]) -> tuple[str, ...] | None:
    """SNAP and NumPy write the header as a comment."""
    rows = split_rows(regularised(line.strip().lstrip("#%/ \t") + "\n", delimiter), delimiter)
    cells = rows[0][1] if rows else []
    known = any(words.plain(cell) in words.HEADER or cell.lower() in named for cell in cells)
    return tuple(cells) if len(cells) == width and known else None
