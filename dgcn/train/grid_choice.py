"""`--grid auto` for the stationary schedule."""

from __future__ import annotations

import socket
from collections import Counter
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from dgcn._util.arguments import options_from
from dgcn.comm import Communicator, exchange, gather_json, together
from dgcn.cost import Workload, choose, predict, survey_graph
from dgcn.cost.scanning import Team
from dgcn.layout import GridShape
from dgcn.partition.source import GraphSource
from dgcn.train.config import TrainConfig

_SAMPLE_ENTRIES = 1_500_000


def choose_grid(world: Communicator, store: GraphSource, config: TrainConfig) -> tuple[GridShape, str]:
    """The same shape on every rank, and the reason for it. Collective."""
    if world.size == 1:
        return GridShape(1, 1), "the only shape"
    memory = _memory_per_rank(world)
    workload = options_from(Workload, config.flags())
    survey = survey_graph(store, workload, sample_entries=_SAMPLE_ENTRIES, team=_Ranks(world))
    verdict = None
    if world.rank == 0:
        best, reason = choose([predict(survey, shape) for shape in GridShape.all_for(world.size)], memory)
        verdict = str(best.shape), reason
    shape, reason = gather_json(world, verdict)[0]
    return GridShape.parse(shape), reason


class _Ranks(Team):
    def __init__(self, world: Communicator) -> None:
        self.rank, self.size = world.rank, world.size
        self._world = world

    def reading(self) -> AbstractContextManager[None]:
        return together(self._world)

    def maximum(self, values: np.ndarray) -> np.ndarray:
        tensor = torch.from_numpy(values).to(self._world.device)
        self._world.all_reduce(tensor, "max", kind="control").wait()
        return tensor.cpu().numpy()

    def join(self, values: np.ndarray) -> np.ndarray:
        own = torch.from_numpy(values)
        return exchange(self._world, [own, *[own[:0]] * (self.size - 1)], kind="control")[0].numpy()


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
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for part in (group, *group.parents):
                file = root / "sys/fs/cgroup" / controllers / part / name
                with suppress(OSError, ValueError):  # another controller, or "max"
                    limits[f"{host} {file.stat().st_ino}"] = int(file.read_text())
    return limits
