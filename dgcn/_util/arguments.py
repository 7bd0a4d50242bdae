"""Value types for command-line flags, and options read from a parsed command line."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dgcn.errors import UsageError
from dgcn.layout import GridShape

Options = TypeVar("Options")
Number = TypeVar("Number", int, float)

MOST_PLANNED_RANKS = 65_536


def at_least(lowest: Number, below: float = math.inf) -> Callable[[str], Number]:
    """A flag that takes an integer or a float, as `lowest` is."""
    kind = type(lowest)

    def convert(text: str) -> Number:
        try:
            value = kind(text)
            if lowest <= value < below:
                return value
        except ValueError:
            pass
        limits = f"of at least {lowest:g}" + (f" and below {below:g}" if below < math.inf else "")
        raise argparse.ArgumentTypeError(f"takes a {'whole ' if kind is int else ''}number {limits}, not {text!r}")

    return convert


def grid_or_auto(text: str) -> str:
    return text if text == "auto" else str(_grid(text))


def planned_grid(text: str) -> GridShape:
    """A grid that the cost model is asked about."""
    shape = _grid(text)
    planned_ranks(shape.size)
    return shape


def planned_ranks(count: int) -> int:
    if not 1 <= count <= MOST_PLANNED_RANKS:
        raise argparse.ArgumentTypeError(f"takes 1 to {MOST_PLANNED_RANKS:,} ranks, not {count:,}")
    return count


def _grid(text: str) -> GridShape:
    try:
        return GridShape.parse(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def options_from(kind: type[Options], flags: argparse.Namespace | Mapping[str, Any]) -> Options:
    """The dataclass `kind`, with each field from the flag of the same name. One without a flag keeps its default."""
    fields: Any = dataclasses.fields
    values = vars(flags) if isinstance(flags, argparse.Namespace) else flags
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
