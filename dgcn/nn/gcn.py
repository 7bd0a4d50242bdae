"""The graph convolution of Kipf and Welling (2017), and the model made of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from dgcn.errors import UsageError
from dgcn.graph import Graph, as_hop
from dgcn.nn.chain import Activation, Dense, Sparse, run_chain
from dgcn.nn.dropout import apply_mask, check_rate, draw_mask
from dgcn.summa.hop import Hop
from dgcn.summa.operators import Operator, Symmetric


class GCNConv(nn.Module):
    """X' = D^-1/2 (A + I) D^-1/2 X Wᵀ + b, with the arguments and state-dict keys of PyG's layer."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.operator: Operator = Symmetric()
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.lin.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, graph: Graph | Hop) -> Tensor:
        return run_chain(x, self._steps(x, as_hop(graph), None), training=self.training)

    def _steps(self, x: Tensor | None, hop: Hop, activation: Activation | None) -> list[Dense | Sparse]:
        """Aggregate on the narrower side, unless the product of `x` is a constant."""
        free = x is not None and hop.has_constant_product(x, self.operator, training=self.training)
        if free or self.in_channels <= self.out_channels:
            return [Sparse(hop, self.operator), Dense(hop.local, self.lin.weight, self.bias, activation)]
        return [Dense(hop.local, self.lin.weight), Sparse(hop, self.operator, self.bias, activation)]


class GCN(nn.Module):
    """`GCNConv` layers with ReLU and dropout between them, under the keys of `torch_geometric.nn.models.GCN`."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise UsageError(f"a model needs at least one layer, not {num_layers}")
        widths = [in_channels, *[hidden_channels] * (num_layers - 1), out_channels or hidden_channels]
        self.num_layers = num_layers
        self.dropout, self.input_dropout = check_rate(dropout), check_rate(input_dropout)
        self.convs = nn.ModuleList(GCNConv(inputs, outputs, bias) for inputs, outputs in pairwise(widths))

    def forward(self, x: Tensor, graph: Graph | Sequence[Hop]) -> Tensor:
        """Given `graph.hops(mask, num_layers)`, only the last hop's outputs are computed and returned."""
        hops = [as_hop(graph)] * self.num_layers if isinstance(graph, Graph) else graph
        local = hops[0].local
        if hops[0].input_rows is not None:
            x = x[hops[0].input_rows]
        if self.training:
            x = apply_mask(x, local, draw_mask(local, hops[0].input_origins, self.input_dropout))
        steps: list[Dense | Sparse] = []
        for depth, (conv, hop) in enumerate(zip(self.convs, hops, strict=True), 1):
            assert isinstance(conv, GCNConv)
            activation = None
            if depth < self.num_layers:
                activation = Activation(draw_mask(local, hop.output_origins, self.dropout) if self.training else None)
            steps += conv._steps(None if steps else x, hop, activation)
        return run_chain(x, steps, training=self.training)
