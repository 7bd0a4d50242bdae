"""The GraphSAGE layer."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Linear, functional

from dgcn.graph import Edges, GraphView
from dgcn.kernels import NO_EPILOGUE, Epilogue
from dgcn.nn.layer import (
    Channels,
    GraphLayer,
    apply_linear,
    is_fusable_root,
    is_plain,
    or_generic,
    reset_children,
    view_of,
    with_root,
)
from dgcn.summa import Extreme, Step


class SAGEConv(GraphLayer):
    """The layer of "Inductive Representation Learning on Large Graphs" (Hamilton, Ying and Leskovec 2017).

    x'ᵢ = W_l·aggr(xⱼ) + b + W_r·xᵢ, over the edges j → i.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        aggr: "mean", "add", "sum", "max" or "min". Edges that tie for the last two share the gradient evenly.
        normalize: scale each output row to length 1.
        root_weight: False leaves out W_r.
        project: pass each xⱼ through a linear layer and ReLU first.
        bias: False leaves out b.
        **kwargs: those of PyG's `MessagePassing`; values that cannot be fused are refused.

    Shapes:
        x `[n, in_channels]`, for the graph's n vertices; edge_index, a `Graph` or its `edge_index`.
        The output is `[n, out_channels]`.
    """

    aggregations = ("mean", "add", "sum", "max", "min")

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr, **kwargs)
        self.in_channels, self.out_channels = self._width(in_channels), out_channels
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        if project:
            self.lin = Linear(self.in_channels, self.in_channels)
        self.lin_l = Linear(self.in_channels, out_channels, bias=bias)
        if root_weight:
            self.lin_r = Linear(self.in_channels, out_channels, bias=False)

    def reset_parameters(self) -> None:
        reset_children(self)

    @or_generic
    def forward(self, x: Tensor, edge_index: Edges, size: Any = None) -> Tensor:
        self._check(x, self.in_channels, size)
        view, root = view_of(edge_index), self._root
        sent = apply_linear(self.lin, x, view).relu() if self.project else x
        if self.aggr in ("max", "min"):
            if view.graph.form != "edge_index":
                raise self._refusal(f"aggr={self.aggr!r}", "it takes the graph's edge_index, and no sparse matrix")
            found = view.extreme(sent, Extreme("max" if self.aggr == "max" else "min"), training=self.training)
            out = with_root(apply_linear(self.lin_l, found, view), root, x, view)
        else:
            out = self._project_with_root(sent, x, view, self._aggregation(view, takes_weights=False), self.lin_l, root)
        return functional.normalize(out, dim=-1) if self.normalize else out

    def _is_chainable(self) -> bool:
        is_product = not (self.project or self.normalize or self.aggr in ("max", "min"))
        return is_product and is_plain(self, "SAGEConv") and is_plain(self.lin_l) and is_fusable_root(self._root)

    def _steps(self, x: Tensor | None, view: GraphView, after: Epilogue = NO_EPILOGUE) -> list[Step]:
        return self._steps_with_root(
            x, view, self._aggregation(view, takes_weights=False), self.lin_l, self._root, after
        )

    @property
    def _root(self) -> Linear | None:
        return self.lin_r if self.root_weight else None
