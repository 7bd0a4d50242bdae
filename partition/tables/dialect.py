"""How a text table is laid out: by its flags, or else by what its first lines prove. docs/tables.md has the rules."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.header import is_header
from dgcn.partition.tables.lines import regularised, split_rows

DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
COMMENT = r"[ \t]*(?!#N/A|#[A-Z/0]+[!?])(?:#|%|//)"
"""The start of a comment line. A spreadsheet's error cell is not one."""

_MOST_TITLE_ROWS = 12
_COMPARED_COLUMNS = 64

Row = tuple[int, list[str]]
Rows = list[Row]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    width: int
    skipped_lines: int = 0
    """Before the first row of data."""
    header: tuple[str, ...] | None = None
    comment: str = COMMENT
    text_ids: bool | None = None
    """Whether ids may start with a comment mark; None once the marks are settled."""
    doubt: tuple[str, ...] | None = None
    """The first row, if it was taken for data though it may be a header."""
    proved: bool = False
    """The header cannot be a row of data."""

    def may_be_row(self, comment: str) -> bool:
        """Among numeric ids, #1,2 is a row that was commented out, and #a,b is prose."""
        cells = comment.split(None if self.delimiter == " " else self.delimiter)
        if self.text_ids is None or len(cells) != self.width or re.match(rf"{COMMENT}+\s", comment):
            return False
        return self.text_ids or (words.is_word(cells[0].lstrip("#%/")) and any(map(words.is_number, cells[1:])))


def sniff(lines: list[str], flags: FileFlags, first_part: Dialect | None = None) -> Dialect | None:
    """None if there are no rows. A later part may repeat the first one's header, in any order, or go without."""
    delimiter, header, said = flags.delimiter(), flags.header(), flags.comment()
    if first_part:
        delimiter, header = first_part.delimiter, None if first_part.header else header
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0]):
        delimiter, lines = delimiter or declared[1], ["", *lines[1:]]
    filled = [line for line in lines if line.strip()]
    if not said and len(filled) > 1 and all(re.match(rf"{COMMENT}[^\s#%]", line) for line in filled[1:]):
        said = None if words.is_number(filled[0][:1]) else rf"{COMMENT}(?![^\s#%])"  # Or there would be no rows.
    comment = said or COMMENT
    body = "".join("\n" if re.match(comment, line) else f"{line}\n" for line in lines)
    delimiter = delimiter or _choose_delimiter(body)
    if not (rows := _rows(body, delimiter)):
        return None
    width, later = _usual_width(rows), [cells for _, cells in rows[len(rows) // 2 :]]
    text_ids = not any(words.is_number(cells[0]) for cells in later)
    text_ids |= not flags.legacy and any(re.match(COMMENT, cells[-1]) for cells in later)
    first = 0 if flags.get("skip_lines") else _below_title(rows, width, text_ids)
    line, cells = rows[first]
    bare = Dialect(delimiter, width, 0 if text_ids and not first else line, None, comment, None if said else text_ids)
    if header is False:
        return bare
    verdict, row = _find_header(rows[first:], width, flags, first_part)
    if not verdict and not (header and any(map(words.is_word, cells))):
        above = next((text for text in reversed(lines[:line]) if text.strip()), "")
        if names := _names_above(above, bare, flags):
            return replace(bare, skipped_lines=line, header=names)
    if verdict or header:
        names, end = ("",) * (width - len(row[1])) + tuple(row[1]), row[0] + 1 + "".join(row[1]).count("\n")
        return replace(bare, width=len(names), skipped_lines=end, header=names, proved=bool(verdict))
    return replace(bare, doubt=tuple(cells)) if verdict is None else bare


def _rows(text: str, delimiter: str) -> Rows:
    return [row for row in split_rows(regularised(text, delimiter), delimiter) if any(row[1]) or row[1] == [""]]


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _choose_delimiter(text: str) -> str:
    """The first of those that give the most rows the same number of cells."""
    readings = {mark: rows for mark in DELIMITER_NAMES if (mark in text or mark == " ") and (rows := _rows(text, mark))}
    widths = {mark: width for mark, rows in readings.items() if (width := _usual_width(rows)) > 1}
    shares = {mark: fmean(len(cells) == width for _, cells in readings[mark]) for mark, width in widths.items()}
    best = [mark for mark, share in shares.items() if share == max(0.5, *shares.values())]
    if best == [",", " "] and all(re.fullmatch(r"-?\d+(,\d+)?([eE][-+]?\d+)?", c) for c in readings[" "][-1][1]):
        return " "  # In "1 2 0,5" the comma is a decimal mark.
    return best[0] if best else ","


def _below_title(rows: Rows, width: int, text_ids: bool) -> int:
    """A title starts with a word, and has another width or, above numeric ids, no other cell."""
    for index, (_, cells) in enumerate(rows):
        if not words.is_word(cells[0]) or (len(cells) == width and (width == 1 or text_ids or any(cells[1:]))):
            return index
    return 0


def _find_header(rows: Rows, width: int, flags: FileFlags, first_part: Dialect | None) -> tuple[bool | None, Row]:
    """A title may be as wide as the table, so the first row's verdict yields to a header among the words below."""
    of_first: bool | None = False
    for index, (line, cells) in enumerate(rows[: 1 if flags.get("skip_lines") else _MOST_TITLE_ROWS]):
        if len(cells) == width and (width == 1 or any(cells[1:])):
            below = [row[:_COMPARED_COLUMNS] for _, row in rows[index + 1 :] if len(row) == width and row != cells]
            repeats = first_part is not None and sorted(cells) == sorted(first_part.header or ())
            if verdict := repeats or is_header(cells, below, flags, alone=not index):
                return True, (line, cells)
            of_first = of_first if index else verdict
        if not any(map(words.is_word, cells)):
            break
    return of_first, rows[0]


def _names_above(line: str, bare: Dialect, flags: FileFlags) -> tuple[str, ...] | None:
    """SNAP and NumPy write the header as a comment, and R writes no cell above its row names."""
    names = next((tuple(cells) for _, cells in _rows(line.lstrip("#%/ \t") + "\n", bare.delimiter)), ())
    is_known, is_quoted = any(map(flags.is_column_name, names)), line.count('"') == 2 * len(names) > 0
    if re.match(bare.comment, line):
        return names if is_known and len(names) == bare.width else None
    return ("", *names) if (is_known or is_quoted) and len(names) == bare.width - 1 else None
