"""The simple graph convolution."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Linear

from dgcn.graph import Edges
from dgcn.kernels import Epilogue
from dgcn.nn.layer import NormalisedLayer, apply_linear, is_plain, or_generic
from dgcn.summa import DenseStep, SparseStep


class SGConv(NormalisedLayer):
    """The layer of "Simplifying Graph Convolutional Networks" (Wu et al. 2019).

    X' = Â^K·X·Wᵀ + b, with the Â of `GCNConv`.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        K: the number of hops.
        cached: keep Â^K·X from the first call on a graph.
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
        K: int = 1,
        cached: bool = False,
        add_self_loops: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, add_self_loops, True, False, **kwargs)
        self.in_channels, self.out_channels, self.K = self._width(in_channels), out_channels, K
        self.lin = Linear(self.in_channels, out_channels, bias=bias)

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        self._cache = None

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view, lin = self._view(edge_index, edge_weight), self.lin
        products = [SparseStep(view.flow, self._operator(view))] * self.K
        if self.cached:
            return apply_linear(lin, self._cached(view, lambda: view.run(x, products, training=False)), view)
        if not is_plain(lin):
            return apply_linear(lin, view.run(x, products, training=self.training), view)
        steps: list[DenseStep | SparseStep] = [*products, DenseStep(lin.weight, Epilogue(lin.bias))]
        if self.K and self.out_channels < self.in_channels:
            steps = [DenseStep(lin.weight), *products[1:], replace(products[0], epilogue=Epilogue(lin.bias))]
        return view.run(x, steps, training=self.training)
