"""Compressed sums of gradients, and the aggregation around them."""

from dgcn.reducers.aggregator import Aggregate, Aggregator
from dgcn.reducers.compressor import Compressor, Context, Result
from dgcn.reducers.ddp import register_ddp_hook
from dgcn.reducers.header import Header
from dgcn.reducers.reducer import Reducer, make_reducer
from dgcn.reducers.spec import describe_reducers
from dgcn.reducers.synchroniser import Synchroniser, synchronise
from dgcn.reducers.wire import Gather, Max, Min, Sum

__all__ = [
    "Aggregate",
    "Aggregator",
    "Compressor",
    "Context",
    "Gather",
    "Header",
    "Max",
    "Min",
    "Reducer",
    "Result",
    "Sum",
    "Synchroniser",
    "describe_reducers",
    "make_reducer",
    "register_ddp_hook",
    "synchronise",
]
