"""Timing exchanges between ranks, through the transport that training would use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch

from dgcn.comm import Communicator
from dgcn.comm.timing import Stopwatch
from dgcn.errors import DgcnError

_SMALL_EXCHANGES = 21
_FIRST_BYTES = 2**18
_MOST_BYTES = 2**25
_LONG_ENOUGH_SECONDS = 0.05
_FEW_RANKS = 8
_MOST_LINKS = 64


@dataclass(frozen=True)
class Speed:
    latency: float
    """Seconds for an exchange of single bytes."""
    rate: float
    """Bytes per second that each rank sends while it receives as many."""


def partners(hosts: Sequence[str]) -> list[int]:
    """The ranks whose link to rank 0 is measured: all of a small job's, and otherwise one for each host."""
    others = range(1, len(hosts))
    if len(hosts) <= _FEW_RANKS:
        return list(others)
    return sorted({hosts[rank]: rank for rank in reversed(others)}.values())[:_MOST_LINKS]


def measure_link(world: Communicator, partner: int) -> Speed | None:
    """Collective; the other ranks keep quiet, and get None."""
    pair = world.split([[0, partner], *([rank] for rank in range(1, world.size) if rank != partner)])
    speed = measure(pair) if pair.size > 1 else None
    world.barrier()
    return speed


def measure(group: Communicator) -> Speed:
    """Collective. Messages grow until they take long enough to time, so a slow link does not hold the check up."""
    latency = median(_exchange(group, 1, _SMALL_EXCHANGES))
    total = _FIRST_BYTES
    while True:
        each = max(1, total // (group.size - 1))
        seconds = median(_exchange(group, each, 3))
        if seconds >= _LONG_ENOUGH_SECONDS or total >= _MOST_BYTES:
            return Speed(latency, each * (group.size - 1) / seconds)
        total = min(4 * total, _MOST_BYTES)


def _exchange(group: Communicator, each: int, repeats: int) -> list[float]:
    """Send `each` bytes to every rank; the slowest rank's seconds for each repeat."""
    marks = (torch.arange(group.size, device=group.device) % 255 + 1).to(torch.uint8)
    source = marks[group.rank].repeat(group.size, each)
    output, rows = torch.zeros_like(source), [1] * group.size
    group.barrier()
    seconds = torch.empty(repeats, dtype=torch.float64, device=group.device)
    for repeat in range(repeats):
        start = Stopwatch(group.device)
        group.all_to_all(output, source, rows, rows, kind="control").wait()
        seconds[repeat] = start.seconds_until(Stopwatch(group.device))
    if not (torch.equal(output.amin(1), marks) and torch.equal(output.amax(1), marks)):
        raise DgcnError(f"{group.transport} delivered damaged data during {group.traffic.phase}")
    group.all_reduce(seconds, "max", kind="control").wait()
    return seconds.tolist()
