"""Which labels stand for a missing one. Every format asks here, so that they all agree."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from dgcn.partition.raw import Context
from dgcn.partition.tables.words import MISSING

CLASS_MARKS = (-1, -100, 2**32 - 1)
"""The usual mark, torch's `ignore_index`, and −1 as uint32. Among quantities they are values."""
CAST_NANS = (-(2**63), -(2**31))
"""What torch and NumPy make of NaN when they cast it to int64 and int32."""
_WORDS = frozenset(MISSING) - {"none"}
"""In lower case. Python's None counts too, but "none" is a likely class."""


def missing_numbers(values: np.ndarray, context: Context, *, quantities: bool = False) -> np.ndarray:
    """The mask of NaN and the marks."""
    marks = np.array(_number_marks(context, quantities), np.float64)
    with np.errstate(over="ignore"):
        marks = marks.astype(values.dtype) if values.dtype.kind == "f" else marks
    missing = np.isnan(values)
    for mark in marks:
        missing |= values == mark
    return missing


def missing_words(words: list[str], context: Context, *, typed: bool = False, quantities: bool = False) -> list[bool]:
    """Whether each is empty or a mark. A `typed` format has nulls of its own, so that NA there is a word."""
    given, numbers = context.request.missing_label, _number_marks(context, quantities)
    trained = context.schema["class_names"] if context.schema else ()

    def is_missing(word: str) -> bool:
        if not word or _number(word) in numbers:
            return True
        if given is not None:
            return word in given
        return not typed and word not in trained and (word.lower() in _WORDS or word == "None")

    return [is_missing(word) for word in words]


def _number_marks(context: Context, quantities: bool) -> list[float]:
    request = context.request
    if request.missing_label is not None:
        return [number for number in map(_number, request.missing_label) if number is not None]
    if request.legacy:
        return [] if quantities else [-1]
    trained = context.schema["class_names"] if context.schema and context.schema["task"] == "multiclass" else ()
    return [mark for mark in (*CAST_NANS, *(() if quantities else CLASS_MARKS)) if str(mark) not in trained]


def _number(word: str) -> float | None:
    with suppress(ValueError):
        return float(word)
    return None
