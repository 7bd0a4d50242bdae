"""`--config FILE`: flags as JSON or TOML, checked as if they had been typed."""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from dgcn.config.settings import checked_settings
from dgcn.errors import DataError, UsageError


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return checked_settings(_read_table(path))
    except UsageError as error:
        raise DataError(f"{path}: {error}") from None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if path.suffix.lower() != ".toml":
            table = json.loads(text, object_pairs_hook=_without_repeats)
        elif sys.version_info >= (3, 11):
            table = importlib.import_module("tomllib").loads(text)
        else:
            raise ValueError("TOML needs Python 3.11; use JSON")
    except OSError as error:
        raise DataError(f"cannot read the configuration {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a JSON or .toml configuration: {error}") from None
    if not isinstance(table, dict):
        raise DataError(f'{path} must hold settings by name, such as {{"hidden": 16}}')
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is set twice")
        table[key] = value
    return table
