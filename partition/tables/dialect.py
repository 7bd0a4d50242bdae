"""How a text table is laid out: by its flags, or else by what its first lines prove. docs/tables.md has the rules."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.header import is_header
from dgcn.partition.tables.lines import regularised, split_rows

DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
COMMENT = r"[ \t]*(?!#N/A|#[A-Z/0]+[!?])(?:#|%|//)"
"""The start of a comment line. A spreadsheet's error cell is not one."""

_MOST_TITLE_ROWS = 12
_COMPARED_COLUMNS = 64

Rows = list[tuple[int, list[str]]]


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
    width = _usual_width(rows)
    later = [cells for _, cells in rows[len(rows) // 2 :]]
    text_ids = not any(words.is_number(cells[0]) for cells in later)
    text_ids |= not flags.legacy and any(re.match(COMMENT, cells[-1]) for cells in later)
    marks = comment, None if said else text_ids

    first = 0 if flags.get("skip_lines") else _below_title(rows, width, text_ids)
    line, cells = rows[first]
    verdicts = {} if header is False else _header_verdicts(rows, first, width, flags, first_part)
    above = next((text for text in reversed(lines[:line]) if text.strip()), "")
    names = next((names for _, names in _rows(above.lstrip("#%/ \t") + "\n", delimiter)), [])
    at = next((index for index, verdict in verdicts.items() if verdict), None)
    if at is None and header is not False and not (header and any(map(words.is_word, cells))):
        # SNAP and NumPy write the header as a comment, and R writes no cell above its row names.
        is_known = any(map(flags.is_column_name, names))
        if re.match(comment, above) and len(names) == width and is_known:
            return Dialect(delimiter, width, line, tuple(names), *marks)
        if first and len(names) == width - 1 and (is_known or above.count('"') == 2 * len(names)):
            return Dialect(delimiter, width, line, ("", *names), *marks)
    if at is not None or header:
        proved, at = at is not None, first if at is None else at
        names = [""] * (width - len(rows[at][1])) + rows[at][1]
        end = rows[at][0] + 1 + sum(name.count("\n") for name in names)
        return Dialect(delimiter, len(names), end, tuple(names), *marks, proved=proved)
    doubt = tuple(cells) if verdicts.get(first, False) is None else None
    return Dialect(delimiter, width, 0 if text_ids and not first else line, None, *marks, doubt)


def _rows(text: str, delimiter: str) -> Rows:
    return [row for row in split_rows(regularised(text, delimiter), delimiter) if any(row[1]) or row[1] == [""]]


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _choose_delimiter(text: str) -> str:
    """The first of those that give the most rows the same number of cells."""
    shares = {",": 0.49}
    for delimiter in DELIMITER_NAMES:
        if (delimiter in text or delimiter == " ") and (rows := _rows(text, delimiter)):
            width = _usual_width(rows)
            share = (width > 1) * sum(len(cells) == width for _, cells in rows) / len(rows)
            # In "1 2 0,5" the comma is a decimal mark.
            spaced = delimiter == " " and all(re.fullmatch(r"-?\d+(,\d+)?([eE][-+]?\d+)?", c) for c in rows[-1][1])
            if share > max(shares.values()) or (spaced and share >= shares.get(",", 2)):
                shares = {delimiter: share}
    return next(iter(shares))


def _below_title(rows: Rows, width: int, text_ids: bool) -> int:
    """A title starts with a word, and has another width or, above numeric ids, no other cell."""
    for index, (_, cells) in enumerate(rows):
        if not words.is_word(cells[0]) or (len(cells) == width and (width == 1 or text_ids or any(cells[1:]))):
            return index
    return 0


def _header_verdicts(
    rows: Rows, first: int, width: int, flags: FileFlags, first_part: Dialect | None
) -> dict[int, bool | None]:
    """For the first row and, since a title may be as wide as the table, for the rows of words that follow it."""
    verdicts: dict[int, bool | None] = {}
    for index in range(first, min(len(rows), first + (1 if flags.get("skip_lines") else _MOST_TITLE_ROWS))):
        cells = rows[index][1]
        if len(cells) == width and (width == 1 or any(cells[1:])):
            below = [row[:_COMPARED_COLUMNS] for _, row in rows[index + 1 :] if len(row) == width and row != cells]
            repeats = first_part is not None and sorted(cells) == sorted(first_part.header or ())
            verdicts[index] = repeats or is_header(cells, below, flags, alone=index == first)
        if not any(map(words.is_word, cells)):
            break
    return verdicts
