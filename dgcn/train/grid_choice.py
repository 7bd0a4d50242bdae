"""`--grid auto` for the stationary schedule."""

from __future__ import annotations

import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dgcn._util.cgroups import cgroup_folders
from dgcn.comm import Communicator, gather_json, together
from dgcn.cost.choice import best_grid
from dgcn.cost.sampling import START_UP_ENTRIES, SampledGraph
from dgcn.errors import UsageError
from dgcn.layout import GridShape
from dgcn.partition.source import GraphSource
from dgcn.runs.workload import workload_of
from dgcn.train.config import TrainConfig


def choose_grid(world: Communicator, store: GraphSource, config: TrainConfig) -> tuple[GridShape, str]:
    """The same shape on every rank, and the reason for it. Collective."""
    if world.size == 1:
        return GridShape(1, 1), "the only shape"
    try:
        with together(world):
            flags = config.flags() | {"device": world.device.type}
            workload = workload_of(flags, store.facts.num_features, store.facts.num_classes)
    except UsageError as error:
        return GridShape.near_square(world.size), f"the nearest to a square, since {error}"
    memory = _memory_per_rank(world)
    statistics = SampledGraph(store, workload, START_UP_ENTRIES, world)
    best, reason = best_grid(statistics, world.size, memory)
    shape, reason = gather_json(world, [str(best.shape), reason])[0]  # Hosts of two kinds may round differently.
    return GridShape.parse(shape), reason


def _memory_per_rank(world: Communicator) -> float:
    """The least share that any rank has. What happens to be free is ignored, so that a resumed run keeps its grid."""
    by_rank = gather_json(world, memory_limits(world.device))
    users = Counter(name for limits in by_rank for name in limits)
    return min(size / users[name] for limits in by_rank for name, size in limits.items())


def memory_limits(device: torch.device, root: Path = Path("/")) -> dict[str, int]:
    """Bytes, under the name of each thing that this rank may share with others: a GPU, a host or a control group."""
    host = socket.gethostname()
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return {f"{host} {properties.uuid}": properties.total_memory}
    limits = {host: psutil.virtual_memory().total}
    for folder in cgroup_folders("memory", root):
        for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limits[f"{host} {file.stat().st_ino}"] = int(file.read_text())
    return limits
