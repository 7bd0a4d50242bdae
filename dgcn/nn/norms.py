"""Normalisation with statistics over the vertices of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.sharded import ShardedTensor


def _batch_norm(module: nn.BatchNorm1d, x: Tensor, grid: Grid) -> Tensor:
    """What calling the module in training does, on the rows of all ranks together."""
    assert module.running_mean is not None and module.running_var is not None and module.momentum is not None
    assert module.num_batches_tracked is not None
    count, mean, variance = _moments(x.detach(), grid)
    module.num_batches_tracked += 1
    module.running_mean.lerp_(mean.float(), module.momentum)
    module.running_var.lerp_((variance * count / (count - 1)).float(), module.momentum)
    return _Standardise.apply(x, module.weight, module.bias, mean.float(), variance.float(), count, module.eps, grid)


def _moments(x: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """The count, and each column's mean and biased variance. Ranks centre their own rows first, for accuracy."""
    sums = x.new_zeros(3, x.shape[1], dtype=torch.float64)
    if len(x):
        mean, variance = (part.double() for part in torch.batch_norm_update_stats(x.float(), None, None, 0.0))
        sums = len(x) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    grid.world.all_reduce(sums, kind="activations").wait()
    count = sums[0, 0]
    if x.is_cpu and count < 2:
        raise UsageError("batch norm needs at least two vertices to train on")
    mean = sums[1] / count
    return count, mean, (sums[2] / count - mean.square()).clamp(min=0)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        grid: Grid,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps, ctx.grid = eps, grid
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        with ctx.grid.timer.phase("normalisation"):
            inverse = (variance + ctx.eps).rsqrt()
            standard = (x - mean).mul_(inverse)
            own = torch.stack([(gradient * standard).sum(0), gradient.sum(0, dtype=standard.dtype)])
            x_gradient = None
            if ctx.needs_input_grad[0]:
                means = (own / count).to(own.dtype)
                ctx.grid.world.all_reduce(means, kind="activations").wait()
                x_gradient = standard.mul_(-means[0]).sub_(means[1]).add_(gradient).mul_(inverse * weight).to(x.dtype)
        # The parameters get this rank's share, like all others.
        shares = [share if needed else None for share, needed in zip(own, ctx.needs_input_grad[1:3], strict=True)]
        return x_gradient, *shares, None, None, None, None, None


class _BatchNorm(nn.Module):
    """Under the keys of PyG's `BatchNorm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.module = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        with grid.timer.phase("normalisation"):
            takes_own_rows = self.module.training and not isinstance(x, ShardedTensor)
            return _batch_norm(self.module, x, grid) if takes_own_rows else self.module(x)


class _VertexNorm(nn.LayerNorm):
    """PyG's `LayerNorm(mode="node")`."""

    def forward(self, x: Tensor, grid: Grid) -> Tensor:  # type: ignore[override]
        with grid.timer.phase("normalisation"):
            return functional.layer_norm(x, x.shape[1:], self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class _NoNorm(nn.Module):
    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        return x


def make_norms(kind: str | None, channels: int, count: int) -> nn.ModuleList:
    """Modules that take (x, grid)."""
    makers: dict[str | None, Any] = {None: lambda _: _NoNorm(), "layer": _VertexNorm, "batch": _BatchNorm}
    if kind not in makers:
        raise UsageError(f"norm is 'layer', 'batch' or None, not {kind!r}")
    return nn.ModuleList(makers[kind](channels) for _ in range(count))
