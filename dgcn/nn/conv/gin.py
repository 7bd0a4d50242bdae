"""The graph isomorphism layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, init

from dgcn.graph import Edges
from dgcn.nn.layer import GraphLayer, or_generic, reset_children, view_of
from dgcn.nn.mlp import MLP


class GINConv(GraphLayer):
    """The layer of "How Powerful are Graph Neural Networks?" (Xu et al. 2019).

    x'ᵢ = nn((1 + ε)·xᵢ + Σ xⱼ), over the edges j → i.

    Args:
        nn: a network that treats each row alone.
        eps: the first value of ε.
        train_eps: learn ε.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`.
        The output is that of `nn`.
    """

    aggregations = ("add", "sum", "mean")
    eps: Tensor

    def __init__(self, nn: Callable[..., Tensor], eps: float = 0.0, train_eps: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.nn, self.initial_eps = nn, eps
        if train_eps:
            self.eps = Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_children(self)
        init.constant_(self.eps, self.initial_eps)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, size: Any = None) -> Tensor:
        self._check(x, size=size)
        view = view_of(edge_index)
        total = self._aggregate(x, view, self._aggregation(view, takes_weights=False))
        x = torch.addcmul(total, view.keep(x), (1 + self.eps).to(x.dtype))
        return self.nn(x, view, view.flow.output_origins) if isinstance(self.nn, MLP) else self.nn(x)
