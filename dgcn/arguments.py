"""Value types for command-line flags, and options read from a parsed command line."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from dgcn.errors import UsageError
from dgcn.shape import GridShape

Options = TypeVar("Options")
Number = TypeVar("Number", int, float)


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
    try:
        return text if text == "auto" else str(GridShape.parse(text))
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def options_from(kind: type[Options], arguments: argparse.Namespace) -> Options:
    """The dataclass `kind`, with each field taken from the flag of the same name."""
    fields: Any = dataclasses.fields
    return kind(**{field.name: getattr(arguments, field.name) for field in fields(kind)})
