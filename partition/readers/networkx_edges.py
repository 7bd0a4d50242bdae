"""What NetworkX's `write_edgelist` writes: on each line two ends, and their attributes as a Python dict."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dgcn.errors import DataError
from dgcn.partition.files import estimate_lines
from dgcn.partition.readers.ragged import line_of, opening_lines, uncommented_lines
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import SAMPLE_ROWS, Cells, Table

_LINE = r"([^{]+?)([ \t,;|])\{(?:['0-9].*)?\}"


def _first_edge(lines: list[str]) -> re.Match[str] | None:
    first = next((line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    return re.fullmatch(_LINE, first)


def has_attribute_dicts(lines: list[str]) -> bool:
    """More than two cells before the dict make a table, unless they are the halves of tuples."""
    return (edge := _first_edge(lines)) is not None and (edge[1].count(edge[2]) == 1 or edge[1].startswith("("))


class NetworkxTable(Table):
    """Streamed, where `read_edgelist` would hold the graph, merge repeats, and fail at NumPy's np.float64(0.5)."""

    has_header = True

    def __init__(self, parts: list[Path], flags: FileFlags) -> None:
        opening = opening_lines(parts[0], flags)
        edge = _first_edge(opening)
        self.flags, self._parts, self.estimated_rows = flags, parts, sum(map(estimate_lines, parts))
        self._delimiter = flags.delimiter() or (edge[2] if edge else " ")
        self._numeric = all(re.match(r"\s*(-?\d|#|$)", line) for line in opening) and edge is not None
        self.names = ["source", "target"]
        if (first := next(self._lines(), None)) is None:
            raise DataError(f"{flags.name} has no edges")
        found = [name for attributes in _parsed(first[2])[0] for name in attributes]
        weight = flags.peek("weight_column")
        self.names += dict.fromkeys([*found, *([weight] if weight and not found else [])])
        self.sample = [cells.values[:SAMPLE_ROWS] for cells in next(self._chunks(range(len(self.names))))]
        flags.context.note(f"{flags.name} was read as a NetworkX edge list")

    def _lines(self) -> Iterator[list[Cells]]:
        """The sources, the targets and the dicts."""
        mark = rf"\x{{{ord(self._delimiter):x}}}"
        pattern = rf"^(?P<u>[^{mark}]+){mark} *(?P<v>[^{mark}]+?)(?:{mark} *(?P<dict>\{{.*\}}))?$"
        for part in self._parts:
            for numbers, lines in uncommented_lines(part, self.flags, 0, self._numeric):
                where, fields = functools.partial(line_of, part, numbers), pc.extract_regex(lines, pattern)
                if fields.null_count:
                    row = pc.index(fields.is_null(), True).as_py()
                    raise DataError(
                        f"{where(row)}: {lines[row].as_py()[:60]!r} is not two ids and a dict, as in a NetworkX edge"
                        f" list; if ids hold {self._delimiter!r}, write the list with another delimiter"
                    )
                titles = ("'source'", "'target'", "of attributes")
                yield [Cells(values, title, where) for values, title in zip(fields.flatten(), titles, strict=True)]

    def _chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        for *ends, dicts in self._lines():
            if len(self.names) == 2 and pc.max(pc.binary_length(dicts.values)).as_py() > len("{}"):
                self.flags.context.note(f"the attributes in {self.name} were ignored; see --weight-column")
            distinct, codes = _parsed(dicts) if max(columns) > 1 else ([], None)
            wanted = {column: [row.get(self.names[column]) for row in distinct] for column in columns if column > 1}
            yield [
                ends[column]
                if column < 2
                else Cells(pa.array(wanted[column], pa.string()).take(codes), self.title(column), dicts.where, "point")
                for column in columns
            ]


def _parsed(dicts: Cells) -> tuple[list[dict[str, str]], pa.Array]:
    """The distinct dicts with their values as text, and each row's place among them. Nothing is evaluated."""
    coded, distinct = pc.dictionary_encode(dicts.values), []
    for text in coded.dictionary.to_pylist():
        try:
            tree = ast.parse(text or "{}", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            tree = None
        if not isinstance(tree, ast.Dict):
            raise dicts.error(pc.index(dicts.values, text).as_py(), "is not a Python dict")
        distinct.append({_text(key): _text(value) for key, value in zip(tree.keys, tree.values, strict=True) if key})
    return distinct, coded.indices


def _text(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and len(node.args) == 1 and ast.unparse(node.func).startswith("np."):
        node = node.args[0]
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
