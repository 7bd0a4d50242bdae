"""Edges between two kinds of vertices, such as users and items, whose ids are counted apart."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.ids import Ids, TwoSides, VertexIds, joined
from dgcn.partition.raw import Context
from dgcn.partition.readers.edge_lists import EdgeList, ListedEdges
from dgcn.partition.readers.vertex_files import VertexFile
from dgcn.partition.source import SIDES
from dgcn.partition.tables import words
from dgcn.partition.tables.flags import FileFlags

_LEAST_EDGES = 20
"""Among fewer, the ends may share no id by chance."""


def ask_about_sides(listed: EdgeList, context: Context) -> None:
    """Refuses where reading both ends as one kind of vertex may be wrong, and no flag says."""
    request = context.request
    are_named = listed.titles is not None and words.are_two_kinds(*listed.titles)
    if request.bipartite is not None or request.legacy or not (are_named or request.task == "link"):
        return
    first = list(itertools.islice(listed.chunks(), 1))
    share_ids = _share_ids(lambda: first) or _share_ids(listed.chunks)
    if listed.titles and are_named and (share_ids or request.task == "link"):
        evidence = f"its columns are {listed.titles[0]!r} and {listed.titles[1]!r}"
    elif request.task == "link" and not share_ids and listed.count >= _LEAST_EDGES and first:
        evidence = "no source is also a target"
    else:
        return
    raise DataError(
        f"{listed.name} may join two kinds of vertices, since {evidence}; say --bipartite to keep the kinds apart, or"
        " --no-bipartite if an id means the same vertex at both ends"
    )


def two_sides(listed: EdgeList, files: Sequence[tuple[str, VertexFile]], context: Context) -> TwoSides:
    """The vertices that the edges name, and those that the files do, each given with its role."""
    keys: list[list[Ids]] = [[], []]
    for role, file in files:
        if file.keys is None:
            raise DataError(f"{file.name} has no ids, so its rows cannot be matched to two sides; give it an id column")
        keys[side_of(role, file, context)].append(file.keys)
    ids = TwoSides(*(VertexIds.among(itertools.chain(_ends(listed.chunks(), side), keys[side])) for side in (0, 1)))
    if not 0 < ids.num_sources < len(ids):
        raise DataError(f"{listed.name} has no edges")
    names = listed.titles or SIDES
    context.note(
        f"the sides are {ids.num_sources:,} of {names[0]!r} and {len(ids) - ids.num_sources:,} of {names[1]!r}"
    )
    return ids


def side_of(role: str, file: VertexFile, context: Context) -> int:
    flags = FileFlags(context, role, file.name)
    if (side := flags.get("id_side")) is None:
        raise DataError(f"the ids in {file.name} may be of either side; say {flags.either('id_side', *SIDES)}")
    return SIDES.index(side)


def aligned(listed: EdgeList, titles: Sequence[str] | None) -> EdgeList:
    """With its ends exchanged if its columns have these names, or their like, in the other order."""
    wanted, found = ([words.kind_named(name) or name for name in pair or ()] for pair in (titles, listed.titles))
    if not titles or found == wanted or found != wanted[::-1]:
        return listed

    def chunks() -> Iterator[ListedEdges]:
        for chunk in listed.chunks():
            yield chunk._replace(ends=joined([*_ends([chunk], 1), *_ends([chunk], 0)]))

    return replace(listed, chunks=chunks, titles=(titles[0], titles[1]))


def _ends(chunks: Iterable[ListedEdges], side: int) -> Iterator[Ids]:
    for chunk in chunks:
        count = len(chunk.ends) // 2
        yield chunk.ends[count:] if side else chunk.ends[:count]
        if chunk.lone is not None and not side:
            yield chunk.lone


def _share_ids(chunks: Callable[[], Iterable[ListedEdges]]) -> bool:
    sources, targets = (VertexIds.among(_ends(chunks(), side)) for side in (0, 1))
    return bool((sources.find(targets.take(np.arange(len(targets)))) >= 0).any())
