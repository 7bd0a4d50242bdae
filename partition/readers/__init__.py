"""From the files that a request names to a `RawGraph`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from dgcn.errors import DataError, UsageError
from dgcn.partition.catalogue import find_dataset
from dgcn.partition.download import edge_tensors, fetch
from dgcn.partition.files import kind_of
from dgcn.partition.generated import synthetic_graph
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.arrays import Archive, Array
from dgcn.partition.readers.assembly import join_edge_list, join_graph
from dgcn.partition.readers.bundles import one_array, read_bundle
from dgcn.partition.readers.edge_lists import EdgeList, array_edge_list, joined_edge_list
from dgcn.partition.readers.edge_tables import read_edge_table
from dgcn.partition.readers.first_rows import settle_first_rows
from dgcn.partition.readers.folders import read_folder
from dgcn.partition.readers.layouts import open_edge_layout
from dgcn.partition.readers.loose import open_arrays, open_loose_files
from dgcn.partition.readers.matlab import MatlabReader, load_matlab
from dgcn.partition.readers.matrices import read_matrix_market, read_metis
from dgcn.partition.readers.stored import read_store
from dgcn.partition.readers.tensors import load_tensors
from dgcn.partition.store import MANIFEST, is_store, open_store
from dgcn.partition.tables.flags import FileFlags

_OWN_READERS = ("adjlist", "networkx", "node-link", "graphml")
"""Layouts whose flag outranks a suffix such as .graph."""
_EDGE_COLUMN_FLAGS = ("source_column", "target_column", "weight_column")


def read_graph(context: Context) -> RawGraph:
    """May change `context.request`, to follow a named graph's custom or a trained run's schema."""
    dataset = find_dataset(context.request.graph or "")
    assumed_vertices = 0
    if context.schema is not None:
        _follow_direction(context, context.schema)
    if dataset is not None and dataset.random_data:
        assumed_vertices, width, classes = dataset.random_data
        request = context.request
        context.request = replace(
            request,
            random_features=request.random_features or (None if request.features else width),
            random_labels=request.random_labels or (None if request.labels else classes),
        )
    source = (
        _open_several(context) if len(context.request.edge_lists) > 1 else open_edges(context.request.name, context)
    )
    files = open_loose_files(context)
    settle_first_rows(source, files, context)
    if isinstance(source, EdgeList):
        return join_edge_list(source, files, context, assumed_vertices)
    return join_graph(source, files, context)


def _follow_direction(context: Context, schema: dict) -> None:
    request = context.request
    if request.directed not in (None, schema["directed"]):
        was = "a directed" if schema["directed"] else "an undirected"
        raise UsageError(f"the run was trained on {was} graph; leave out --{'' if request.directed else 'no-'}directed")
    if request.reverse and not schema["reverse"] and schema["directed"]:
        raise UsageError(
            "the run was trained without --reverse; swap the ends with --source-column and --target-column"
        )
    if request.task not in (None, schema["task"]):
        raise UsageError(f"the run was trained for --task {schema['task']}, not {request.task}")
    context.request = replace(
        request,
        directed=schema["directed"],
        reverse=schema["reverse"],
        duplicates=request.duplicates or schema["duplicates"],
        ignore_weights=request.ignore_weights or not schema["weighted"],
    )
    if request.weight_column and not schema["weighted"]:
        raise UsageError("the run was trained without edge weights; leave out --weight-column")


def _open_several(context: Context) -> EdgeList:
    """Each has its own format, header and columns."""
    lists, sources = [], dict[Path, str]()
    for text in context.request.edge_lists:
        for part in context.stamps.parts(text):
            if part.resolve() in sources:
                raise UsageError(f"--edges names {part} twice: in {sources[part.resolve()]} and in {text}")
            sources[part.resolve()] = text
        if not isinstance(listed := open_edges(text, context), EdgeList):
            raise UsageError(f"{text} is a whole graph with its own vertices, so it cannot be one of several --edges")
        lists.append(listed)
    return joined_edge_list(lists, context.request.name)


def open_edges(text: str, context: Context) -> RawGraph | EdgeList:
    request, stamps = context.request, context.stamps
    dataset = find_dataset(request.graph or "")
    if dataset is not None and not dataset.files:
        return synthetic_graph(context)
    path = fetch(request, show_progress=context.progress.shown) or Path(text).expanduser()
    if dataset is not None:
        context.note(f"the files of {dataset.name} are in {path}")
        if dataset.random_data:
            return _benchmark_edges(next(filter(Path.is_file, map(stamps.path, edge_tensors(dataset, path)))), context)
    if path.is_dir():
        if is_store(stamps.path(path / MANIFEST).parent):
            stamps.matches(path, "*.npy")
            return read_store(open_store(path), context)
        if (graph := read_folder(path, context)) is not None:
            return graph
        # Under --edges, a folder is all its parts.
        inner = filter(Path.exists, (stamps.path(path / name) for name in ("raw", "processed/data.pt")))
        text = str(next(inner, path) if request.graph else path)
    parts = stamps.parts(text)
    if request.graph and path.is_dir() and len({re.sub(r"\d+", "", part.name[:12]) for part in parts}) > 1:
        raise DataError(
            f"{text} is no store or known dataset layout; name its files with --edges, --features and --labels"
        )
    return _open_parts(text, parts, context)


def _benchmark_edges(path: Path, context: Context) -> EdgeList:
    return array_edge_list([one_array(load_tensors(path)[0], "edges", str(path), context)], str(path), context)


def _open_parts(name: str, parts: list[Path], context: Context) -> RawGraph | EdgeList:
    kind = kind_of(parts[0])
    if kind in ("mtx", "metis") and FileFlags(context, "edges", name).peek("edge_layout") in _OWN_READERS:
        kind = "text"
    if len(parts) == 1 and kind in ("mtx", "metis"):
        return (read_matrix_market if kind == "mtx" else read_metis)(parts[0], context)
    if len(parts) == 1 and kind == "mat":
        return MatlabReader(load_matlab(parts[0]), name, context).graph()
    if len(parts) == 1 and kind in ("npz", "torch"):
        content, pyg = load_tensors(parts[0]) if kind == "torch" else (Archive(parts[0], context.workspace), False)
        if isinstance(content, Array) or (len(list(content)) == 1 and not pyg):
            return array_edge_list([one_array(content, "edges", name, context)], name, context)
        return read_bundle(content, name, context, pyg=pyg)
    if kind in ("npy", "torch"):
        arrays = [array for part in parts if isinstance(array := open_arrays(part, context), Array)]
        if len(arrays) < len(parts):
            raise DataError(f"the parts of {name} must each be one array of edges, as {parts[0]} is")
        return array_edge_list(arrays, name, context)
    if isinstance(table := open_edge_layout(name, parts, context), EdgeList):
        return table
    if context.schema is not None:
        trained = dict(zip(_EDGE_COLUMN_FLAGS, context.schema["edge_columns"], strict=True))
        if context.request.ignore_weights:
            del trained["weight_column"]
        kept = {flag: text for flag, text in trained.items() if text and not getattr(context.request, flag)}
        context.request = replace(context.request, **kept)
    return read_edge_table(table, context)
