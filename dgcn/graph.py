"""A graph spread over a grid, as one rank sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.kernels import make_kernel
from dgcn.keys import KeyStream
from dgcn.layout import Layout
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.summa.adjacency import Adjacency
from dgcn.summa.hop import Hop, Slice
from dgcn.summa.wire import Wire

if TYPE_CHECKING:
    from dgcn.grid import Grid
    from dgcn.partition.source import GraphSource


class Graph:
    """This rank's slice of the vertices and its block of the adjacency. Layers take it in place of `edge_index`.

    `x`, `y` and the masks have one row per vertex of the slice, and `origins` holds each row's index in the original
    graph. Building a graph is collective.
    """

    def __init__(
        self,
        grid: Grid,
        source: GraphSource,
        *,
        split: int = 0,
        seed: int = 0,
        kernel: str = "auto",
        dtype: torch.dtype = torch.float32,
        activation_bits: int = 32,
        overlap: bool = True,
    ) -> None:
        self.grid = grid
        self.facts = facts = source.facts
        layout = Layout(grid.shape, tuple(source.slice_bounds(grid.size)))
        self.positions = span = range(layout.bounds[grid.rank], layout.bounds[grid.rank + 1])
        """The slice, in the source's vertex order."""

        with together(grid.world):
            if not 0 <= split < max(1, facts.num_splits):
                raise UsageError(f"there is no split {split}: the graph has {facts.num_splits}, counted from 0")
            if activation_bits not in (32, 16, 8, 4, 2):
                raise UsageError(f"activations travel in 32, 16, 8, 4 or 2 bits, not {activation_bits}")
            self.kernel = make_kernel(_kernel_for(kernel, dtype), grid.device)
            vertices = source.read_vertices(span.start, span.stop)
            edges = source.read_edges(span.start, span.stop)
        with grid.timer.phase("delivering the adjacency"):
            adjacency = Adjacency(grid, layout, self.kernel, facts, edges, torch.from_numpy(vertices.communities))
        del edges
        with together(grid.world):
            features = torch.from_numpy(source.read_features(span.start, span.stop)).to(grid.device, dtype)

        self.y = torch.from_numpy(vertices.labels).to(grid.device)
        self.origins = torch.from_numpy(vertices.origins).to(grid.device)
        roles = torch.from_numpy(vertices.splits[:, split]) if facts.num_splits else torch.zeros(len(span))
        self.train_mask, self.val_mask, self.test_mask = (
            (roles == role).to(grid.device) for role in (TRAIN, VALIDATION, TEST)
        )
        wire = Wire(self.kernel, grid.timer, KeyStream(seed, f"rounding {grid.rank}"), overlap, activation_bits)
        self._local = Slice(grid, adjacency, wire, features, self.origins, KeyStream(seed, "dropout"))
        self._whole = Hop(self._local)

    @property
    def x(self) -> Tensor:
        return self._local.features

    @x.setter
    def x(self, features: Tensor) -> None:
        self._local.features = features

    def begin_epoch(self, epoch: int) -> None:
        """Make dropout and rounding depend on the epoch rather than on all earlier calls, as resuming needs."""
        self._local.dropout.seek(epoch)
        self._local.wire.rounding.seek(epoch)

    def hops(self, mask: Tensor, depth: int, *, prune_features: bool = False) -> list[Hop]:
        """One hop for each of `depth` layers, which together compute only what the vertices in `mask` need.

        The first reads all of `x`, or with `prune_features` only its `input_rows`. Collective.
        """
        hops: list[Hop] = []
        with self.grid.timer.phase("planning"):
            outputs = self._whole.subset(mask)
            for remaining in reversed(range(depth)):
                hops.insert(0, self._whole.towards(outputs, prune_inputs=remaining > 0 or prune_features))
                outputs = hops[0].inputs
        return hops

    def __repr__(self) -> str:
        return f"Graph({len(self.positions)} of {self.facts.num_vertices} vertices on {self.grid})"


def as_hop(graph: Graph | Hop) -> Hop:
    if isinstance(graph, Graph):
        return graph._whole
    if isinstance(graph, Hop):
        return graph
    raise UsageError(f"a distributed layer takes a dgcn.Graph in place of edge_index, not a {type(graph).__name__}")


def _kernel_for(name: str, dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return name
    if dtype != torch.bfloat16:
        raise UsageError(f"activations are float32 or bfloat16, not {dtype}")
    if name == "native":
        raise UsageError("the native kernel computes in float32 only; bfloat16 needs the torch kernel")
    return "torch" if name == "auto" else name
