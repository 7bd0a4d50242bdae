"""Turning a GPU's failed allocation into one line that names the need and a grid that would fit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dgcn.cost.sampling import START_UP_ENTRIES, SampledGraph
from dgcn.cost.shortage import advise_on_shortage
from dgcn.errors import DgcnError, is_out_of_memory
from dgcn.grid import Grid
from dgcn.partition.source import GraphSource
from dgcn.runs.workload import workload_of

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@contextmanager
def explaining_shortage(
    grid: Grid, source: GraphSource, flags: Mapping[str, Any], classes: int, *, training: bool = True
) -> Iterator[None]:
    """The rank that runs out works alone, on its CPU, since the others are waiting in a collective."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_gpu = is_out_of_memory(error) and "cuda" in str(error).lower()
        if not on_gpu or (training and flags.get("schedule") == "classic"):  # which the cost model does not know
            raise
        try:
            room, wanted = _room_and_want(grid.device, error)
            workload = workload_of({**flags, "device": "cuda"}, source.facts.num_features, classes, training=training)
            advice = advise_on_shortage(SampledGraph(source, workload, START_UP_ENTRIES), grid.shape, room, wanted)
        except (DgcnError, RuntimeError, MemoryError):  # a model that cannot be traced, or a device that has given up
            raise error from None
        who = f"rank {grid.rank}: " if grid.world_size > 1 else ""
        raise DgcnError(f"{who}out of GPU memory during {grid.world.traffic.phase}: {advice}") from error


def _room_and_want(device: torch.device, error: BaseException) -> tuple[int, int]:
    """The bytes that the rank's tensors can have beside other processes', and the least that they wanted."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    asked = re.search(rf"Tried to allocate ([\d.]+) ({'|'.join(_UNITS)})", str(error))
    wanted = torch.cuda.memory_allocated(device) + (int(float(asked[1]) * _UNITS[asked[2]]) if asked else 0)
    return min(allowed, free + torch.cuda.memory_reserved(device)), wanted
