"""`dgcn partition --dry-run`: how each file will be read, from its first rows alone."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dgcn._util.units import first_few
from dgcn.partition.ids import VertexIds, spell
from dgcn.partition.labels import ROLE_NAMES
from dgcn.partition.raw import Context, Features, Labels, RawGraph
from dgcn.partition.readers import open_edges
from dgcn.partition.readers.edge_lists import EdgeList
from dgcn.partition.readers.held_out import open_held_out
from dgcn.partition.readers.loose import open_loose_files
from dgcn.partition.request import GraphRequest
from dgcn.partition.spill import Workspace
from dgcn.partition.tables.table import GLANCED_ROWS

_MEMORY = 8 << 20
_SHOWN_ROWS, _SHOWN_VALUES = 3, 6

Lines = Iterator[tuple[str, str]]


def preview(request: GraphRequest) -> Lines:
    """Titles and their text. What needs whole files, such as matching their ids, is not checked."""
    with tempfile.TemporaryDirectory() as folder, Workspace(Path(folder), _MEMORY) as workspace:
        context = Context(request, workspace, glance=True)
        sources = [open_edges(text, context) for text in request.edge_lists or [request.name]]
        if request.task == "link" and request.splits:
            sources += open_held_out(request.splits, context).values()
            context.request = replace(context.request, splits=None)
        files = vars(open_loose_files(context))
        doubts = [doubt for source in sources if isinstance(source, EdgeList) for doubt in source.doubts]
        for source in sources:
            yield from _edges(source)
        for role, file in files.items():
            if file is not None:
                ids = VertexIds(range(file.rows)) if file.keys is None else VertexIds.among([file.keys])
                rows = np.arange(min(file.rows, GLANCED_ROWS)) if file.keys is None else ids.find(file.keys)
                word = "row" if file.keys is None else "vertex"
                yield from _vertices(role, file.name, file.place(ids, rows), ids, rows, word)
                doubts += [file.doubt] if file.doubt else []
            elif isinstance(graph := sources[0], RawGraph):
                rows = np.arange(min(len(graph.ids), _SHOWN_ROWS))
                yield from _vertices(role, request.name, getattr(graph, role), graph.ids, rows, "vertex")
    for name in dict.fromkeys(doubt.table.name for doubt in doubts):
        context.note(f"the first row of {name} may be a header; unless the other ids prove it data, you will be asked")
    yield from (("note", note) for note in context.notes)
    yield from (("warning", warning) for warning in context.warnings)


def _edges(source: EdgeList | RawGraph) -> Lines:
    chunk: Any
    if isinstance(source, EdgeList):
        yield "edges", source.name
        chunk = next(source.chunks(), None)
        count = len(chunk.ends) // 2 if chunk else 0
        ends = [(spell(chunk.ends, row), spell(chunk.ends, count + row)) for row in range(min(count, _SHOWN_ROWS))]
    else:
        yield "edges", f"{source.edges.name}, with {len(source.ids):,} vertices"
        chunk = next(source.edges.chunks(), None)
        pairs = zip(chunk.sources[:_SHOWN_ROWS], chunk.destinations, strict=False) if chunk else ()
        ends = [(source.ids.spell(start), source.ids.spell(end)) for start, end in pairs]
    for row, (start, end) in enumerate(ends):
        yield "", f"from {start} to {end}" + ("" if chunk.weights is None else f", weight {chunk.weights[row]:g}")


def _vertices(role: str, name: str, part: Any, ids: VertexIds, rows: np.ndarray, word: str) -> Lines:
    """`rows` are positions among `ids`, in the file's order."""
    part, rows = part(np.ones(len(ids), bool)) if callable(part) else part, rows[:_SHOWN_ROWS]
    if part is None:
        return
    if isinstance(part, Features):
        yield role, f"{name}, {part.width:,} wide" + (f": {_some(part.columns)}" if part.columns else "")
        rows, block = next(part.blocks(), (rows[:0], np.empty((0, 0))))
        texts = [_numbers(values) for values in block[:_SHOWN_ROWS]]
    elif isinstance(part, Labels):
        yield role, name
        texts = [_label(part, part.values[row]) for row in rows]
    else:
        yield role, name
        texts = [_some([ROLE_NAMES.get(code, "none") for code in part[row].tolist()]) for row in rows]
    for row, text in zip(rows, texts, strict=False):
        yield "", f"{word} {ids.spell(row)}: {text}"


def _label(labels: Labels, value: np.ndarray) -> str:
    if labels.names is None:
        return _numbers(value)
    if value.ndim == 0:
        return repr(labels.names[int(value)]) if value >= 0 else "missing"
    return _some([f"{name}={number:g}" for name, number in zip(labels.names, value.tolist(), strict=True) if number])


def _numbers(values: np.ndarray) -> str:
    return _some([f"{number:g}" for number in np.ravel(values)[: _SHOWN_VALUES + 1].tolist()])


def _some(items: list[str]) -> str:
    return first_few(items, _SHOWN_VALUES)
