"""Compressed sums of gradients, and the aggregation around them."""

from dgcn.reducers.aggregator import Aggregate, Aggregator
from dgcn.reducers.compressor import CompressionContext, Compressor, Result
from dgcn.reducers.ddp import register_ddp_hook
from dgcn.reducers.header import Header
from dgcn.reducers.reducer import Reducer, make_reducer
from dgcn.reducers.synchroniser import synchronise
from dgcn.reducers.wire import Gather, GatherUneven, Max, Min, Sum

__all__ = [
    "Aggregate",
    "Aggregator",
    "CompressionContext",
    "Compressor",
    "Gather",
    "GatherUneven",
    "Header",
    "Max",
    "Min",
    "Reducer",
    "Result",
    "Sum",
    "make_reducer",
    "register_ddp_hook",
    "synchronise",
]
