"""Lines of delimited text, in the spelling that Arrow and Python's csv module parse."""

from __future__ import annotations

import csv
import re

QUOTED = r'"[^"]*"'


def regularised(text: str, delimiter: str) -> str:
    """Spellings that Arrow's reader does not know, rewritten without moving any line."""
    if delimiter == " ":
        text = text.replace("\t", " ")
    mark = re.escape(delimiter)
    has_quotes = '"' in text  # One character is far quicker to search for than two.
    if has_quotes and '="' in text:
        text = re.sub(rf'(^|{mark})=(?=")', r"\1", text, flags=re.MULTILINE)  # Excel's ="007".
    if has_quotes and ' "' in text and delimiter != " ":
        text = re.sub(rf'({QUOTED})|(^|{mark}) +(?=")', r"\1\2", text, flags=re.MULTILINE)
    if "[" in text or "{" in text:
        bare_list = rf'({QUOTED})|(?:^|(?<={mark})) *(\[[^]"\n]*]|{{[^}}"\n]*}})'
        text = re.sub(bare_list, lambda match: match[1] or f'"{match[2]}"', text, flags=re.MULTILINE)
    if delimiter == " ":
        if "  " in text:
            text = re.sub(f"({QUOTED})|( ) +", r"\1\2", text) if has_quotes else re.sub("  +", " ", text)
        text = text.replace("\n ", "\n").replace(" \n", "\n").lstrip(" ")
    return text


def split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row's first line, from 0, and its cells. For samples and messages; Arrow reads the data."""
    csv.field_size_limit(1 << 30)
    reader, line, rows = csv.reader((f"{line}\n" for line in text.split("\n")[:-1]), delimiter=delimiter), 0, []
    for cells in reader:
        if cells:
            rows.append((line, [cell.strip() for cell in cells]))
        line = reader.line_num
    return rows
