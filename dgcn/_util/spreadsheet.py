"""CSV in which users' text cannot turn into a formula, a number or a date."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# Apostrophes before a formula count as part of it, so that removing one always restores the text.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CONVERTIBLE = rf"(?i)^(true|false|([\d .,:/%$()+-]|{_MONTH}){{0,40}}\d([\d .,:/%$()+etz-]|[ap]m|{_MONTH}){{0,40}})$"
_KEPT_NUMBER = r"^(0|-?[1-9]\d{0,10})$"
"""Spreadsheets show these as they were written."""


def csv_header(names: Sequence[str], text: str = "safe") -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(_protected(pa.array(names, pa.string()), text).to_pylist())
    # Without the byte-order mark, Excel reads UTF-8 in a legacy code page.
    return (line.getvalue().removesuffix("\r\n") + "\n").encode("utf-8-sig" if text == "spreadsheet" else "utf-8")


def csv_rows(table: pa.Table, text: str = "safe") -> bytes:
    """`text` is "exact", "safe" (no formulas) or "spreadsheet" (no numbers or dates either)."""
    columns = [_protected(column, text) for column in table.columns]
    rows = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), rows, pyarrow.csv.WriteOptions(include_header=False))
    return rows.getvalue().to_pybytes()


def first_formula(column: pa.Array) -> str | None:
    return _first(column, _formulas(column)) if _is_text(column) else None


def first_convertible(column: pa.Array) -> str | None:
    """The first value that a spreadsheet would rewrite as a number or a date, such as 007 or MAR1."""
    if pa.types.is_integer(column.type) and max(map(abs, _extremes(column))) >= 10**11:
        column = column.cast(pa.string())
    return _first(column, _convertibles(column)) if _is_text(column) else None


def _protected(column: pa.Array, text: str) -> pa.Array:
    if text == "spreadsheet" and pa.types.is_integer(column.type) and first_convertible(column):
        column = column.cast(pa.string())
    if text == "exact" or not _is_text(column):
        return column
    column = column.cast(pa.string())
    safe = pc.if_else(_formulas(column), pc.binary_join_element_wise("'", column, ""), column)
    if text == "safe":
        return safe
    # What is convertible holds no quotation mark, so this formula is always one string constant.
    return pc.if_else(_convertibles(column), pc.binary_join_element_wise('="', column, '"', ""), safe)


def _formulas(column: pa.Array) -> pa.Array:
    return pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _SIGNED_NUMBER))


def _convertibles(column: pa.Array) -> pa.Array:
    return pc.and_not(pc.match_substring_regex(column, _CONVERTIBLE), pc.match_substring_regex(column, _KEPT_NUMBER))


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _extremes(column: pa.Array) -> list[int]:
    return [value or 0 for value in pc.min_max(column).as_py().values()]


def _first(column: pa.Array, chosen: pa.Array) -> str | None:
    found = column.filter(chosen)
    return found[0].as_py() if len(found) else None
