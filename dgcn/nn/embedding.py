"""A learned vector for each vertex."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dgcn.comm import gather_json
from dgcn.comm.sharded import ShardedParameter
from dgcn.errors import UsageError
from dgcn.graph import Graph
from dgcn.graph.vertices import check_kind
from dgcn.kernels.noise import NOISE_BITS, counter_noise

_ROWS_AT_ONCE = 2**14


class VertexEmbedding(nn.Module):
    """A learned vector for each vertex: `torch.nn.Embedding(graph.num_vertices, width).weight`, sharded by rows.

        x_v = E[v], where E[v, j] starts from N(0, std²) as a function of the seed, j and v's original index alone

    So the table is the same on every grid, and a rank holds only the rows of its slice. Reducers skip them: each
    backward pass leaves their exact gradient in `.grad` at once, also with double buffering. Building is collective.

    `weight`, also in `state_dict()`, is this rank's rows, and `graph.gather(weight)` is the whole table. Anything that
    combines the rows, such as `clip_grad_norm_`, sees only this rank's.

    Args:
        graph: from `dgcn.distribute`.
        width: the length of each vector.
        std: the standard deviation of the initial values.
        seed: of the initial values. By default rank 0 draws one from torch's generator, so that two tables differ.

    Shapes:
        input: none
        output: (n, width), a row for each row of `graph.x`
    """

    def __init__(self, graph: Graph, width: int, *, std: float = 1.0, seed: int | None = None) -> None:
        super().__init__()
        check_kind(graph, Graph, "dgcn.distribute")
        if width < 1 or not 0 <= std < torch.inf:
            raise UsageError(f"an embedding needs a width of at least 1 and a finite std >= 0, not {width} and {std}")
        self.std, self.seed, self._grid = std, seed, graph.grid
        rows = torch.empty(len(graph.origins), width, device=graph.grid.device)
        self.weight = ShardedParameter(rows, graph.origins, graph.num_vertices)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the initial values again. Collective."""
        key = gather_json(self._grid.world, int(torch.randint(2**62, ())) if self.seed is None else self.seed)[0]
        table, origins = self.weight.detach(), self.weight.origins
        for rows, ids in zip(table.split(_ROWS_AT_ONCE), origins.split(_ROWS_AT_ONCE), strict=True):
            uniform = (counter_noise(key % 2**63, ids, 0, table.shape[1]).double() + 0.5) / 2**NOISE_BITS
            rows.copy_(torch.special.ndtri(uniform) * self.std)

    def forward(self) -> Tensor:
        if not isinstance(self.weight, ShardedParameter):  # reducers would add up the rows of different vertices
            raise UsageError("a VertexEmbedding's weight was replaced; write into it with weight.data.copy_(rows)")
        return self.weight.view_as(self.weight)  # a plain tensor, which dropout knows to have a row for each vertex
