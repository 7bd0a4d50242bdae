"""Each flag is declared once, as a dataclass field. Parsers, checks and lists of flags are derived from the fields.

    @dataclass(frozen=True)
    class ModelOptions(Settings):
        layers: int = flag(2, "depth", at_least(1), Tag.ARCHITECTURE, group="model")

This gives `--layers N` and its help, the key "layers" in a `--config` file, and the same error for `--layers 0`,
`{"layers": 0}` and `ModelOptions(layers=0)`. The tag makes `--resume` and `--init-from` refuse another depth.
"""

from __future__ import annotations

import enum
from argparse import ArgumentError, ArgumentParser, ArgumentTypeError
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from typing import Any

from dgcn._util.arguments import ON_OFF, SWITCH, Value
from dgcn.errors import UsageError


class Tag(enum.Flag):
    """How runs treat a flag.

    With no tag, it is stored with the run, must be equal on all ranks, and tells runs apart in a report. A resumed run
    inherits it, and warns if a flag of the model, the updates, the products or the loop has changed.
    """

    NONE = 0
    ARCHITECTURE = enum.auto()
    """Gives trained weights their meaning, so `--resume` and `--init-from` refuse another value."""
    TRAINING = enum.auto()
    """Is a flag of some models only, yet no part of their architecture."""
    IDENTITY = enum.auto()
    """`--resume` refuses another value."""
    FREE = enum.auto()
    """Leaves alone what is learned, so a resumed run may change it without a warning."""
    PER_JOB = enum.auto()
    """A resumed run does not inherit it."""
    ONE_OFF = enum.auto()
    """Is left out of the run's config.json, and out of reports."""
    PER_RANK = enum.auto()
    """May differ between ranks."""
    NO_VARIANT = enum.auto()
    """A report shows runs that differ in it as one variant."""
    PATH = enum.auto()
    """Says where the graph lies. Ranks and reports compare the graph itself instead."""
    SAME_GRAPH = enum.auto()
    """Finds or stores a graph without changing it."""
    STATIONARY = enum.auto()
    """The classic schedule supports only the default."""
    COST = enum.auto()
    """`dgcn plan` takes it, besides all of the model's flags."""


@dataclass(frozen=True)
class Flag:
    """One declaration. `flag` describes the first four fields."""

    default: Any
    help: str
    takes: Value
    tags: Tag
    group: str = ""
    """Starts a section of `--help`, which the later fields continue. A second line describes the section."""
    models: tuple[str, ...] = ()
    """For a flag of the model: it belongs to the architecture of these, and the others refuse it."""
    excludes: str | None = None
    """For a flag of the graph: the one that cannot be given with it."""
    needs: str | None = None
    """For a flag of the graph: what the files must hold, or else it would change nothing and is refused."""

    def checked(self, value: Any, name: str) -> Any:
        """`value` as the field holds it. None stands for the default, and `name` begins the UsageError."""
        if value is None and self.default is not MISSING:
            return self.default
        if self.takes in (SWITCH, ON_OFF):
            if not isinstance(value, bool):
                raise UsageError(f"{name} is true or false, not {value!r}")
            return value
        try:
            if self.takes.syntax.get("nargs") == "+" or self.takes.syntax.get("action") == "append":
                return [self.takes(item) for item in (value if isinstance(value, list | tuple) else [value])]
            return self.takes(value)
        except ArgumentTypeError as error:
            raise UsageError(f"{name} {error}") from None


def flag(default: Any, help: str, takes: Value = SWITCH, tags: Tag = Tag.NONE, **more: Any) -> Any:
    """A dataclass field that is also the flag of the same name.

    Args:
        default: `dataclasses.MISSING` makes the flag required.
        help: the default is added in parentheses, unless the text ends with its own.
        takes: the type and bounds of the value.
        tags: any number, joined with `|`.
        more: the other fields of `Flag`.
    """
    return field(default=default, metadata={"flag": Flag(default, help, takes, tags, **more)})


class Settings:
    """The base of a frozen dataclass of flags. Building one converts and checks each value as if it had been typed."""

    def __post_init__(self) -> None:
        for name, declaration in declared(type(self)).items():
            object.__setattr__(self, name, declaration.checked(getattr(self, name), spelled(name)))


def declared(*kinds: Any, tagged: Tag | None = None) -> dict[str, Flag]:
    """The flags of these dataclasses by name, or only those with any of the tags in `tagged`."""
    flags, group = {}, ""
    for member in (member for kind in kinds for member in fields(kind)):
        group = member.metadata["flag"].group or group
        flags[member.name] = replace(member.metadata["flag"], group=group)
    return {name: each for name, each in flags.items() if tagged is None or each.tags & tagged}


def rival_pairs(kind: type) -> list[tuple[str, str]]:
    """The flags of a dataclass that exclude each other."""
    return [(name, each.excludes) for name, each in declared(kind).items() if each.excludes]


def rivals(kind: type, names: Collection[str]) -> set[str]:
    """The flags of a dataclass that exclude any of `names`."""
    return {other for pair in rival_pairs(kind) for name, other in (pair, pair[::-1]) if name in names}


def spelled(name: str) -> str:
    """A field's name as it is typed."""
    return f"--{name.replace('_', '-')}"


def command_parser(
    kind: type[ArgumentParser], name: str, usage: str, about: str, flags: dict[str, Flag]
) -> ArgumentParser:
    """The parser of `dgcn NAME`. A flag may not be abbreviated, since a new flag could then break a script."""
    parser = kind(f"dgcn {name}", f"%(prog)s {usage}", about, allow_abbrev=False)
    add_flags(parser, flags)
    return parser


def add_flags(parser: ArgumentParser, flags: dict[str, Flag]) -> None:
    """Give `parser` these flags, each in its section."""
    titles = dict.fromkeys(each.group for each in flags.values())
    groups = {title: parser.add_argument_group(*title.splitlines()) for title in titles}
    for name, each in flags.items():
        options = {"required": True} if each.default is MISSING else {"default": each.default}
        if each.takes not in (SWITCH, ON_OFF):
            options |= {"type": partial(_parsed, name, each.takes), "metavar": each.takes.metavar}
        groups[each.group].add_argument(spelled(name), help=_help(each), **options, **each.takes.syntax)


def _parsed(name: str, takes: Value, text: str) -> Any:
    try:
        return takes(text)
    except ArgumentTypeError as error:  # Worded as for a file or a keyword, without argparse's prefix.
        raise ArgumentError(None, f"{spelled(name)} {error}") from None


def _help(each: Flag) -> str:
    text = f"{', '.join(each.models)}: {each.help}" if each.models else each.help
    if each.default in (None, MISSING) or each.takes is SWITCH or text.endswith(")"):
        return text
    return f"{text} ({('on' if each.default else 'off') if each.takes is ON_OFF else each.default})"
