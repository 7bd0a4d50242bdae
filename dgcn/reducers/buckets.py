"""Which tensors travel together, and in what order."""

from __future__ import annotations

from collections.abc import Mapping

MERGE_BELOW = 2**20


def plan_buckets(sizes: Mapping[str, int], cap: int) -> list[list[str]]:
    """Group tensors, given their bytes in the order of the forward pass. A cap of 0 leaves each alone.

    The buckets come in the order in which backward completes them.
    """
    filled: list[list[str]] = []
    loads: list[int] = []
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if filled and cap and loads[-1] + sizes[name] <= cap:
            filled[-1].append(name)
            loads[-1] += sizes[name]
        else:
            filled.append([name])
            loads.append(sizes[name])
    for small in reversed(range(len(filled))):
        if cap and loads[small] < MERGE_BELOW:
            host = next((other for other in range(small) if loads[other] + loads[small] <= cap), None)
            if host is not None:
                filled[host] += filled.pop(small)
                loads[host] += loads.pop(small)
    position = {name: index for index, name in enumerate(sizes)}
    buckets = [sorted(names, key=position.__getitem__) for names in filled]
    return sorted(buckets, key=lambda names: -position[names[0]])
