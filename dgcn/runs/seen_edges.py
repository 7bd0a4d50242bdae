"""Whether the edges that a graph holds out are new to the weights that a run starts from."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dgcn.partition.hashing import among, distinct, mix
from dgcn.partition.spill import row_spans
from dgcn.partition.store import Store
from dgcn.runs.graph import keys_by_row

_ENTRIES_AT_ONCE = 1 << 22


def count_seen_edges(earlier: Store, store: Store) -> int:
    """The edges held out in `store` that carried messages in `earlier`, or that chose its weights and now test.

    An edge is known by the ids of its ends, in either order.
    """
    val, test = (_held_out_marks(store, name) for name in ("val_edges", "test_edges"))
    held_out = distinct(np.concatenate([val, test]))
    seen = [marks[among(marks, held_out)] for marks in _marks_of_edges(earlier)]
    if earlier.facts.task == "link":
        seen.append(np.intersect1d(_held_out_marks(earlier, "val_edges"), test))
    return len(distinct(np.concatenate(seen)))


def _held_out_marks(store: Store, name: str) -> np.ndarray:
    return mix(keys_by_row(store))[store.read_pairs(name)].sum(0)


def _marks_of_edges(store: Store) -> Iterator[np.ndarray]:
    count = store.facts.num_vertices
    words = mix(store.read_keys(0, count))
    for start, stop in row_spans(store.read_offsets(0, count), _ENTRIES_AT_ONCE):
        rows = store.read_edges(start, stop)
        yield words[rows.columns] + np.repeat(words[start:stop], np.diff(rows.offsets))
