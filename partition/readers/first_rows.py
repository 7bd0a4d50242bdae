"""First rows that their own file cannot prove to be data. The graph's other ids must, or else a flag."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from dgcn.partition.ids import Ids, VertexIds, as_text
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.readers.edge_lists import EdgeList, read_text_ids
from dgcn.partition.readers.loose import LooseFiles
from dgcn.partition.tables.table import Doubt


def settle_first_rows(source: EdgeList | RawGraph, files: LooseFiles, context: Context) -> None:
    # One table may hold features, labels and splits.
    distinct = list({id(file if file.keys is None else file.keys): file for file in files.present()}.values())

    def every_id() -> Iterator[Ids]:
        ends = source.ends() if isinstance(source, EdgeList) else [source.ids.take(np.arange(len(source.ids)))]
        return itertools.chain((file.keys for file in distinct if file.keys is not None), ends)

    doubts = [*(source.doubts if isinstance(source, EdgeList) else ()), *(file.doubt for file in distinct)]
    _require_other_mentions([doubt for doubt in doubts if doubt and doubt.ids], every_id())
    known = [
        file.rows
        for file in distinct
        if not file.doubt and (file.keys is None or (file is files.features and file.complete))
    ]
    count = len(source.ids) if isinstance(source, RawGraph) else context.request.num_vertices or next(iter(known), 0)
    for file in (file for file in distinct if file.doubt):
        assert file.doubt is not None
        table, ids = file.doubt
        if file.keys is not None:
            is_repeated = ids == ["0"] and as_text(file.keys).index("0", len(table.doubts)).as_py() >= 0
            if is_repeated and context.request.task != "multilabel":
                table.ask_about_header("another row has the id 0")
        elif count:
            if file.rows - len(table.doubts) == count:
                table.ask_about_header(f"the {count:,} vertices leave that row over")
        elif not _uses_last_row(file.rows, every_id()):
            table.ask_about_header(f"no edge needs all {file.rows:,} rows")


def _require_other_mentions(doubts: list[Doubt], every_id: Iterable[Ids]) -> None:
    own = Counter(name for table, ids in doubts for name in ids * len(table.doubts))
    for seen in _running_counts(list(own), every_id) if doubts else ():
        if not (doubts := [doubt for doubt in doubts if all(seen[name] <= own[name] for name in doubt.ids)]):
            return
    for table, ids in doubts:
        table.ask_about_header(f"{' and '.join(map(repr, ids))} occur{'s' * (len(ids) == 1)} nowhere else")


def _uses_last_row(rows: int, every_id: Iterable[Ids]) -> bool:
    """With ids from 0, or from 1."""
    first, last, past = "0", str(rows - 1), str(rows)
    return any(seen[past] or (seen[first] and seen[last]) for seen in _running_counts([first, last, past], every_id))


def _running_counts(names: list[str], every_id: Iterable[Ids]) -> Iterator[dict[str, int]]:
    """How often each has occurred, after each chunk."""
    sought = VertexIds.among([read_text_ids(np.array(names), "the first rows")])
    places, counts = sought.find(pa.array(names, pa.large_string())), np.zeros(len(sought), np.int64)
    for ids in every_id:
        found = sought.find(ids)
        counts += np.bincount(found[found >= 0], minlength=len(sought))
        yield dict(zip(names, counts[places].tolist(), strict=True))
