"""The graph and model that a command line names, handed to the cost model."""

import argparse
import sys

from dgcn._util.units import readable_bytes, readable_memory
from dgcn.cost.choice import best_grid
from dgcn.cost.prediction import predict
from dgcn.cost.random_graph import RandomGraph
from dgcn.cost.sampling import SampledGraph
from dgcn.cost.statistics import GraphStatistics
from dgcn.cost.workload import USUAL_SKEW, Sizes
from dgcn.errors import DataError
from dgcn.layout import GridShape
from dgcn.partition import GraphRequest, ensure_store
from dgcn.partition.source import GraphSource
from dgcn.runs.workload import workload_of


def statistics_from(arguments: argparse.Namespace, sizes: Sizes | None) -> GraphStatistics:
    """For `dgcn plan`: of a random graph of these sizes, or without them of --graph."""
    if sizes is not None:
        workload = workload_of(vars(arguments), sizes.features, sizes.classes)
        return RandomGraph(sizes, workload, USUAL_SKEW if arguments.skew is None else arguments.skew)
    shapes = arguments.grid or map(GridShape.near_square, arguments.ranks or [])
    largest = max(shapes, key=lambda shape: shape.size, default=None)
    request = GraphRequest(arguments.graph, arguments.root, order=arguments.order)
    store = ensure_store(request, grid=largest, show_progress=sys.stderr.isatty())
    if store.facts.task == "unlabelled":
        raise DataError(f"{store.path} has no labels, so there is no training to plan; store it with --labels")
    workload = workload_of(vars(arguments), store.facts.num_features, store.facts.num_classes)
    return SampledGraph(store, workload, arguments.sample)


def forecast(store: GraphSource, grid: GridShape | int, layers: int, hidden: int) -> tuple[GridShape, str, list[str]]:
    """For `dgcn partition --grid`: the grid, the reason for it, and what training a GCN on it would cost."""
    workload = workload_of({"layers": layers, "hidden": hidden}, store.facts.num_features, store.facts.num_classes)
    statistics = SampledGraph(store, workload)
    cost, reason = best_grid(statistics, grid) if isinstance(grid, int) else (predict(statistics, grid), "as asked")
    activations, gradients = map(readable_bytes, (cost.activation_bytes, cost.gradient_bytes))
    lines = [
        f"for a GCN of {layers} layers and width {hidden} ({statistics.basis}):",
        f"{readable_bytes(cost.epoch_bytes)} per epoch ({activations} activations, {gradients} gradients)",
        f"{readable_memory(cost.peak_memory_bytes)} of memory per rank, at the most",
    ]
    return cost.shape, reason, lines
