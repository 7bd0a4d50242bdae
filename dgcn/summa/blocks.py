"""Turn each rank's rows of A into its block, by one exchange in the row group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dgcn.comm import Communicator, exchange
from dgcn.kernels import Block, Kernel
from dgcn.kernels.blocks import offsets_of
from dgcn.partition.source import EdgeRows

Placement = Callable[[Tensor, int], Tensor]
"""(ascending vertex positions as int32, peer) → each one's column in that peer's block as int32, or −1."""


def rows_on(device: torch.device, edges: EdgeRows, num_vertices: int) -> Block:
    """A rank's rows of A. This is their one copy to the device, which does all further work on the entries."""
    weights = None if edges.weights is None else torch.from_numpy(edges.weights)
    return Block(torch.from_numpy(edges.offsets), torch.from_numpy(edges.columns), weights, num_vertices).to(device)


def deliver_block(rows: Block, place: Placement, widths: Sequence[int], group: Communicator, kernel: Kernel) -> Block:
    """Give peer p the columns that `place` assigns to it, `widths[p]` in all; stack what arrives in rank order."""
    if group.size == 1:
        return rows
    # On a large grid, even a map of all vertices outweighs a slice.
    if rows.num_entries < rows.num_columns:
        positions, columns = rows.columns.unique(return_inverse=True)
        rows = Block(rows.offsets, columns.int(), rows.values, len(positions))
    else:
        positions = torch.arange(rows.num_columns, dtype=torch.int32, device=kernel.device)

    maps = (place(positions, peer) for peer in range(group.size))
    parts = [kernel.select(rows, None, column_map, width) for column_map, width in zip(maps, widths, strict=True)]
    offsets = offsets_of(swap([part.offsets.diff().int() for part in parts], group))
    values = None if rows.values is None else swap([part.values for part in parts if part.values is not None], group)
    return Block(offsets, swap([part.columns for part in parts], group), values, widths[group.rank])


def swap(parts: Sequence[Tensor], group: Communicator) -> Tensor:
    """Send `parts[p]` to peer p, and return what the peers sent, joined in rank order."""
    return exchange(group, parts, kind="adjacency")[0]
