"""The graph and model that a command line names, handed to the cost model."""

import argparse
import sys

from dgcn._util.arguments import options_from
from dgcn._util.units import readable_bytes, readable_memory
from dgcn.config.model import ModelOptions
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
from dgcn.runs.models import reads_features
from dgcn.runs.prepared import PreparedGraph
from dgcn.runs.workload import workload_of


def statistics_from(arguments: argparse.Namespace, sizes: Sizes | None) -> GraphStatistics:
    """For `dgcn plan`: of a random graph of these sizes, or without them of --graph."""
    model = options_from(ModelOptions, arguments)
    if sizes is not None:
        if arguments.task or model.metric == "auto":
            model.check_task(arguments.task or "multiclass", sizes.classes)
        workload = workload_of(vars(arguments), sizes.features, sizes.classes)
        return RandomGraph(sizes, workload, USUAL_SKEW if arguments.skew is None else arguments.skew)
    shapes = arguments.grid or map(GridShape.near_square, arguments.ranks or [])
    largest = max(shapes, key=lambda shape: shape.size, default=None)
    request = GraphRequest(arguments.graph, arguments.root, order=arguments.order, task=arguments.task)
    store = ensure_store(request, grid=largest, show_progress=sys.stderr.isatty())
    if store.facts.task == "unlabelled":
        raise DataError(f"{store.path} has no labels, so there is no training to plan; give --labels or --task link")
    model.check_task(store.facts.task, store.facts.num_classes)
    source = PreparedGraph(store, reads_features(model, store.schema))
    workload = workload_of(vars(arguments), source.facts.num_features, source.facts.num_classes)
    return SampledGraph(source, workload, arguments.sample)


def forecast(store: GraphSource, grid: GridShape | int, layers: int, hidden: int) -> tuple[GridShape, str, list[str]]:
    """For `dgcn partition --grid`: the grid, the reason for it, and what training a GCN on it would cost."""
    workload = workload_of({"layers": layers, "hidden": hidden}, store.facts.num_features, store.facts.num_classes)
    statistics = SampledGraph(store, workload)
    cost, reason = best_grid(statistics, grid) if isinstance(grid, int) else (predict(statistics, grid), "as asked")
    activations, gradients = map(readable_bytes, (cost.activation_bytes, cost.gradient_bytes))
    task = "" if store.facts.has_labels else " on links"
    lines = [
        f"for a GCN of {layers} layers and width {hidden}{task} ({statistics.basis}):",
        f"{readable_bytes(cost.epoch_bytes)} per epoch ({activations} activations, {gradients} gradients)",
        f"{readable_memory(cost.peak_memory_bytes)} of memory per rank, at the most",
    ]
    return cost.shape, reason, lines
