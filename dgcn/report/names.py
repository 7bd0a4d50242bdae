"""Names for a page that may be passed on: they say nothing of where files lie, and differ where the things do."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from dgcn._util.units import printable

Thing = TypeVar("Thing", bound=Hashable)

_SPECS = ("reducer", "model")


def distinct(named: Iterable[tuple[Thing, str]]) -> dict[Thing, str]:
    """Each thing's first name, with a number after it if another thing has that name."""
    names: dict[Thing, str] = {}
    for thing, name in named:
        if thing not in names:
            choices = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
            names[thing] = next(choice for choice in choices if choice not in names.values())
    return names


def folder_names(folders: Sequence[PurePath]) -> list[str]:
    """Each folder's own name, after only as many of its parents as tell it from the others."""

    def name(parts: tuple[str, ...]) -> str:
        others = [folder.parts for folder in folders if folder.parts != parts]
        length = 1
        while length < len(parts) - 1 and any(other[-length:] == parts[-length:] for other in others):
            length += 1
        return printable("/".join(parts[-length:]))

    return [name(folder.parts) for folder in folders]


def file_names(paths: Any) -> str:
    """Of one path or a list of them."""
    return " + ".join(PurePath(str(path)).name for path in (paths if isinstance(paths, list) else [paths]))


def shown_setting(name: str, value: Any) -> str:
    if not isinstance(value, str):
        return "default" if value is None else json.dumps(value)
    return printable(file_names(value) if name == "init_from" else _short_spec(value) if name in _SPECS else value)


def _short_spec(spec: str) -> str:
    """Without the folders of a user's file, or of any file among its options."""
    head, colon, options = spec.partition(":")
    head = file_names(head) if head.strip().endswith(".py") else head
    return head + colon + re.sub(r"(?<==)\s*[~/][^,]*", lambda path: file_names(path[0]), options)
