"""The norms between a model's layers. Batch statistics are over the vertices of all ranks."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from dgcn.errors import UsageError
from dgcn.graph import GraphView
from dgcn.kernels import NO_EPILOGUE, Epilogue
from dgcn.nn.layer import is_plain
from dgcn.sharded import ShardedTensor
from dgcn.summa import NormStep


class _BatchNorm(nn.Module):
    """Under the keys of PyG's `BatchNorm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.module = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, view: GraphView) -> Tensor:
        if isinstance(x, ShardedTensor):
            return self.module(x)
        return view.run(x, [self.step(view, NO_EPILOGUE)], training=self.training)

    def step(self, view: GraphView, activation: Epilogue) -> NormStep:
        module = self.module
        return NormStep(activation, module.weight, module.bias, module.eps, (module, view.graph.grid.world))


class _VertexNorm(nn.LayerNorm):
    """PyG's `LayerNorm(mode="node")`."""

    def forward(self, x: Tensor, view: GraphView) -> Tensor:  # type: ignore[override]
        return view.run(x, [self.step(view, NO_EPILOGUE)], training=self.training)

    def step(self, view: GraphView, activation: Epilogue) -> NormStep:
        return NormStep(activation, self.weight, self.bias, self.eps)


class _NoNorm(nn.Module):
    def forward(self, x: Tensor, view: GraphView) -> Tensor:
        return x

    def step(self, view: GraphView, activation: Epilogue) -> NormStep:
        return NormStep(activation)


def make_norms(kind: str | None, channels: int, count: int) -> nn.ModuleList:
    """Modules that take (x, view)."""
    makers: dict[str | None, Any] = {None: lambda _: _NoNorm(), "layer": _VertexNorm, "batch": _BatchNorm}
    if kind not in makers:
        raise UsageError(f"norm is 'layer', 'batch' or None, not {kind!r}")
    return nn.ModuleList(makers[kind](channels) for _ in range(count))


def is_fusable(norm: nn.Module) -> bool:
    """Whether its `step` may stand in for a call, which would run any hooks."""
    if is_plain(norm, "_BatchNorm"):
        return all(is_plain(module, "BatchNorm1d") for module in norm.children())
    return is_plain(norm, "_VertexNorm") or is_plain(norm, "_NoNorm")


def norm_and_activation(x: Tensor, norm: Any, view: GraphView, origins: Tensor, rate: float, *, relu: bool) -> Tensor:
    """Of the rows of the vertices `origins`: the norm, ReLU, and dropout at `rate`."""
    if isinstance(norm, _NoNorm) or not is_fusable(norm):
        return view.activate(norm(x, view), origins, rate, relu=relu)
    return view.run(x, [norm.step(view, view.activation(origins, rate, relu=relu))], training=norm.training)
