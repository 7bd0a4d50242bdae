"""First rows that their own file cannot prove to be data. The graph's other ids must, or else a flag."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.edge_lists import EdgeList, read_text_ids
from dgcn.partition.readers.loose import LooseFiles


def settle_first_rows(source: EdgeList | RawGraph, files: LooseFiles, context: Context) -> None:
    # One table may hold features, labels and splits.
    distinct = {id(file if file.keys is None else file.keys): file for file in files.present()}.values()

    def occur(*names: object, beyond: int = 0) -> bool:
        """Reads no further than the mention that decides."""
        sought = VertexIds.among([read_text_ids(np.array(names), "the first rows")])
        ends = source.ends() if isinstance(source, EdgeList) else [source.ids.take(np.arange(len(source.ids)))]
        every_id = itertools.chain((file.keys for file in distinct if file.keys is not None), ends)
        return any(seen > beyond for seen in itertools.accumulate((sought.find(ids) >= 0).sum() for ids in every_id))

    doubts = [*(source.doubts if isinstance(source, EdgeList) else ()), *filter(None, (f.doubt for f in distinct))]
    own = Counter(name for table, ids in doubts for name in ids * len(table.doubts))
    for table, ids in doubts:
        if ids and not occur(*ids, beyond=sum(own[name] for name in set(ids))):
            table.ask_about_header(f"{' and '.join(map(repr, ids))} occur{'s' * (len(ids) == 1)} nowhere else")

    sure = (f.rows for f in distinct if not f.doubt and (f.keys is None or (f is files.features and f.complete)))
    count = len(source.ids) if isinstance(source, RawGraph) else context.request.num_vertices or next(sure, 0)
    for rows, table in ((file.rows, file.doubt.table) for file in distinct if file.doubt and file.keys is None):
        if count == rows - len(table.doubts):
            table.ask_about_header(f"the {count:,} vertices leave that row over")
        elif not (count or (occur(rows - 1) and occur(0)) or occur(rows)):  # Ids may start at 0 or at 1.
            table.ask_about_header(f"no edge needs all {rows:,} rows")
