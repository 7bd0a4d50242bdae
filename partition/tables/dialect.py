"""How a text table is laid out: by its flags, or else by what its first lines prove. docs/tables.md has the rules."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.header import Verdict, judge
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
    """A row that equals the header is no data."""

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
    first = 0 if flags.get("skip_lines") else _below_title(rows, width, may_be_padded=not (text_ids and flags.legacy))
    line, cells = rows[first]
    bare = Dialect(delimiter, width, 0 if text_ids and not first else line, None, comment, None if said else text_ids)
    verdict, at = (Verdict.DATA, first) if header is False else _find_header(rows, first, width, flags, first_part)
    _ask_about_title(rows[first:], at - first, flags, is_likely=verdict is Verdict.HEADER)
    if verdict is Verdict.DISPUTED and flags.header() is None:
        flags.ask_about_header(cells, "it is like both a header and the rows below")
    if verdict is Verdict.HEADER or (header and any(map(words.is_word, cells))):
        return _with_header(bare, rows, at, proved=verdict is Verdict.HEADER)
    if header is not False and (names := _names_above(lines, line, bare, flags)):
        return replace(bare, skipped_lines=line, header=names)
    if header:
        return _with_header(bare, rows, at, proved=False)
    _ask_about_title(rows, first, flags, is_likely=not text_ids)
    return replace(bare, doubt=tuple(cells)) if verdict is Verdict.UNKNOWN else bare


def _with_header(bare: Dialect, rows: Rows, at: int, *, proved: bool) -> Dialect:
    line, cells = rows[at]
    names, end = ("",) * (bare.width - len(cells)) + tuple(cells), line + 1 + "".join(cells).count("\n")
    proved = proved or (bare.width > 1 and not _words([rows[at]]) <= _words([row for row in rows if row[1] != cells]))
    return replace(bare, width=len(names), skipped_lines=end, header=names, proved=proved)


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


def _words(rows: Rows) -> set[str]:
    return set(filter(words.is_word, {cell for _, cells in rows for cell in cells[:_COMPARED_COLUMNS]}))


def _below_title(rows: Rows, width: int, *, may_be_padded: bool) -> int:
    """A title starts with a word, and has another width or no other cell."""
    for index, (_, cells) in enumerate(rows):
        is_row = len(cells) == width and (width == 1 or not may_be_padded or any(cells[1:]))
        if is_row or not words.is_word(cells[0]):
            return index
    return 0


def _ask_about_title(rows: Rows, count: int, flags: FileFlags, *, is_likely: bool) -> None:
    """The first `count` rows are about to be skipped. Even a likely title is in doubt if a later row has its words."""
    if count and (not is_likely or _words(rows[:count]) & _words(rows[count:])):
        (line, cells), name = rows[count], flags.name
        choices = flags.either("skip_lines", str(line), "0")
        flags.ask(
            f"{name}: what stands above line {line + 1} ({', '.join(cells)[:60]}) may be a title or data; say {choices}"
        )


def _find_header(
    rows: Rows, first: int, width: int, flags: FileFlags, first_part: Dialect | None
) -> tuple[Verdict, int]:
    """A title may be as wide as the table, so the first row's verdict yields to a header among the words below."""
    of_first = Verdict.DATA
    for index, (_, cells) in enumerate(rows[first:][: 1 if flags.get("skip_lines") else _MOST_TITLE_ROWS], first):
        if len(cells) == width and (width == 1 or any(cells[1:])):
            if first_part and sorted(cells) == sorted(first_part.header or ()):
                return Verdict.HEADER, index
            below = [row[:_COMPARED_COLUMNS] for _, row in rows[index + 1 :] if len(row) == width and row != cells]
            if (verdict := judge(cells, below, flags, alone=index == first)) in (Verdict.HEADER, Verdict.DISPUTED):
                return verdict, index
            of_first = verdict if index == first else of_first
        if not any(map(words.is_word, cells)):
            break
    return of_first, first


def _names_above(lines: list[str], first: int, bare: Dialect, flags: FileFlags) -> tuple[str, ...] | None:
    """SNAP and NumPy put the header in a comment. Above row names R writes nothing, and pandas only a delimiter."""
    line = next((text for text in reversed(lines[:first]) if text.strip()), "")
    names = next((tuple(cells) for _, cells in _rows(line.lstrip("#%/ \t") + "\n", bare.delimiter)), ())
    is_known, is_quoted = any(map(flags.is_column_name, names)), line.count('"') == 2 * len(names) > 0
    if is_known and flags.role == "edges" and not flags.legacy:  # One such word may be prose, or a vertex.
        are_ends = words.name_both_ends(names) or all(map(words.may_name_ids, names[:2]))
        is_known = are_ends or any(map(flags.gives, names))
    if re.match(bare.comment, line):
        return names if is_known and len(names) == bare.width else None
    has_gap = bare.delimiter == " " and re.match(r" \S", line) and lines[first][0] != " " and not flags.legacy
    return ("", *names) if (is_known or is_quoted or has_gap) and len(names) == bare.width - 1 else None
