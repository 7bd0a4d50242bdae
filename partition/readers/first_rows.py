"""First rows that their own file cannot prove to be data. The graph's other ids must, or else a flag."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from dgcn.partition.ids import Ids, VertexIds
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.edge_lists import EdgeList, read_text_ids
from dgcn.partition.readers.loose import LooseFiles
from dgcn.partition.tables import words


def settle_first_rows(source: EdgeList | RawGraph, files: LooseFiles, context: Context) -> None:
    # One table may hold features, labels and splits.
    distinct = {id(file if file.keys is None else file.keys): file for file in files.present()}.values()

    doubts = [*(source.doubts if isinstance(source, EdgeList) else ()), *filter(None, (f.doubt for f in distinct))]

    def occur(*names: object) -> bool:
        """Outside the rows in doubt, and their copies. Reads no further than the mention that decides."""
        sought = _among(names)
        keys = (f.keys for f in distinct if f.keys is not None and not (f.doubt and set(f.doubt.ids) & set(names)))
        return any((sought.find(ids) >= 0).any() for ids in itertools.chain(keys, _sure_ends(source)))

    for table, ids in doubts:
        # One id that occurs again vouches for the row, but not for a word such as left beside it.
        groups = [ids, *([name] for name in ids if words.may_name_ids(name))]
        if absent := next((names for names in groups if names and not occur(*names)), None):
            table.ask_about_header(f"{' and '.join(map(repr, absent))} occur{'s' * (len(absent) == 1)} nowhere else")

    sure = (f.rows for f in distinct if not f.doubt and (f.keys is None or (f is files.features and f.complete)))
    count = len(source.ids) if isinstance(source, RawGraph) else context.request.num_vertices or next(sure, 0)
    for rows, table in ((file.rows, file.doubt.table) for file in distinct if file.doubt and file.keys is None):
        if count == rows - len(table.doubts):
            table.ask_about_header(f"the {count:,} vertices leave that row over")
        elif not (count or (occur(rows - 1) and occur(0)) or occur(rows)):  # Ids may start at 0 or at 1.
            table.ask_about_header(f"no edge needs all {rows:,} rows")


def _among(names: Iterable[object]) -> VertexIds:
    return VertexIds.among([read_text_ids(np.array(list(names)), "the first rows")])


def _sure_ends(source: EdgeList | RawGraph) -> Iterator[Ids]:
    if isinstance(source, RawGraph):
        yield source.ids.take(np.arange(len(source.ids)))
    elif not source.doubts:
        yield from source.ends()
    else:
        doubted = _among(name for doubt in source.doubts for name in doubt.ids)
        for chunk in source.chunks():
            is_copy = (doubted.find(chunk.ends) >= 0).reshape(2, -1).all(axis=0)
            yield chunk.ends.take(np.flatnonzero(~np.tile(is_copy, 2)))
