"""An exchange in which only the senders know how much they send."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dgcn.comm.base import Communicator, Kind


def exchange(group: Communicator, parts: Sequence[Tensor], *, kind: Kind) -> tuple[Tensor, list[int]]:
    """Send `parts[p]` to rank p. Return what arrives, joined in rank order where the parts lay, and its row counts."""
    sent = [len(part) for part in parts]
    if group.size == 1:
        return parts[0], sent
    counts, ones = torch.empty(group.size, dtype=torch.int64, device=group.device), [1] * group.size
    group.all_to_all(counts, torch.tensor(sent, device=group.device), ones, ones, kind=kind).wait()
    received = counts.tolist()
    outgoing = torch.cat(list(parts)).to(group.device)
    incoming = outgoing.new_empty(sum(received), *outgoing.shape[1:])
    group.all_to_all(incoming, outgoing, received, sent, kind=kind).wait()
    return incoming.to(parts[0].device), received


def exchange_bytes(group: Communicator, parts: Sequence[bytes]) -> list[bytes]:
    """Send `parts[p]` to rank p, and return what each rank sent here."""
    if group.size == 1:
        return list(parts)
    joined = bytearray().join(parts)
    octets = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0, dtype=torch.uint8)
    incoming, sizes = exchange(group, octets.split([len(part) for part in parts]), kind="control")
    return [part.numpy().tobytes() for part in incoming.split(sizes)]
