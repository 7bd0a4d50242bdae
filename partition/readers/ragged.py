"""Text whose lines are an id and any number of items: adjacency lists, lists of labels and word2vec's vectors."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.entries import offsets_of
from dgcn.partition.files import estimate_lines
from dgcn.partition.ids import joined
from dgcn.partition.readers.edge_lists import EdgeList, ListedEdges
from dgcn.partition.tables import cells as parse
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import SAMPLE_ROWS, Cells, Table

_COMMENT = r"#|%|//"
_OPENING_LINES = 200


def opening_lines(path: Path, flags: FileFlags) -> list[str]:
    return next(flags.text_blocks(path, 1 << 18), b"").decode().split("\n", _OPENING_LINES)[:-1]


def numbered_lines(path: Path, flags: FileFlags, skipped: int) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """The lines that are not blank, trimmed, and their numbers from 1."""
    first, size = 1, max(flags.context.workspace.block_bytes // 8, 1 << 12)
    for block in itertools.islice(flags.text_blocks(path, size), 1 if flags.context.glance else None):
        lines = pc.ascii_trim_whitespace(pa.array(block.split(b"\n")[:-1]).cast(pa.string()))
        numbers, first = first + np.arange(len(lines)), first + len(lines)
        if (kept := (numbers > skipped) & (pc.binary_length(lines).to_numpy() > 0)).any():
            yield numbers[kept], lines.filter(pa.array(kept))


def uncommented_lines(
    path: Path, flags: FileFlags, skipped: int, numeric: bool
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Unless the ids are `numeric`, a line such as #python may be a vertex."""
    said, dropped = flags.comment(), 0
    for numbers, lines in numbered_lines(path, flags, skipped):
        comments = parse.matches(lines, f"^(?:{said or _COMMENT})") if said != "(?!)" else np.zeros(len(lines), bool)
        if not said and not numeric and (doubts := comments & ~parse.matches(lines, r"^[#%/]+(\s|$)")).any():
            line = lines[int(doubts.argmax())].as_py()
            raise DataError(
                f"{path}, line {numbers[doubts.argmax()]}: {line[:60]!r} may be a comment or a vertex; say"
                f" {flags.either('comment', repr(line[0]), 'none')}"
            )
        dropped += int(comments.sum())
        if not comments.all():
            yield numbers[~comments], lines.filter(pa.array(~comments))
    if dropped:
        flags.context.note(f"{dropped:,} comment lines of {path} were skipped")


def line_of(path: Path, numbers: np.ndarray, row: int) -> str:
    return f"{path}, line {numbers[row]}"


class Rows(NamedTuple):
    ids: Cells
    lengths: np.ndarray
    items: Cells


def _split(path: Path, numbers: np.ndarray, lines: pa.Array, separator: str | None) -> Rows:
    """`separator` is a pattern, or None for white space, which is far quicker."""
    lists = pc.ascii_split_whitespace(lines) if separator is None else pc.split_pattern_regex(lines, separator)
    words, owners = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    if not (filled := pc.binary_length(words).to_numpy() > 0).all():
        words, owners = words.filter(pa.array(filled)), owners[filled]
    is_id = np.diff(owners, prepend=-1) > 0
    ids, items = (
        Cells(words.filter(pa.array(kept)), title, functools.partial(line_of, path, numbers[owners[kept]]), "point")
        for kept, title in ((is_id, "of ids"), (~is_id, "of lists"))
    )
    return Rows(ids, np.diff(np.flatnonzero(is_id), append=len(is_id)) - 1, items)


def is_networkx_preamble(lines: list[str]) -> bool:
    """`write_adjlist` starts with its command line, the time and the graph's name."""
    return (
        len(lines) > 2
        and lines[0].startswith("#")
        and lines[1].split()[:2] == ["#", "GMT"]
        and lines[2].startswith("#")
    )


@dataclass(frozen=True)
class _Spelling:
    """How one file spells its lists."""

    path: Path
    skipped: int
    numeric: bool
    separator: str | None

    @classmethod
    def of(cls, path: Path, flags: FileFlags) -> _Spelling:
        lines, told = opening_lines(path, flags), flags.get("skip_lines")
        skipped, comment = int(told or 3 * is_networkx_preamble(lines)), flags.comment() or rf"\s*(?:{_COMMENT})"
        rows = {
            number: line.strip()
            for number, line in enumerate(lines, 1)
            if number > skipped and line.strip(" \t,;") and not re.match(comment, line)
        }
        worded = [number for number, line in rows.items() if not re.match(r'"?-?\d+"?([\s,;:|]|$)', line)]
        header, numeric = flags.header(), 2 * len(worded) < len(rows) and not flags.context.request.text_ids
        # Only above numeric ids, and with no number of their own, do words prove to be a title or a header.
        titles = itertools.takewhile(lambda number: number in worded and not re.search(r"\b\d", rows[number]), rows)
        if above := (list(titles) if numeric and header is not False else []) or list(rows)[: bool(header)]:
            flags.context.note(f"{len(above):,} lines of title or header in {path} were skipped")
            skipped = above[-1]
        if numeric and (strays := [number for number in worded if number > skipped]):
            raise DataError(
                f"{path}, line {strays[0]}: {rows[strays[0]][:60]!r} starts with no number, unlike most lines; correct"
                " it, or say --skip-lines for a title or --text-ids for a vertex"
            )
        body = [line for number, line in rows.items() if number > skipped]
        return cls(path, skipped, numeric, _separator("\n".join(body), path, flags))

    def rows(self, flags: FileFlags) -> Iterator[Rows]:
        for numbers, lines in uncommented_lines(self.path, flags, self.skipped, self.numeric):
            if (dicts := parse.matches(lines, r"\{.*\}$")).any():
                raise DataError(
                    f"{line_of(self.path, numbers, int(dicts.argmax()))} has attributes, as in NetworkX's multiline"
                    " adjacency lists, which are not read; save it with write_edgelist"
                )
            rows = _split(self.path, numbers, lines, self.separator)
            if len(rows.ids):
                yield rows._replace(ids=_unquoted(rows.ids), items=_unquoted(rows.items))


def _separator(body: str, path: Path, flags: FileFlags) -> str | None:
    if (delimiter := flags.delimiter()) is None:
        marks = [mark for mark in "\t,; " if mark in re.sub(r"(?<=[\t,;]) +| +(?=[\t,;])", "", body)]
        if re.fullmatch(r'[-\d\s,;:|"]*', body) and re.search("[,;:|\xa0]", body):
            return r"[\s,;:|\x{a0}]+"
        if len(marks) > 1 and not re.fullmatch(r"[-\d\s]*", body):
            raise DataError(
                f"{path}: {marks[0]!r} and {marks[1]!r} may each part the items or belong to a name; say"
                f" {flags.spell('delimiter', 'CHAR')}"
            )
        delimiter = marks[0] if len(marks) == 1 else " "
    return None if delimiter == " " else rf" *\x{{{ord(delimiter):x}}} *"


def _unquoted(cells: Cells) -> Cells:
    if not pc.any(pc.or_(pc.starts_with(cells.values, '"'), pc.ends_with(cells.values, '"'))).as_py():
        return cells
    if (halves := parse.matches(cells.values, '^"') != parse.matches(cells.values, '."$')).any():
        raise cells.error(int(halves.argmax()), "is part of a quoted name; choose a --delimiter that no name holds")
    return Cells(pc.utf8_trim(cells.values, '"'), cells.column, cells.where, cells.decimal)


def read_adjacency_lists(parts: list[Path], flags: FileFlags) -> EdgeList:
    """Each line is a vertex, and then the targets of its edges."""
    spellings = [_Spelling.of(part, flags) for part in parts]
    flags.context.note(f"{flags.name} was read as adjacency lists: on each line, a vertex and its neighbours")

    def chunks() -> Iterator[ListedEdges]:
        for ids, lengths, items in (rows for spelling in spellings for rows in spelling.rows(flags)):
            heads = parse.read_ids(ids)
            ends = joined([heads.take(np.repeat(np.arange(len(ids)), lengths)), parse.read_ids(items)])
            yield ListedEdges(ends, None, items.where, heads.take(np.flatnonzero(lengths == 0)))

    return EdgeList(flags.name, chunks, sum(part.stat().st_size for part in parts) // 8 + 1)


class _ListTable(Table):
    """Two columns: the ids, and each one's list."""

    has_header = has_own_ids = True

    def _start(self, parts: list[Path], flags: FileFlags, title: str) -> None:
        self.flags, self.names, self.estimated_rows = flags, ["id", title], sum(map(estimate_lines, parts))
        if (first := next(self._chunks([0, 1]), None)) is None:
            raise DataError(f"{flags.name} has no rows")
        self.sample = [cells.values[:SAMPLE_ROWS] for cells in first]

    def _rows(self) -> Iterator[Rows]:
        raise NotImplementedError

    def _values(self, items: Cells) -> pa.Array:
        return items.values

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        for ids, lengths, items in self._rows():
            lists = pa.LargeListArray.from_arrays(offsets_of(lengths), self._values(items)) if 1 in columns else None
            yield [Cells(lists, self.title(1), ids.where) if column else ids for column in columns]


class LabelListTable(_ListTable):
    def __init__(self, parts: list[Path], flags: FileFlags) -> None:
        self._spellings = [_Spelling.of(part, flags) for part in parts]
        self._start(parts, flags, "labels")
        flags.context.note(f"{flags.name} was read as lists: on each line, a vertex and its labels")

    def _rows(self) -> Iterator[Rows]:
        return (rows for spelling in self._spellings for rows in spelling.rows(self.flags))


def word2vec_sizes(line: str) -> tuple[int, int] | None:
    """The first line gives the number of vectors and their length."""
    match = re.fullmatch(r"\s*([1-9]\d{0,11})\s+([1-9]\d{0,11})\s*", line)
    return (int(match[1]), int(match[2])) if match else None


class Word2vecTable(_ListTable):
    def __init__(self, path: Path, flags: FileFlags) -> None:
        if (sizes := word2vec_sizes(next(iter(opening_lines(path, flags)), ""))) is None:
            raise DataError(f"{path}, line 1: word2vec's format starts with the number of vectors and their length")
        self._path, (self._count, self._width) = path, sizes
        self._start([path], flags, "vector")
        flags.context.note(f"{path} was read as word2vec's {self._count:,} vectors of {self._width:,} values")

    def _rows(self) -> Iterator[Rows]:
        seen = 0
        for numbers, lines in numbered_lines(self._path, self.flags, 1):
            rows = _split(self._path, numbers, lines, None)
            if (wrong := rows.lengths != self._width).any():
                row = int(wrong.argmax())
                raise DataError(
                    f"{rows.ids.where(row)} has {rows.lengths[row]:,} values after its id, where line 1 declares"
                    f" {self._width:,}; an id cannot hold spaces"
                )
            seen += len(numbers)
            yield rows
        if seen != self._count and not self.flags.context.glance:
            raise DataError(f"{self._path} declares {self._count:,} vectors in line 1 and has {seen:,}")

    def _values(self, items: Cells) -> pa.Array:
        return pa.array(parse.read_numbers(items))
