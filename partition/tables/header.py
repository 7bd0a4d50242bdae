"""Whether a row names the columns, judged by the rows below it."""

from __future__ import annotations

import itertools
import re
from enum import Enum, auto

from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags


class Verdict(Enum):
    HEADER = auto()
    DATA = auto()
    UNKNOWN = auto()
    """Nothing here tells, but the graph's other ids may."""
    DISPUTED = auto()
    """It has signs of both, so only a flag can tell."""


def judge(cells: list[str], below: list[list[str]], flags: FileFlags, alone: bool) -> Verdict:
    """`alone` says that no row stands above it, which a mistake would drop too."""
    columns = [[c for c in column if c.lower() not in words.MISSING] for _, *column in zip(cells, *below, strict=False)]
    shape = str if flags.legacy else _shape
    shapes = set(map(shape, set().union(*columns)))
    above_numbers = set(itertools.compress(cells, map(_is_word_above_numbers, cells, columns)))
    familiar = {cell for cell in cells if shape(cell) in shapes and cell not in above_numbers}
    has_index = len(cells) > 1 and not cells[0] and not flags.legacy  # pandas leaves it unnamed.
    if has_index and (words.is_word(cells[1]) or cells[1 : len(columns[0]) + 1] == columns[0]):
        return Verdict.HEADER
    if _has_usual_names(cells, familiar, flags, alone):
        return Verdict.HEADER
    if any(map(words.is_number, cells)):
        return _numbers_the_columns(cells, columns, flags)
    differs = above_numbers or ((flags.legacy or not familiar) and any(map(_is_word_above_codes, cells, columns)))
    # One word above numbers, such as unknown, may stand for a missing value.
    is_proved = len(above_numbers) > 1 or cells[0] in above_numbers or any(map(flags.is_column_name, above_numbers))
    if is_proved or flags.legacy:
        return Verdict.HEADER if differs else Verdict.DATA
    may_be_edge = flags.role == "edges" and not familiar.isdisjoint(cells[:2])
    if not alone:
        return Verdict.DISPUTED if (differs or words.name_both_ends(cells)) and not may_be_edge else Verdict.DATA
    if differs or words.name_both_ends(cells) or (may_be_edge and all(map(words.may_name_ids, cells[:2]))):
        return Verdict.DISPUTED if may_be_edge else Verdict.HEADER
    is_data = familiar and not any(map(words.may_name_ids, set(cells) - familiar))
    return Verdict.DATA if is_data or not below else Verdict.UNKNOWN


def _has_usual_names(cells: list[str], familiar: set[str], flags: FileFlags, alone: bool) -> bool:
    """Any word may be a vertex, so edges need two such names, as does a row below a title. Everyday ones are weak."""
    known = [cell for cell in cells if flags.is_column_name(cell) and cell not in familiar]
    numbers, is_edge = any(map(words.is_number, cells)), flags.role == "edges" and not flags.legacy
    could_be_data = is_edge or numbers or not alone or familiar
    if could_be_data and set(map(words.plain, known)) <= words.EVERYDAY and not flags.legacy:
        return False
    if len(known) != 1:
        return bool(known)
    is_enough = not is_edge or known[0] in cells[2:] or flags.gives(known[0])
    return is_enough and alone and len(known[0]) > 1 and (not numbers or known[0] == cells[0])


def _numbers_the_columns(cells: list[str], columns: list[list[str]], flags: FileFlags) -> Verdict:
    """Numbers are names only if they count: from 0, or after a cell for the ids. root,0 may well be an edge."""
    fewest = 3 if flags.legacy or flags.role == "edges" else 2
    if cells[0] == "0" and _counts(cells) and not flags.legacy:
        proved = bool(columns[0]) and not any(cell.lstrip("-").isdigit() for cell in columns[0])
    elif not words.is_number(cells[0]) and _counts(cells[1:]) and len(cells) >= fewest:
        proved = not cells[0] or _is_word_above_numbers(cells[0], columns[0])
    else:
        return Verdict.DATA
    above_words = not flags.legacy and any(column and all(map(words.is_word, column)) for column in columns[1:])
    return Verdict.HEADER if proved or above_words else Verdict.UNKNOWN


def _counts(cells: list[str]) -> bool:
    """As in 0,1,2 or 2019,2020."""
    start = int(cells[0]) if cells[1:] and re.fullmatch(r"[0-9]{1,4}", cells[0]) else 0
    return cells == [str(start + step) for step in range(len(cells))]


def _shape(cell: str) -> str:
    """The same for u1 and u23."""
    return re.sub(r"\d+", "0", cell)


def _is_word_above_numbers(cell: str, column: list[str]) -> bool:
    return words.is_word(cell) and bool(column) and not any(map(words.is_word, column))


def _is_word_above_codes(cell: str, column: list[str]) -> bool:
    """Such as u1, u2 and u3."""
    is_plain = words.is_word(cell) and not re.search(r"\d", cell)
    return is_plain and len(column) > 2 and all(re.search(r"\d", code) for code in column)
