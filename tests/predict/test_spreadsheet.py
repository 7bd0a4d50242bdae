"""The rules that keep text as text in a CSV file."""

import csv
import io
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgcn._util.spreadsheet import csv_header, csv_rows


def cells(values, text):
    content = csv_rows(pa.table({"value": values, "other": [1] * len(values)}), text).decode()
    return [row[0] for row in csv.reader(io.StringIO(content, newline=""))]


@settings(max_examples=200)
@given(st.lists(st.text("'=+-@ \t\r\n\",;.1aé", max_size=5), min_size=1))
def test_no_cell_is_a_formula_and_the_documented_rule_undoes_the_protection(values):
    assert cells(values, "exact") == values
    safe = cells(values, "safe")
    assert all(not re.match(r"\s*[=+\-@]|[\t\r]", cell) or re.fullmatch(r"[+-]1+(\.1+)?", cell) for cell in safe)
    assert [re.sub(r"^'(?='*(\s*[-=+@]|[\t\r\n]))", "", cell) for cell in safe] == values
    for cell, safe_cell, value in zip(cells(values, "spreadsheet"), safe, values, strict=True):
        assert cell == safe_cell or (cell == f'="{value}"' and '"' not in value)


@pytest.mark.parametrize(
    "value", ["007", "1e5", "2310009E13", "1.10", "MAR1", "SEPT2", "1-2", "2024-01-02", "12:30", "5%", "TRUE", "+44123"]
)
def test_numbers_and_dates_in_disguise_are_protected_on_request(value):
    assert cells([value], "safe") == [value]
    assert cells([value], "spreadsheet") == [f'="{value}"']


def test_ordinary_values_are_left_alone():
    values = ["alice", "user-17", "P53", "42", "-1", "'t Hooft", "a=b", "may"]
    assert cells(values, "spreadsheet") == values
    assert cells([-5, 12], "spreadsheet") == ["-5", "12"]
    assert cells([-0.25], "spreadsheet") == ["-0.25"]


def test_long_integers_keep_their_digits_on_request():
    assert cells([3, 2**62], "safe") == ["3", str(2**62)]
    assert cells([3, 2**62], "spreadsheet") == ["3", f'="{2**62}"']


def test_headers_follow_the_same_rules():
    assert csv_header(["id", "=x", "a,b", "c\rd"]) == b'id,\'=x,"a,b","c\rd"\n'
    assert csv_header(["id"], "spreadsheet") == b"\xef\xbb\xbfid\n"
