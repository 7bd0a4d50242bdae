"""A trained run's model on a graph."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from dgcn.comm import together
from dgcn.errors import DataError
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.partition.store import Store
from dgcn.runs.console import Console
from dgcn.runs.drift import drift_warning, moved_features
from dgcn.runs.gpu_shortage import explaining_shortage
from dgcn.runs.graph import require_edge_weights, require_same_random_features, require_same_vertices
from dgcn.runs.models import reads_features
from dgcn.runs.network import network_on
from dgcn.runs.prepared import PreparedSlice
from dgcn.runs.scaling import target_units
from dgcn.runs.seen import Seen, SharedSeen
from dgcn.runs.weights import load_weights
from dgcn.trained.run import TrainedRun


def require_fitting_graph(grid: Grid, run: TrainedRun, store: Store) -> None:
    """Collective."""

    def check() -> None:
        if grid.rank == 0:
            require_edge_weights(run.stored, store)
            require_same_random_features(run.stored, store)

    outside_timeout(grid.world, check)
    if "vertices" in run.record.identity or run.settings.embedding_dim:
        require_same_vertices(run.stored, store, grid.world)


class Inference:
    """Building one and every call are collective. It warns of features that have moved.

    Args:
        seen: on rank 0, the vertices to take out of the held-out sets.
        stack: lasts as long as the model is used.
    """

    def __init__(
        self, grid: Grid, run: TrainedRun, store: Store, kernel: str, seen: Seen, console: Console, stack: ExitStack
    ) -> None:
        world, settings, classes = grid.world, run.settings, run.facts["num_classes"]
        self.run, self.store = run, store
        split = settings.split if settings.split < store.facts.num_splits else 0
        source = PreparedSlice(world, store, reads_features(settings, run.record.schema))
        source.scaling = run.record.scaling
        self.seen = SharedSeen(world, seen)
        source.withhold(self.seen, split, trains=False)
        flags = {**run.stored.flags, "kernel": kernel, "split": split}
        stack.enter_context(explaining_shortage(grid, source, flags, classes, training=False))
        dtype = torch.bfloat16 if flags.get("dtype") == "bf16" and kernel != "native" else torch.float32
        self.graph = LocalGraph(grid, source, kernel=kernel, dtype=dtype, split=split)
        self.network = network_on(self.graph, source, settings, classes, 0, run.users)
        load_weights(world, self.network.model.eval(), run.weights)

        trained, now = run.record.feature_statistics, source.feature_statistics()
        self.moved = moved_features(trained, now, run.record.schema["features"]["columns"]) if trained and now else None
        """None if the run has no statistics."""
        if self.moved:
            console.warn(drift_warning(self.moved))

    def outputs(self, *, hidden: bool = False) -> Tensor:
        """A row for each vertex of the slice. A regression's are in the user's units."""
        grid = self.graph.grid
        with torch.no_grad(), grid.timer.phase("inference"):
            outputs = self.network.embeddings() if hidden else self.network.outputs()
        if not hidden and (units := target_units(self.run.record.scaling, grid.device)) is not None:
            outputs = outputs.float().mul_(units[1]).add_(units[0])
        with together(grid.world):
            # The extremes show any value that is not finite, and unlike `isfinite` they need no copy.
            if outputs.numel() and not torch.stack(outputs.aminmax()).isfinite().all():
                cause = f"the features in {self.store.path} are too large for it"
                raise DataError(f"the model's outputs are not finite: {cause}")
        return outputs
