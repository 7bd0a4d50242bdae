"""The flags that bear on one file, and the questions that only a flag can answer."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from dgcn._util.flags import spelled
from dgcn.errors import DataError
from dgcn.partition.files import encoding_of, text_blocks
from dgcn.partition.raw import Context
from dgcn.partition.request import TABLES, parse_delimiter, split_scope
from dgcn.partition.tables import words

_COLUMN_FLAGS = tuple(f"{role}_column" for role in ("source", "target", "weight", "time", "id", "label", "split"))


@dataclass(frozen=True)
class FileFlags:
    """What is said of this file by name outranks what is said of its role, and that what is said of all files."""

    context: Context
    role: str
    """One of `TABLES`."""
    name: str

    def get(self, flag: str, *, only_scoped: bool = False) -> str | None:
        """The value of a flag that can be given per file. Asking for it counts as a use."""
        chosen = self._best(flag, least_rank=2 if only_scoped else 1)
        self.context.used.update(f"{flag} {item}" for item in chosen)
        return next(reversed(chosen.values()), None)

    def peek(self, flag: str) -> str | None:
        """As `get`, for a reader that may not heed it."""
        return next(reversed(self._best(flag, least_rank=1).values()), None)

    def _best(self, flag: str, least_rank: int) -> dict[str, str]:
        items = {item: self._scoped(item) for item in self.context.request.items(flag)}
        best = max([least_rank, *(self._rank(scope) for scope, _ in items.values())])
        return {item: value for item, (scope, value) in items.items() if self._rank(scope) == best}

    def header(self, *, typed: bool = False) -> bool | None:
        """A `typed` format always names its columns, so --no-header is of no use to it."""
        flags = ("header",) if typed else ("header", "no_header")
        listed = [(flag, word) for flag in flags for word in (getattr(self.context.request, flag) or "").split(",")]
        said = {(flag, word): rank for flag, word in listed if word and (rank := self._rank(word))}
        self.context.used.update(f"{flag} {word}" for flag, word in said)
        return max(said, key=said.__getitem__)[0] == "header" if said else None

    def delimiter(self) -> str | None:
        return parse_delimiter(text) if (text := self.get("delimiter")) else None

    def comment(self) -> str | None:
        """The pattern of the start of a comment line."""
        if (marks := self.get("comment")) is None:
            return None
        return "(?!)" if marks == "none" else rf"[ \t]*(?:{'|'.join(map(re.escape, filter(None, marks.split(','))))})"

    def text_blocks(self, path: Path, size: int, *, quotes: bool = False) -> Iterator[bytes]:
        """Format 1 made no-break spaces plain ones."""
        blocks = text_blocks(path, size, quotes=quotes, encoding=self.get("encoding"), infer=self._encoding_of)
        return (re.sub(b"\xc2\xa0|\xe2\x80\xaf", b" ", block) for block in blocks) if self.legacy else blocks

    def _encoding_of(self, path: Path) -> str:
        if (encoding := encoding_of(path, "cp1252" if self.legacy else None)) not in ("utf-8", "utf-16", "utf-32"):
            flag = self.spell("encoding", "NAME")
            self.context.warn(f"{path} is not UTF-8 and was read as {encoding}; if it is not, say {flag}")
        return encoding

    def is_column_name(self, cell: str) -> bool:
        """A usual one, or one that a flag gives."""
        return words.is_column_name(cell) or (self.gives(cell) and words.is_word(cell))

    @functools.cached_property
    def _given_names(self) -> set[str]:
        flags = (*_COLUMN_FLAGS, "feature_columns", "categorical")
        items = [self._scoped(item)[1] for flag in flags for item in self.context.request.items(flag)]
        return {name.lower() for item in items for name in item.split(",")}

    def gives(self, name: str) -> bool:
        """Whether a flag chooses a column by this name."""
        return name.lower() in self._given_names

    @property
    def scope(self) -> str:
        """How a flag names this file."""
        return self.name if self.role == "edges" and len(self.context.request.edge_lists) > 1 else self.role

    @property
    def legacy(self) -> bool:
        """A run of format 1 is reopening its graph, which must come out as it did then."""
        return self.context.request.legacy

    def spell(self, flag: str, value: str) -> str:
        return f"{spelled(flag)} {self.scope}={value}"

    def either(self, flag: str, first: str, second: str) -> str:
        """The two answers to a question."""
        return f"{self.spell(flag, first)} or {self.spell(flag, second)}"

    def ask(self, question: str) -> None:
        """Refuses, unless `legacy`. The caller then goes on as that release did."""
        if not self.legacy:
            raise DataError(question)

    def ask_about_header(self, row: Sequence[str], evidence: str) -> None:
        self.ask(
            f"{self.name}: the first row ({', '.join(row)[:60]}) may be column names or data: {evidence}; say --header"
            f" {self.scope} or --no-header {self.scope}, and --skip-lines if it is a title"
        )

    def _scoped(self, item: str) -> tuple[str, str]:
        scope, value = split_scope(item)
        known = scope in TABLES or (scope and any(_names(scope, path) for path in self.context.request.paths))
        return (scope, value) if known else ("all", item)

    def _rank(self, scope: str) -> int:
        if scope in ("all", *TABLES):
            return {"all": 1, self.role: 2}.get(scope, 0)
        return 3 * _names(scope, self.name)


def shared_edge_columns(context: Context) -> list[str | None]:
    """The source, target, weight and any time column that hold for every list of edges, and so for a new graph's."""
    files = [FileFlags(context, "edges", name) for name in context.request.edge_lists or [context.request.name]]
    said = [{file.peek(flag) for file in files} for flag in _COLUMN_FLAGS[: 3 + bool(context.request.time_column)]]
    return [values.pop() if len(values) == 1 else None for values in said]


def _names(scope: str, path: str) -> bool:
    """By the end of the path, since a run keeps its paths absolute."""
    end = tuple(part for part in PurePath(os.path.expanduser(scope)).parts if part != "..")
    return bool(end) and PurePath(os.path.abspath(os.path.expanduser(path))).parts[-len(end) :] == end
