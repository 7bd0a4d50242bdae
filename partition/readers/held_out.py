"""`--splits` for links: lists of held-out edges and of their negatives, known by their names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dgcn.errors import DataError
from dgcn.partition.raw import Context
from dgcn.partition.readers.arrays import Array
from dgcn.partition.readers.edge_files import open_edge_files
from dgcn.partition.readers.edge_lists import EdgeList, array_edge_list
from dgcn.partition.readers.loose import open_arrays
from dgcn.partition.source import HELD_OUT_SPLITS, TRAIN, VALIDATION
from dgcn.partition.tables.words import link_role_of


def open_pairs(text: str, context: Context) -> EdgeList:
    """A list of pairs, which is read as the edges are, but has neither weights nor times."""
    request = replace(context.request, weight_column=None, time_column=None, array=None, task=None)
    listed = open_edge_files(text, context.stamps.parts(text), replace(context, request=request, schema=None))
    if not isinstance(listed, EdgeList):
        raise DataError(f"{text} is a whole graph, not a list of pairs of vertices")
    return listed


def open_held_out(text: str, context: Context) -> dict[str, EdgeList]:
    """Under names such as val_edges and test_negatives."""
    found: dict[str, EdgeList] = {}
    for title, source in _lists(text, context):
        role, is_negative = link_role_of(title)
        if role is None or role == TRAIN:
            continue
        name = f"{HELD_OUT_SPLITS[role != VALIDATION]}_{'negatives' if is_negative else 'edges'}"
        listed = (
            open_pairs(str(source), context)
            if isinstance(source, Path)
            else array_edge_list([source], source.name, context)
        )
        if found.setdefault(name, listed) is not listed:
            raise DataError(f"both {found[name].name} and {listed.name} may be the {name.replace('_', ' ')}; keep one")
        context.note(f"the {name.replace('_', ' ')} are {listed.name}")
    for split in HELD_OUT_SPLITS:
        if f"{split}_negatives" in found and f"{split}_edges" not in found:
            raise DataError(f"{text} has {split} negatives, but no {split} edges")
    if not found:
        raise DataError(
            f"{text} holds no held-out edges; for --task link, --splits is a folder of files, or a file of arrays,"
            " named valid and test, and perhaps valid_neg and test_neg"
        )
    return found


def _lists(text: str, context: Context) -> Iterator[tuple[str, Path | Array]]:
    """Each with the name that tells its role. OGB's valid.pt holds edge and edge_neg."""
    for part in context.stamps.parts(text, aliases=True):
        stem, arrays = part.name.partition(".")[0], open_arrays(part, context)
        if arrays is None or isinstance(arrays, Array):
            yield stem, part if arrays is None else arrays
        else:
            if "target_node_neg" in arrays:
                raise DataError(f"{part} gives each edge negatives of its own; list all of a split's as pairs")
            yield from ((f"{stem}_{key}" if link_role_of(stem)[0] else key, arrays[key]) for key in arrays)
