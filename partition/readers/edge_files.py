"""Choosing the reader for a file of edges, or for its parts."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.files import kind_of
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.arrays import Archive, Array
from dgcn.partition.readers.bundles import USUAL_KEYS, Bundle, find_key, one_array, read_bundle
from dgcn.partition.readers.edge_lists import EdgeList, array_edge_list
from dgcn.partition.readers.edge_tables import read_edge_table
from dgcn.partition.readers.layouts import open_edge_layout
from dgcn.partition.readers.loose import open_arrays
from dgcn.partition.readers.matlab import MatlabReader, load_matlab
from dgcn.partition.readers.matrices import read_matrix_market, read_metis
from dgcn.partition.readers.tensors import load_tensors
from dgcn.partition.source import TRAIN
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.words import link_role_of

_OWN_READERS = ("adjlist", "networkx", "node-link", "graphml")
"""Layouts whose flag outranks a suffix such as .graph."""
_EDGE_COLUMN_FLAGS = ("source_column", "target_column", "weight_column", "time_column")


def open_edge_files(name: str, parts: list[Path], context: Context) -> RawGraph | EdgeList:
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
        if context.request.task == "link" and (listed := _edges_by_split(content, name, context)):
            return listed
        return read_bundle(content, name, context, pyg=pyg)
    if kind in ("npy", "torch"):
        arrays = [array for part in parts if isinstance(array := open_arrays(part, context), Array)]
        if len(arrays) < len(parts):
            raise DataError(f"the parts of {name} must each be one array of edges, as {parts[0]} is")
        return array_edge_list(arrays, name, context)
    if isinstance(table := open_edge_layout(name, parts, context), EdgeList):
        return table
    if context.schema is not None:
        trained = dict(zip(_EDGE_COLUMN_FLAGS, context.schema["edge_columns"], strict=False))
        if context.request.splits:
            trained.pop("time_column", None)
        if context.request.ignore_weights:
            del trained["weight_column"]
        kept = {flag: text for flag, text in trained.items() if text and not getattr(context.request, flag)}
        context.request = replace(context.request, **kept)
    return read_edge_table(table, context)


def _edges_by_split(bundle: Bundle, name: str, context: Context) -> EdgeList | None:
    """A file may hold its edges as train, valid and test. Unless a flag says otherwise, they keep that split."""
    request, roles = context.request, {key: link_role_of(key) for key in bundle}
    if (TRAIN, False) not in roles.values() or request.array_for("edges") or find_key(bundle, USUAL_KEYS["edges"]):
        return None
    arrays = [bundle[key] for key, (role, is_negative) in roles.items() if role and not is_negative]
    if any(len(array.shape) != 2 or 2 not in array.shape for array in arrays):
        return None
    if len(arrays) > 1 and not (request.splits or request.split_fractions):
        context.request = replace(request, splits=name)
    return array_edge_list(arrays, name, context)
