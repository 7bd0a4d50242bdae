"""The layer that joins several powers of the adjacency."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, Linear, ModuleList, Parameter, init

from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, apply_linear, or_generic, reset_children, view_of, with_bias


class MixHopConv(NormalisedLayer):
    """The layer of "MixHop: Higher-Order Graph Convolutional Architectures via Sparsified Neighborhood Mixing"
    (Abu-El-Haija et al. 2019).

    X' joins the columns of Âᵖ·X·Wₚᵀ for each power p, with the Â of `GCNConv`, and adds b.

    Args:
        in_channels: the width of the input.
        out_channels: the width for each power.
        powers: by default 0, 1 and 2.
        add_self_loops: False leaves out I.
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, len(powers) · out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        powers: list[int] | None = None,
        add_self_loops: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(False, add_self_loops, True, False, **kwargs)
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.powers = [0, 1, 2] if powers is None else powers
        self.lins = ModuleList(Identity() for _ in range(max(self.powers) + 1))
        for power in self.powers:
            self.lins[power] = Linear(self.in_channels, out_channels, bias=False)
        self.bias = Parameter(torch.zeros(len(self.powers) * out_channels)) if bias else None

    def reset_parameters(self) -> None:
        reset_children(self)
        if self.bias is not None:
            init.zeros_(self.bias)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view = view_of(edge_index, edge_weight)
        outs = [apply_linear(lin, hop, view) for lin, hop in zip(self.lins, self._hops(x, view), strict=False)]
        return with_bias(torch.cat([outs[power] for power in self.powers], 1), self.bias)
