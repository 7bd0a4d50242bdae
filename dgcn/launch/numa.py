"""Keeping each rank on one NUMA node. Its memory follows, since Linux puts a page where it is first written."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

Nodes = list[list[int]]
"""The CPUs that a rank may use, by node."""


def usable_nodes(root: Path = Path("/")) -> Nodes:
    """Empty if the user has told OpenMP where its threads go."""
    if not hasattr(os, "sched_getaffinity") or not os.environ.keys().isdisjoint(_BINDING_VARIABLES):
        return []
    nodes: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        link = next((root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*"), None)
        nodes.setdefault(link.name if link else "", []).append(cpu)
    return list(nodes.values())


def place_ranks(usable: Sequence[Nodes], threads: Sequence[int]) -> list[list[int] | None]:
    """The CPUs of each rank on one host, or None to leave it alone.

    Only ranks that a launcher has left the same nodes are placed, and only if they fill them evenly.
    """
    nodes, count = usable[0], len(usable)
    if len(nodes) > 1 and count % len(nodes) == 0 and all(theirs == nodes for theirs in usable):
        each = count // len(nodes)
        if len(set(map(len, nodes))) == 1 and each * max(threads) <= len(nodes[0]):
            return [nodes[rank // each] for rank in range(count)]
    return [None] * count


def confine(cpus: Sequence[int]) -> None:
    """Every thread of this process, and so those that they start."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has ended, or the job's CPUs have changed.
            os.sched_setaffinity(int(thread), cpus)
