"""The simple spectral graph convolution."""

from __future__ import annotations

from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import Linear

from dgcn.graph import Edges
from dgcn.nn.layer import NormalisedLayer, apply_linear, or_generic


class SSGConv(NormalisedLayer):
    """The layer of "Simple Spectral Graph Convolution" (Zhu and Koniusz 2021).

    X' = (alpha·X + (1 − alpha) / K · Σₖ Âᵏ·X)·Wᵀ + b, for k from 1 to K, with the Â of `GCNConv`.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        alpha: the share of X itself.
        K: the number of hops.
        cached: keep the sum from the first call on a graph.
        add_self_loops: False leaves out I.
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        The output is `[n, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        alpha: float,
        K: int = 1,
        cached: bool = False,
        add_self_loops: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, True, False, **kwargs)
        self.in_channels, self.out_channels, self.alpha, self.K = self._width(in_channels), out_channels, alpha, K
        self.lin = Linear(self.in_channels, out_channels, bias=bias)

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        self._cache = None

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view = self._view(edge_index, edge_weight)

        def smoothed() -> Tensor:
            total = x * self.alpha
            for hop in islice(self._hops(x, view), 1, self.K + 1):
                total = total.add(hop, alpha=(1 - self.alpha) / self.K)
            return total

        return apply_linear(self.lin, self._cached(view, smoothed) if self.cached else smoothed(), view)
