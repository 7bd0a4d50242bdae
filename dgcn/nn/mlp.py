"""The perceptron inside GIN and APPNP."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from dgcn.graph import GraphView
from dgcn.nn.layer import apply_linear
from dgcn.nn.norms import make_norms, norm_and_activation
from dgcn.nn.recompute import State, run_stages


class MLP(nn.Module):
    """Linear layers with norm, ReLU and dropout between them, under the keys of PyG's `MLP`."""

    def __init__(self, widths: Sequence[int], norm: str | None, *, relu: bool = True) -> None:
        super().__init__()
        self.lins = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.norms = make_norms(norm, widths[1], len(widths) - 2)
        self.relu = relu

    def forward(
        self, x: Tensor, view: GraphView, origins: Tensor, rate: float = 0.0, recompute: bool = False
    ) -> Tensor:
        return apply_linear(self.lins[-1], self.hidden(x, view, origins, rate, recompute), view)

    def hidden(self, x: Tensor, view: GraphView, origins: Tensor, rate: float, recompute: bool) -> Tensor:
        def layer(lin: nn.Module, norm: nn.Module, x: Tensor) -> State:
            return (norm_and_activation(apply_linear(lin, x, view), norm, view, origins, rate, relu=self.relu),)

        stages = [partial(layer, *pair) for pair in zip(self.lins, self.norms, strict=False)]
        return run_stages(stages, (x,), self, view.graph, recompute)[0]
