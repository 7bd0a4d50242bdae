"""The graph convolution."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter, init

from dgcn.errors import UsageError
from dgcn.graph import Edges, GraphView
from dgcn.kernels import NO_EPILOGUE, Epilogue
from dgcn.nn.layer import NormalisedLayer, apply_linear, is_plain, or_generic
from dgcn.summa import SparseStep, Step


class GCNConv(NormalisedLayer):
    """The convolution of "Semi-Supervised Classification with Graph Convolutional Networks" (Kipf and Welling 2017).

    X' = Â·X·Wᵀ + b, where Â = D^-1/2 (A + I) D^-1/2 and D holds the in-degrees of A + I.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        improved: add 2·I, where PyG does.
        cached: accepted for PyG's sake; a graph always keeps its normalisation.
        add_self_loops: False leaves out I; by default as `normalize`.
        normalize: False uses A as it is.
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
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(cached, normalize if add_self_loops is None else add_self_loops, normalize, improved, **kwargs)
        if add_self_loops and not normalize:
            raise UsageError("GCNConv adds self-loops only with normalize=True")
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.lin = Linear(self.in_channels, out_channels, bias=False)
        self.bias = Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.xavier_uniform_(self.lin.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        self._check(x, self.in_channels)
        view = self._view(edge_index, edge_weight)
        if is_plain(self.lin):
            return view.run(x, self._steps(x, view), training=self.training)
        product = SparseStep(view.flow, self._operator(view), Epilogue(self.bias))
        return view.run(apply_linear(self.lin, x, view), [product], training=self.training)

    def _is_chainable(self) -> bool:
        return is_plain(self, "GCNConv") and is_plain(self.lin)

    def _steps(self, x: Tensor | None, view: GraphView, after: Epilogue = NO_EPILOGUE) -> list[Step]:
        return self._project(x, view, self._operator(view), self.lin.weight, replace(after, bias=self.bias))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"
