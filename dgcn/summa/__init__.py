"""The stationary schedule: routes that move rows, and the SUMMA product on them. Others import only these names."""

from dgcn.summa.activation import activate
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.attention import attend, attention_weights
from dgcn.summa.blocks import deliver_block, rows_on, swap
from dgcn.summa.decoders import Decoder, DotProduct, Perceptron
from dgcn.summa.entries import BlockEntries
from dgcn.summa.extremes import extreme
from dgcn.summa.flow import MessageFlow, Pruning
from dgcn.summa.operators import (
    BySource,
    Extreme,
    Incoming,
    Laplacian,
    MeanAggregation,
    Normalised,
    Operator,
    SumAggregation,
)
from dgcn.summa.pairs import PairGrid, PlacedPairs
from dgcn.summa.product import ConstantProducts, run_steps
from dgcn.summa.routes import Route, Wire, Witness
from dgcn.summa.routing import Directory, route_to, route_to_even
from dgcn.summa.selection import select_rows
from dgcn.summa.steps import DenseStep, NormStep, RootStep, SparseStep, Step, parameters_of, with_parameters
from dgcn.summa.suggestions import top_k
from dgcn.summa.thinning import thinned

__all__ = [
    "Adjacency",
    "BlockEntries",
    "BySource",
    "ConstantProducts",
    "Decoder",
    "DenseStep",
    "Directory",
    "DotProduct",
    "Extreme",
    "Incoming",
    "Laplacian",
    "MeanAggregation",
    "MessageFlow",
    "NormStep",
    "Normalised",
    "Operator",
    "PairGrid",
    "Perceptron",
    "PlacedPairs",
    "Pruning",
    "RootStep",
    "Route",
    "SparseStep",
    "Step",
    "SumAggregation",
    "Wire",
    "Witness",
    "activate",
    "attend",
    "attention_weights",
    "deliver_block",
    "extreme",
    "parameters_of",
    "route_to",
    "route_to_even",
    "rows_on",
    "run_steps",
    "select_rows",
    "swap",
    "thinned",
    "top_k",
    "with_parameters",
]
