"""`--config FILE`: flags as JSON or TOML, checked as if they had been typed."""

from __future__ import annotations

import argparse
import difflib
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from dgcn.errors import DataError


def read_defaults(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    actions = {action.dest: action for action in reversed(parser._actions) if action.default is not argparse.SUPPRESS}
    del actions["config"]
    defaults = {}
    for key, value in _read_table(path).items():
        setting = key.lstrip("-").replace("-", "_")
        if setting not in actions:
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(setting, actions, 1))
            raise DataError(f"{path}: there is no setting {key!r}{hint}")
        if setting in defaults:
            raise DataError(f"{path}: {setting!r} is set twice")
        try:
            defaults[setting] = _checked(actions[setting], value)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise DataError(f"{path}: {key} {error}") from None
    return defaults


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


def _checked(action: argparse.Action, value: Any) -> Any:
    if value is None or (type(value) is type(action.default) and value == action.default):
        return action.default
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"is true or false, not {value!r}")
        return value
    if action.nargs in ("+", "*"):
        return [_converted(action, item) for item in (value if isinstance(value, list) else [value])]
    return _converted(action, value)


def _converted(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"takes one number or text, not {value!r}")
    try:
        converted = action.type(str(value)) if callable(action.type) else str(value)
    except ValueError:
        raise ValueError(f"takes a {'whole ' * (action.type is int)}number, not {value!r}") from None
    if action.choices is not None and converted not in action.choices:
        raise ValueError(f"is one of {', '.join(map(str, action.choices))}, not {value!r}")
    return converted
