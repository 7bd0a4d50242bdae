"""Tensors with the whole graph's shape and order, of which each rank holds only its rows."""

from dgcn.sharded.boundary import assembled, begin, from_local, in_torch_checkpoint, shared, to_local
from dgcn.sharded.dispatch import ShardedTensor
from dgcn.sharded.family import Family
from dgcn.sharded.part import Part
from dgcn.sharded.rows import Rows, rows_for
from dgcn.sharded.tensor import deferred, history_of, part_of, unwrapped, wrap

__all__ = [
    "Family",
    "Part",
    "Rows",
    "ShardedTensor",
    "assembled",
    "begin",
    "deferred",
    "from_local",
    "history_of",
    "in_torch_checkpoint",
    "part_of",
    "rows_for",
    "shared",
    "to_local",
    "unwrapped",
    "wrap",
]
