"""Turn each rank's rows of A into its block, by one exchange in the row group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange
from dgcn.kernels import Block, Kernel
from dgcn.kernels.blocks import offsets_of
from dgcn.partition.source import EdgeRows

Placement = Callable[[np.ndarray, int], np.ndarray]
"""(ascending vertex positions, peer) → each one's column in that peer's block as int32, or −1."""


def deliver_block(
    edges: EdgeRows, num_vertices: int, place: Placement, widths: Sequence[int], group: Communicator, kernel: Kernel
) -> Block:
    """Give peer p the columns that `place` assigns to it, `widths[p]` in all; stack what arrives in rank order."""
    weights = None if edges.weights is None else torch.from_numpy(edges.weights)
    # On a large grid, even a map of all vertices outweighs a slice.
    if group.size > 1 and len(edges.columns) < num_vertices:
        positions, columns = np.unique(edges.columns, return_inverse=True)
    else:
        positions, columns = np.arange(num_vertices, dtype=np.int32), edges.columns
    columns = columns.astype(np.int32, copy=False)
    rows = Block(torch.from_numpy(edges.offsets), torch.from_numpy(columns), weights, len(positions)).to(kernel.device)
    if group.size == 1:
        return rows

    maps = (torch.from_numpy(place(positions, peer)).to(kernel.device) for peer in range(group.size))
    parts = [kernel.select(rows, None, column_map, width) for column_map, width in zip(maps, widths, strict=True)]
    offsets = offsets_of(swap([part.offsets.diff().int() for part in parts], group))
    values = None if weights is None else swap([part.values for part in parts if part.values is not None], group)
    return Block(offsets, swap([part.columns for part in parts], group), values, widths[group.rank])


def swap(parts: Sequence[Tensor], group: Communicator) -> Tensor:
    """Send `parts[p]` to peer p, and return what the peers sent, joined in rank order."""
    return exchange(group, parts, kind="adjacency")[0]
