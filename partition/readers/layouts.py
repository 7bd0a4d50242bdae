"""Which layout a file of text has: the one that its flag says or that it proves, and otherwise a table."""

from __future__ import annotations

import re
from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.files import estimate_lines, first_bytes, kind_of
from dgcn.partition.raw import Context
from dgcn.partition.readers.class_maps import ClassMapTable, is_class_map
from dgcn.partition.readers.documents import open_document
from dgcn.partition.readers.edge_lists import EdgeList
from dgcn.partition.readers.networkx_edges import NetworkxTable, has_attribute_dicts
from dgcn.partition.readers.ragged import (
    LabelListTable,
    Word2vecTable,
    is_networkx_preamble,
    opening_lines,
    read_adjacency_lists,
    word2vec_sizes,
)
from dgcn.partition.tables import open_table
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import Table


def open_edge_layout(name: str, parts: list[Path], context: Context) -> Table | EdgeList:
    flags, filled = FileFlags(context, "edges", name), [part for part in parts if part.stat().st_size]
    layout = flags.get("edge_layout") or (_proved_edge_layout(filled[0], flags) if filled else None)
    if filled and layout == "adjlist":
        return read_adjacency_lists(filled, flags)
    if filled and layout == "networkx":
        return NetworkxTable(filled, flags)
    may_be_document = layout in ("graphml", "node-link") or (layout == "json" and len(parts) == 1)
    if layout and may_be_document and (document := open_document(_only(parts, name, layout), layout, flags)):
        return document.edge_table(flags)
    return open_table(name, parts, "edges", context)


def _proved_edge_layout(path: Path, flags: FileFlags) -> str | None:
    if flags.legacy:
        return None
    if (kind := kind_of(path)) != "text":
        return kind
    lines = opening_lines(path, flags)
    if ".adjlist" in path.suffixes or is_networkx_preamble(lines):
        return "adjlist"
    return "networkx" if has_attribute_dicts(lines) else None


def open_vertex_layout(name: str, parts: list[Path], role: str, context: Context) -> Table:
    flags = FileFlags(context, role, name)
    layout = None if role == "splits" else flags.get(f"{role.removesuffix('s')}_layout")
    if layout == "lists":
        return LabelListTable(parts, flags)
    if layout == "word2vec":
        return Word2vecTable(_only(parts, name, layout), flags)
    if layout is None and len(parts) == 1 and not flags.legacy:
        if document := context.documents.get(parts[0]):
            return document.vertex_table(flags)
        kind = kind_of(parts[0])
        if kind in ("graphml", "json") and (document := open_document(parts[0], kind, flags)):
            return document.vertex_table(flags)
        if kind == "json" and role == "labels" and is_class_map(parts[0]):
            return ClassMapTable(parts[0], flags)
        if kind == "text" and role == "features" and _is_word2vec(parts[0], flags):
            return Word2vecTable(parts[0], flags)
    table = open_table(name, parts, role, context)
    if role == "labels" and layout is None and len(table.names) == 1 and not table.typed:
        _ask_if_lines_start_with_ids(table)
    return table


def _ask_if_lines_start_with_ids(table: Table) -> None:
    """Lines of very different lengths pass for one column."""
    lines = [line.split() for line in table.sample[0].drop_null().to_pylist() if line.strip() and line[0] != "["]
    if len({words[0] for words in lines}) == len(lines) > 3 and max(map(len, lines)) > 1:
        choices = table.flags.either("label_layout", "lists", "table")
        table.flags.ask(f"{table.name}: each line may start with a vertex or a label; say {choices}")


def _is_word2vec(path: Path, flags: FileFlags) -> bool:
    if re.match(rb"\d+ \d+\n[^\n ]+ (?s:.*)[\x01-\x08\x0e-\x19]", first_bytes(path)):
        raise DataError(f"{path} is in word2vec's binary format; save it as text, in gensim with binary=False")
    lines = [line for line in opening_lines(path, flags) if line.strip()]
    if len(lines) < 2 or (sizes := word2vec_sizes(lines[0])) is None:
        return False
    count, width = sizes
    if width == 1 and estimate_lines(path) - count in (1, 2):
        choices = flags.either("feature_layout", "word2vec", "table")
        raise DataError(f"{path}: line 1 may be word2vec's sizes or vertex {count}; say {choices}")
    return width > 1 and len(lines[1].split()) > width


def _only(parts: list[Path], name: str, layout: str) -> Path:
    if len(parts) > 1:
        raise DataError(f"{name} has {len(parts):,} parts, but {layout} is one file")
    return parts[0]
