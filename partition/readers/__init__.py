"""From the files that a request names to a `RawGraph`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcn._util.flags import spelled
from dgcn.errors import DataError, UsageError
from dgcn.partition.catalogue import find_dataset
from dgcn.partition.download import edge_tensors, fetch
from dgcn.partition.files import kind_of as kind_of
from dgcn.partition.generated import synthetic_graph
from dgcn.partition.links import split_by_time
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.arrays import Archive as Archive
from dgcn.partition.readers.arrays import Array as Array
from dgcn.partition.readers.assembly import join_edge_list, join_graph
from dgcn.partition.readers.bundles import one_array
from dgcn.partition.readers.bundles import read_bundle as read_bundle
from dgcn.partition.readers.edge_files import open_edge_files
from dgcn.partition.readers.edge_lists import EdgeList, array_edge_list, joined_edge_list, placed_chunks
from dgcn.partition.readers.edge_tables import read_edge_table as read_edge_table
from dgcn.partition.readers.first_rows import settle_first_rows
from dgcn.partition.readers.folders import read_folder
from dgcn.partition.readers.held_out import open_held_out
from dgcn.partition.readers.layouts import open_edge_layout as open_edge_layout
from dgcn.partition.readers.loose import LooseFiles, open_loose_files
from dgcn.partition.readers.matlab import MatlabReader as MatlabReader
from dgcn.partition.readers.matlab import load_matlab as load_matlab
from dgcn.partition.readers.matrices import read_matrix_market as read_matrix_market
from dgcn.partition.readers.matrices import read_metis as read_metis
from dgcn.partition.readers.sides import aligned, ask_about_sides
from dgcn.partition.readers.stored import read_store
from dgcn.partition.readers.tensors import load_tensors
from dgcn.partition.store import MANIFEST, is_store, open_store
from dgcn.partition.tables.flags import FileFlags as FileFlags

_NOT_FOR_LINKS = {
    **dict.fromkeys(("labels", "random_labels", "split_column"), "the edges are what it learns"),
    "features_from_edges": "the held-out edges would shape the features",
    "reverse": "suggestions go from source to target; exchange --source-column and --target-column instead",
}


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
    sides = (context.schema or {}).get("sides")
    if isinstance(source, EdgeList):
        source = aligned(source, None if context.request.source_column else sides)
        ask_about_sides(source, context)
    elif context.request.bipartite is not None and context.request.bipartite != bool(source.ids.num_sources):
        raise UsageError(
            f"{source.edges.name} has {'two sides' if source.ids.num_sources else 'one set of vertices'} already;"
            " --bipartite and --no-bipartite apply to a list of edges"
        )
    if context.request.task == "link":
        return _for_links(source, context, assumed_vertices)
    if context.request.time_column:
        raise UsageError("--time-column splits the edges, so it needs --task link")
    return _joined(source, open_loose_files(context), [], context, assumed_vertices)


def _joined(
    source: EdgeList | RawGraph, files: LooseFiles, pairs: list[EdgeList], context: Context, assumed_vertices: int
) -> RawGraph:
    """Where the edges decide which vertices there are, so do the lists of `pairs`."""
    if not isinstance(source, EdgeList):
        settle_first_rows(source, files, context)
        return join_graph(source, files, context)
    mentions = joined_edge_list([replace(listed, weighted=False) for listed in (source, *pairs)], source.name)
    settle_first_rows(mentions, files, context)
    return join_edge_list(source, mentions, files, context, assumed_vertices)


def _for_links(source: EdgeList | RawGraph, context: Context, assumed_vertices: int) -> RawGraph:
    request = context.request
    for name, reason in _NOT_FOR_LINKS.items():
        if getattr(request, name) and not (name == "random_labels" and assumed_vertices):
            raise UsageError(f"{spelled(name)} does not go with --task link, since {reason}")
    lists = open_held_out(request.splits, context) if request.splits else {}
    if request.bipartite and isinstance(source, EdgeList):
        lists = {name: aligned(listed, source.titles) for name, listed in lists.items()}
    files = replace(open_loose_files(replace(context, request=replace(request, splits=None))), labels=None, splits=None)
    graph = _joined(source, files, list(lists.values()), context, assumed_vertices)

    def placed(listed: EdgeList) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        unknown = f"is not in {graph.edges.name}; or say --unknown-vertices drop"
        return ((entries.keys, times) for entries, times in placed_chunks(listed, graph.ids, unknown, context))

    if request.time_column and isinstance(source, EdgeList):
        return replace(graph, held_out=split_by_time(placed(source), context))
    given = {
        name: np.concatenate([np.empty(0, np.uint64), *(keys for keys, _ in placed(listed))])
        for name, listed in lists.items()
    }
    return replace(graph, held_out=given or graph.held_out)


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
    if request.bipartite not in (None, "sides" in schema):
        raise UsageError(
            f"the run was trained {'with' if 'sides' in schema else 'without'} --bipartite; leave out the flag"
        )
    context.request = replace(
        request,
        task="link" if schema["task"] == "link" else request.task,
        bipartite="sides" in schema,
        directed=schema["directed"],
        reverse=schema["reverse"],
        duplicates=request.duplicates or schema["duplicates"],
        ignore_weights=request.ignore_weights or not schema["weighted"],
    )
    if request.weight_column and not schema["weighted"]:
        raise UsageError("the run was trained without edge weights; leave out --weight-column")


def _open_several(context: Context) -> EdgeList:
    """Each has its own format, header and columns."""
    lists, sources = list[EdgeList](), dict[Path, str]()
    for text in context.request.edge_lists:
        for part in context.stamps.parts(text):
            if part.resolve() in sources:
                raise UsageError(f"--edges names {part} twice: in {sources[part.resolve()]} and in {text}")
            sources[part.resolve()] = text
        if not isinstance(listed := open_edges(text, context), EdgeList):
            raise UsageError(f"{text} is a whole graph with its own vertices, so it cannot be one of several --edges")
        lists.append(aligned(listed, lists[0].titles if lists and context.request.bipartite else None))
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
    return open_edge_files(text, parts, context)


def _benchmark_edges(path: Path, context: Context) -> EdgeList:
    return array_edge_list([one_array(load_tensors(path)[0], "edges", str(path), context)], str(path), context)
