"""The values that flags take, and options read from a parsed command line."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import PurePath
from typing import Any, TypeVar

from dgcn.errors import UsageError
from dgcn.layout import GridShape

Options = TypeVar("Options")

MOST_PLANNED_RANKS = 65_536


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """What a flag takes. By default that is any text."""

    metavar: str | None = None
    wanted: str = ""
    """Completes the error "--flag takes ..."."""
    convert: Callable[[str], Any] = str
    """From text. It may raise ValueError, or UsageError to word the error itself."""
    accepts: Callable[[Any], bool] = lambda value: True
    """Whether a converted value is within bounds."""
    syntax: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """More keywords for argparse's `add_argument`."""

    def __call__(self, given: Any) -> Any:
        """One value, converted and checked, whether it was typed, read from a file or passed in Python."""
        if isinstance(given, bool) or not isinstance(given, str | Real | PurePath | GridShape):
            raise argparse.ArgumentTypeError(f"takes {self.wanted or 'one number or text'}, not {given!r}")
        try:
            if self.accepts(value := self.convert(str(given))):
                return value
        except UsageError as error:
            raise argparse.ArgumentTypeError(f"takes {self.wanted}: {error}") from None
        except (ValueError, argparse.ArgumentTypeError):
            pass
        raise argparse.ArgumentTypeError(f"takes {self.wanted}, not {given!r}")

    def many(self, **syntax: Any) -> Value:
        """A list of one or more."""
        return dataclasses.replace(self, syntax={"nargs": "+", **syntax})


def at_least(lowest: float, metavar: str = "N", *, below: float = math.inf) -> Value:
    """An integer or a float, as `lowest` is."""
    wanted = f"a {'whole' if isinstance(lowest, int) else 'finite'} number of at least {lowest:g}"
    wanted += f" and below {below:g}" if below < math.inf else ""
    return Value(metavar, wanted, type(lowest), lambda value: lowest <= value < below)


def one_of(*choices: Any) -> Value:
    wanted = f"one of {', '.join(map(str, choices))}"
    return Value(None, wanted, type(choices[0]), choices.__contains__, {"choices": choices})


SWITCH = Value(syntax={"action": "store_true"})
"""`--name` alone."""
ON_OFF = Value(syntax={"action": argparse.BooleanOptionalAction})
"""`--name` or `--no-name`."""
COUNT, POSITIVE = at_least(0), at_least(1)
GRID = Value("RxC", "auto or a grid", lambda text: text if text == "auto" else str(GridShape.parse(text)))
PLANNED_RANKS = f"1 to {MOST_PLANNED_RANKS:,} ranks"
PLANNED_GRID = Value("RxC", f"a grid of {PLANNED_RANKS}", GridShape.parse, lambda grid: grid.size <= MOST_PLANNED_RANKS)
"""A grid that the cost model is asked about."""


def options_from(kind: type[Options], flags: argparse.Namespace | Mapping[str, Any]) -> Options:
    """The dataclass `kind`, with each field from the flag of the same name. One without a flag keeps its default."""
    fields: Any = dataclasses.fields
    values = vars(flags) if isinstance(flags, argparse.Namespace) else flags
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
