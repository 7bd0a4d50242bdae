"""The convolution by Chebyshev polynomials."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList, Parameter, init

from dgcn.errors import UsageError
from dgcn.graph import Edges
from dgcn.nn.layer import GraphLayer, apply_linear, or_generic, uses_weights, view_of, with_bias
from dgcn.summa import BySource, Laplacian


class ChebConv(GraphLayer):
    """The layer of "Convolutional Neural Networks on Graphs with Fast Localized Spectral Filtering" (Defferrard,
    Bresson and Vandergheynst 2016).

    X' = Σₖ Tₖ(2·L / lambda_max − I)·X·Wₖᵀ + b, over the first K Chebyshev polynomials. As in PyG, the Laplacian L is
    normalised by out-degrees, and leaves out the graph's self-loops.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        K: the number of polynomials.
        normalization: "sym" or "rw".
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`;
        edge_weight, the graph's `edge_weight` or None.
        batch must be None. lambda_max is one number, by default 2, which needs weights that are not negative.
        The output is `[n, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: str | None = "sym",
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if K < 1:
            raise UsageError(f"ChebConv needs K of at least 1, not {K}")
        if normalization not in ("sym", "rw"):
            raise self._refusal(f"normalization={normalization!r}", "it takes sym or rw")
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.normalization: Any = normalization
        self.lins: Any = ModuleList(Linear(self.in_channels, out_channels, bias=False) for _ in range(K))
        self.bias = Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for lin in self.lins:
            init.xavier_uniform_(lin.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    @or_generic
    def forward(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: Tensor | float | None = None,
    ) -> Tensor:
        self._check(x, self.in_channels)
        view = view_of(edge_index, edge_weight)
        largest = torch.as_tensor(2.0 if lambda_max is None else lambda_max)
        if batch is not None or largest.numel() != 1 or largest.requires_grad or not largest > 0:
            raise self._refusal("batch or this lambda_max", "it takes one graph, and a positive constant")
        if view.graph.form != "edge_index" or view.is_reversed:
            raise self._refusal("these edges", "it takes the graph's edge_index")
        if lambda_max is None and uses_weights(view) and view.flow.adjacency.has_negative_weights:
            raise self._refusal("negative weights", "give lambda_max")
        operator = BySource(Laplacian(uses_weights(view), self.normalization, 2 / float(largest)), reverses=False)
        before, term, out = None, x, apply_linear(self.lins[0], x, view)
        for lin in self.lins[1:]:
            product = self._aggregate(term, view, operator)
            before, term = term, product if before is None else 2 * product - before
            out = out + apply_linear(lin, term, view)
        return with_bias(out, self.bias)
