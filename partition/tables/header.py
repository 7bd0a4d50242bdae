"""Whether a row names the columns, judged by the rows below it: True or False, or None if it may be either."""

from __future__ import annotations

import re

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags


def is_header(cells: list[str], below: list[list[str]], flags: FileFlags, alone: bool) -> bool | None:
    """`alone` says that no row stands above it, which a mistake would drop too."""
    columns = [[cell for cell in column if cell.lower() not in words.MISSING] for column in zip(*below, strict=True)]
    if columns and not flags.legacy and (verdict := _is_by_pandas(cells, columns, flags)) is not False:
        return verdict
    values = {cell for column in columns for cell in column}
    if _has_usual_names(cells, values, flags, alone) or _differs_in_kind(cells, columns):
        return True
    shapes = {re.sub(r"\d+", "0", value) for value in values}
    recurs = any(re.sub(r"\d+", "0", cell) in shapes for cell in cells)
    return False if recurs or not below or any(map(words.is_number, cells)) else None


def _is_by_pandas(cells: list[str], columns: list[list[str]], flags: FileFlags) -> bool | None:
    """It numbers columns from 0 unless they have names, and an index comes first, with or without a name."""
    counts, index = [str(number) for number in range(len(cells))], columns[0]
    has_words = any(column and all(map(words.is_word, column)) for column in columns[1:])
    if cells == counts and index:
        return has_words or not any(cell.lstrip("-").isdigit() for cell in index) or None
    if len(cells) > 1 and not cells[0]:
        return cells[1:] == counts[:-1] or cells[1 : len(index) + 1] == index or words.is_word(cells[1])
    if cells[1:] == counts[:-1] and counts[1:] and words.is_word(cells[0]) and flags.role != "edges":
        return words.plain(cells[0]) in words.ID or has_words or not any(map(words.is_word, index)) or None
    return False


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


def _differs_in_kind(cells: list[str], columns: list[list[str]]) -> bool:
    """A word above numbers, or above codes such as u1, u2 and u3."""
    if numbers := any(map(words.is_number, cells)):  # Only a count such as 2019, 2020 can name columns.
        start = int(cells[1]) if len(cells) > 2 and re.fullmatch(r"[0-9]{1,4}", cells[1]) else None
        if start is None or cells[1:] != [str(start + step) for step in range(len(cells) - 1)]:
            return False
        if not cells[0]:
            return True
    for cell, column in zip(cells[:1] if numbers else cells, columns, strict=False):
        is_coded = len(column) > 2 and not numbers and all(re.search(r"\d", value) for value in column)
        is_numeric = column and not any(map(words.is_word, column))
        if words.is_word(cell) and (is_numeric or (is_coded and not re.search(r"\d", cell))):
            return True
    return False
