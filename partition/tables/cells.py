"""A column's cells as ids, numbers or lists. Arrow converts; this module knows how people spell them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.ids import Ids, as_text
from dgcn.partition.tables.table import Cells
from dgcn.partition.tables.words import MISSING, NUMBER

LIST = r"^\[|^\((.*[,\s].*)?\)$|^[-+\d.eE]*\d([\s;|,]+[-+\d.eE]*\d)+$"

_FLOAT = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_SPACED_GROUP = "[ '\xa0\u202f](\\d{3})"
_TWO_COMMAS = r"^\d+(,\d+)*,(\d{1,2}|\d{4,}),\d+(,\d+)*$|^\d+(,\d+){1,},(\d{1,2}|\d{4,})$"
"""Where neither can be a decimal mark, nor both group thousands."""
_NUMERIC_ID = r"^-?\d+(\.\d*)?([eE]\+\d+)?$"
_ROUNDED = r"^\d(\.\d+)?[eE]\+\d+$"


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def is_list(values: pa.Array) -> bool:
    kind = values.type
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def matches(values: pa.Array, pattern: str) -> np.ndarray:
    return mask(pc.match_substring_regex(values, pattern))


def mask(values: pa.Array) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def is_missing(values: pa.Array) -> np.ndarray:
    if not is_text(values):
        return mask(values.is_null(nan_is_null=True))
    return mask(values.is_null()) | mask(pc.is_in(pc.utf8_lower(values), pa.array(MISSING, values.type)))


def share_of_numbers(values: pa.Array) -> float:
    """Among the cells that are not missing."""
    if not is_text(values):
        return float(_is_numeric(values))
    known = values.filter(pa.array(~is_missing(values)))
    return float(matches(known, NUMBER).mean()) if len(known) else 1.0


def has_fractions(values: pa.Array) -> bool:
    """Whether these are numbers, and some are not whole."""
    if is_text(values):
        if share_of_numbers(values) < 1:
            return False
        with suppress(pa.ArrowInvalid):
            values = pc.replace_substring(values, ",", ".").filter(pa.array(~is_missing(values))).cast(pa.float64())
    return pa.types.is_floating(values.type) and bool(mask(pc.greater(values, pc.floor(values))).any())


def _is_numeric(values: pa.Array) -> bool:
    kinds = pa.types
    tests = (kinds.is_integer, kinds.is_floating, kinds.is_decimal, kinds.is_boolean, kinds.is_null)
    return any(test(values.type) for test in tests)


def _refuse(cells: Cells, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise cells.error(int(np.argmax(bad)), problem)


def read_ids(cells: Cells, advice: str = "") -> Ids:
    """Integers where that loses nothing, so 007 and a 20-digit id stay text. `advice` is for a missing id."""
    values = cells.values
    if values.null_count or pa.types.is_floating(values.type):
        _refuse(cells, mask(values.is_null(nan_is_null=True)), f"is an empty id{advice}")
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        exact = (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
        _refuse(cells, ~exact, "is not an exact integer; save ids as integers or text")
        return numbers.astype(np.int64)
    if pa.types.is_integer(values.type):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.int64()).to_numpy()
    try:
        text = as_text(values)
    except pa.ArrowException:
        raise cells.error(0, "cannot be an id") from None
    if (integers := _canonical_integers(text)) is not None:
        return integers
    if not matches(text, r"^-?\d|^(\\N)?$").any():
        return text
    numeric = matches(text, _NUMERIC_ID)
    _refuse(cells, missing_ids(text), f"is a missing id{advice}")
    if (scientific := matches(text, _ROUNDED)).any():
        numbers = text.filter(pa.array(scientific)).cast(pa.float64()).to_numpy()
        mantissas = pc.replace_substring_regex(text.filter(pa.array(scientific)), r"\.|[eE].*", "")
        digits = pc.binary_length(mantissas).to_numpy()
        rounded = np.zeros(len(text), bool)
        rounded[scientific] = (numbers >= np.minimum(10.0 ** np.minimum(digits, 20), 2.0**53)) | (numbers % 1 != 0)
        _refuse(cells, rounded, "is an id that was rounded, as spreadsheets do; export the ids as text")
        if numeric.all() and np.all(np.abs(numbers := text.cast(pa.float64()).to_numpy()) < 2.0**53):
            return numbers.astype(np.int64) if not np.any(numbers % 1) else text
    if matches(text, r"^-?(0|[1-9]\d*)(\.0+)?$").all():  # pandas writes 7.0 once a column has held a NaN.
        text = pc.replace_substring_regex(text, r"\.0+$", "")
        return text if (integers := _canonical_integers(text)) is None else integers
    return text


def _canonical_integers(text: pa.Array) -> np.ndarray | None:
    """None unless each integer prints as its cell reads."""
    try:
        text[:16].cast(pa.int64())  # A cast that fails builds a message for every bad cell, which is slow.
        integers = text.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    padded = mask(pc.starts_with(text, "0")) & (pc.binary_length(text).to_numpy() > 1)
    return (
        None if padded.any() or mask(pc.or_(pc.starts_with(text, "-0"), pc.starts_with(text, "+"))).any() else integers
    )


def read_numbers(cells: Cells, advice: str = "") -> np.ndarray:
    """float64, with NaN where a value is missing. `advice` ends the message about a cell that is no number."""
    values = cells.values
    if not is_text(values) and not _is_numeric(values):
        raise cells.error(0, f"is not a number{advice}")
    if not is_text(values) or cells.decimal != "comma":
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    text = pc.if_else(pa.array(is_missing(values)), None, pc.utf8_lower(values))
    for pattern, replacement in (("−", "-"), ("^(true|yes)$", "1"), ("^(false|no)$", "0"), (_SPACED_GROUP, r"\1")):
        if matches(text, pattern).any():
            text = pc.replace_substring_regex(text, pattern, replacement)
    text = _with_decimal_points(text, cells)
    _refuse(cells, ~matches(text, _FLOAT) & mask(text.is_valid()), f"is not a number{advice}")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def read_times(cells: Cells) -> np.ndarray:
    """float64 that order as the times do: numbers as they are, and dates as microseconds since 1970."""
    values, advice = cells.values, "; a time is a number, or ISO 8601 such as 2026-12-30 or 2026-12-30T08:00:00Z"
    _refuse(cells, is_missing(values), "is a missing time")
    if pa.types.is_temporal(values.type) or (is_text(values) and matches(values[:1], r"^\d{4}-\d\d-")[0]):
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                unit = values.cast(pa.timestamp("ns", zone)) if is_text(values) else values
                return unit.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).to_numpy().astype(np.float64)
        raise DataError(f"column {cells.column} from {cells.where(0)} on does not hold times of one form{advice}")
    return read_numbers(cells, advice)


def _with_decimal_points(text: pa.Array, cells: Cells) -> pa.Array:
    lone_comma, lone_point = (matches(text, rf"^[-+]?[1-9]\d{{0,2}}{mark}\d{{3}}$") for mark in (",", r"\."))
    if cells.decimal is None:
        _refuse(cells, lone_comma, "may have a decimal comma or a thousands separator; say --decimal comma or point")
    comma_groups = matches(text, r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$") & ~(lone_comma & (cells.decimal == "comma"))
    point_groups = matches(text, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$") & ~(lone_point & (cells.decimal != "comma"))
    for groups, mark in ((comma_groups, ","), (point_groups, ".")):
        if groups.any():
            text = pc.if_else(pa.array(groups), pc.replace_substring(text, mark, ""), text)
    if cells.decimal == "point":
        problem = "has a comma, where the decimal mark is a point; say --decimal comma, or --feature-lists for lists"
        _refuse(cells, matches(text, r"^[-+]?\d*,\d+(e[-+]?\d+)?$"), problem)
    return pc.replace_substring(text, ",", ".")


def infer_decimal(sample: list[pa.Array], either: bool = False) -> str | None:
    """The mark that some cell proves. A point outranks a comma, which may part a list, unless `either` will do."""
    text = pa.concat_arrays(sample)
    text = text.filter(pa.array(~matches(text, r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$")))
    comma = matches(text, r"^[-+−]?(\d*|\d{1,3}([. \x{a0}\x{202f}]\d{3})+),\d+([eE][-+]?\d+)?$").any()
    point = matches(text, r"^[-+−]?(\d*|\d{1,3}(,\d{3})+)\.\d+([eE][-+]?\d+)?$").any()
    return None if comma and point and either else "point" if point else "comma" if comma else None


def list_cells(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells that can only be lists, and those such as 2,9 that may be numbers as well."""
    several = matches(values, LIST)
    if not several.any():
        return several, several
    numbers = matches(values, NUMBER) & ~matches(values, rf"{_TWO_COMMAS}|,.*\..*,")
    return several & ~numbers, several & numbers


def missing_ids(values: pa.Array) -> np.ndarray:
    """Among words, NA is an id."""
    missing = is_missing(values)
    if not is_text(values) or np.all(missing | matches(values, _NUMERIC_ID)):
        return missing
    return mask(values.is_null()) | matches(values, r"^(\\N)?$")


def read_lists(cells: Cells, separators: str = r"[\s;|,]+") -> tuple[np.ndarray, Cells]:
    """Each cell's length, or −1 if it is missing, and all the items."""
    values = cells.values
    if not is_list(values):
        text = pc.if_else(pa.array(is_missing(values)), None, as_text(values))
        text = pc.utf8_trim(text, "[]() \t\n,")
        is_bracketed = matches(values, r"^[\[(]").any()
        if cells.decimal == "comma" and not is_bracketed and matches(values, r"\d(\s|\s*[;|])\s*[-+\d]").any():
            separators = separators.replace(",", "")
        else:
            cells = replace(cells, decimal="point")
        values = pc.split_pattern_regex(text, separators)
        empty = pa.array(matches(text, "^$"))
        values = pc.if_else(empty, pa.scalar([], values.type), values)
    lengths = pc.list_value_length(values).fill_null(-1).to_numpy().astype(np.int64)
    return lengths, Cells(values.flatten(), cells.column, _by_item(cells.where, lengths), cells.decimal)


def _by_item(where: Callable[[int], str], lengths: np.ndarray) -> Callable[[int], str]:
    return lambda item: where(int(np.searchsorted(np.cumsum(np.maximum(lengths, 0)), item, side="right")))
