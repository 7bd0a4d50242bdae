"""Whether a row names the columns, judged by the rows below it: True or False, or None if it may be either."""

from __future__ import annotations

import re

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags


def is_header(cells: list[str], below: list[list[str]], flags: FileFlags, alone: bool) -> bool | None:
    """`alone` says that no row stands above it, which a mistake would drop too."""
    columns = [[c for c in column if c.lower() not in words.MISSING] for _, *column in zip(cells, *below, strict=False)]
    values = {cell for column in columns for cell in column}
    if _has_usual_names(cells, values, flags, alone):
        return True
    has_index = len(cells) > 1 and not cells[0] and not flags.legacy  # pandas leaves it unnamed.
    if has_index and (words.is_word(cells[1]) or cells[1 : len(columns[0]) + 1] == columns[0]):
        return True
    if any(map(words.is_number, cells)):
        return _numbers_the_columns(cells, columns, flags)
    if any(map(_differs_in_kind, cells, columns)):
        return True
    own, others = ({re.sub(r"\d+", "0", cell) for cell in group} for group in (cells, values))
    return False if own & others or not below else None


def _has_usual_names(cells: list[str], values: set[str], flags: FileFlags, alone: bool) -> bool:
    """One suffices in a first row, and two below a title. Everyday words need more, since they may be ids."""
    known = [cell for cell in cells if flags.is_column_name(cell) and cell not in values]
    numbers, names = any(map(words.is_number, cells)), set(map(words.plain, known))
    could_be_data = flags.role == "edges" or numbers or not alone or not values.isdisjoint(cells)
    if could_be_data and names <= words.EVERYDAY and not flags.legacy:
        are_ends = bool(names & words.SOURCE and names & words.TARGET)
        return are_ends and not numbers and len(set(cells)) == len(cells) and alone
    if len(known) != 1:
        return bool(known)
    return alone and len(known[0]) > 1 and (not numbers or known[0] == cells[0])


def _numbers_the_columns(cells: list[str], columns: list[list[str]], flags: FileFlags) -> bool | None:
    """Numbers are names only if they count: from 0, or after a cell for the ids. root,0 may well be an edge."""
    fewest = 3 if flags.legacy or flags.role == "edges" else 2
    if cells[0] == "0" and _counts(cells) and not flags.legacy:
        proved = bool(columns[0]) and not any(cell.lstrip("-").isdigit() for cell in columns[0])
    elif not words.is_number(cells[0]) and _counts(cells[1:]) and len(cells) >= fewest:
        proved = not cells[0] or _differs_in_kind(cells[0], columns[0], codes=False)
    else:
        return False
    above_words = not flags.legacy and any(column and all(map(words.is_word, column)) for column in columns[1:])
    return proved or above_words or None


def _counts(cells: list[str]) -> bool:
    """As in 0,1,2 or 2019,2020."""
    start = int(cells[0]) if cells[1:] and re.fullmatch(r"[0-9]{1,4}", cells[0]) else 0
    return cells == [str(start + step) for step in range(len(cells))]


def _differs_in_kind(cell: str, column: list[str], codes: bool = True) -> bool:
    """A word above numbers, or above `codes` such as u1, u2 and u3."""
    is_coded = codes and len(column) > 2 and not re.search(r"\d", cell) and all(re.search(r"\d", c) for c in column)
    return words.is_word(cell) and bool(column) and (is_coded or not any(map(words.is_word, column)))
