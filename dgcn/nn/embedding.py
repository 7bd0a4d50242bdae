"""A learned vector for each vertex."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dgcn.comm import gather_json, meet
from dgcn.comm.sharded import ShardedParameter, is_replica
from dgcn.errors import UsageError
from dgcn.graph import Graph, LocalGraph, local_graph
from dgcn.kernels.noise import NOISE_BITS, counter_noise
from dgcn.sharded import part_of

_ROWS_AT_ONCE = 2**14


class VertexEmbedding(nn.Module):
    """A learned vector for each vertex: `torch.nn.Embedding(graph.num_vertices, width).weight`, sharded by rows.

        x_v = E[v], where E[v, j] starts from N(0, std²) as a function of the seed, j and v's original index alone

    So the table is the same on every grid, and a rank holds only the rows of its slice. Reducers skip them: each
    backward pass leaves their exact gradient in `.grad` at once, also with double buffering. Building is collective.

    `weight` is a sharded tensor, so saving the `state_dict()` is collective too, and writes the whole table.

    Args:
        graph: from `dgcn.distribute`.
        width: the length of each vector.
        std: the standard deviation of the initial values.
        seed: of the initial values. By default rank 0 draws one from torch's generator, so that two tables differ.

    Shapes:
        input: none
        output: (n, width), a row for each row of `graph.x`
    """

    def __init__(self, graph: Graph | LocalGraph, width: int, *, std: float = 1.0, seed: int | None = None) -> None:
        super().__init__()
        local = graph if isinstance(graph, LocalGraph) else local_graph(graph)
        if width < 1 or not 0 <= std < torch.inf:
            raise UsageError(f"an embedding needs a width of at least 1 and a finite std >= 0, not {width} and {std}")
        self.std, self.seed, self._grid, self._origins = std, seed, local.grid, local.origins
        rows = torch.empty(len(local.origins), width, device=local.grid.device)
        if isinstance(graph, LocalGraph):
            self.weight: nn.Parameter = ShardedParameter(rows, local.origins, local.facts.num_vertices)
        else:
            self.weight = nn.Parameter(graph.origins.new_empty(graph.num_vertices, width, dtype=rows.dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the initial values again. Collective."""
        meet(self._grid.world, "drawing an embedding")
        key = gather_json(self._grid.world, int(torch.randint(2**62, ())) if self.seed is None else self.seed)[0]
        table = part_of(self.weight.detach()).local
        for rows, ids in zip(table.split(_ROWS_AT_ONCE), self._origins.split(_ROWS_AT_ONCE), strict=True):
            uniform = (counter_noise(key % 2**63, ids, 0, table.shape[1]).double() + 0.5) / 2**NOISE_BITS
            rows.copy_(torch.special.ndtri(uniform))
        self.weight.detach().mul_(self.std)  # through the sharded tensor, which thus learns of the write

    def forward(self) -> Tensor:
        if is_replica(self.weight):
            raise UsageError("a VertexEmbedding's weight was replaced; write into it with weight.data.copy_(rows)")
        return self.weight
