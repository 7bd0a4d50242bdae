"""Normalisation with statistics over the vertices of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.summa import unwatched


def batch_norm(
    grid: Grid,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm` on the rows of all ranks together. Collective in training."""
    if x.dim() != 2:
        raise UsageError(f"batch norm over a graph takes one row per vertex, not shape {list(x.shape)}")
    with unwatched(), grid.timer.phase("normalisation"):
        if not training:
            return functional.batch_norm(x, running_mean, running_var, weight, bias, False, 0.0, eps)
        count, mean, variance = _moments(x.detach(), grid)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        return _Standardise.apply(x, weight, bias, mean.float(), variance.float(), count, eps, grid)


def run_batch_norm(module: nn.BatchNorm1d, x: Tensor, grid: Grid) -> Tensor:
    """What calling the module does, over all ranks."""
    tracking = module.training and module.track_running_stats
    momentum = module.momentum or 0.0
    if tracking and module.num_batches_tracked is not None:
        module.num_batches_tracked += 1
        if module.momentum is None:
            momentum = 1 / float(module.num_batches_tracked)
    running = (module.running_mean, module.running_var) if tracking or not module.training else (None, None)
    from_batch = module.training or module.running_mean is None
    return batch_norm(grid, x, *running, module.weight, module.bias, from_batch, momentum, module.eps)


def graph_layer_norm(grid: Grid, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """PyG's `LayerNorm(mode="graph")`: one mean and one deviation for the whole matrix. Collective."""
    with unwatched(), grid.timer.phase("normalisation"):
        size, total = _Total.apply(torch.stack([x.new_tensor(x.numel(), dtype=torch.float64), x.sum().double()]), grid)
        x = x - total / size
        out = x / ((_Total.apply(x.square().sum().double(), grid) / size).sqrt() + eps)
        return out if weight is None or bias is None else torch.addcmul(bias, out, weight).to(x.dtype)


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
        weight: Tensor | None,
        bias: Tensor | None,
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
                scale = inverse if weight is None else inverse * weight
                x_gradient = standard.mul_(-means[0]).sub_(means[1]).add_(gradient).mul_(scale).to(x.dtype)
        # The parameters get this rank's share, like all others.
        shares = [share if needed else None for share, needed in zip(own, ctx.needs_input_grad[1:3], strict=True)]
        return x_gradient, *shares, None, None, None, None, None


class _Total(torch.autograd.Function):
    """A sum over ranks that every rank's share of the loss depends on."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grid: Grid) -> Tensor:
        ctx.grid = grid
        total = value.clone(memory_format=torch.contiguous_format)
        grid.world.all_reduce(total, kind="activations").wait()
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.grid), None


class _BatchNorm(nn.Module):
    """Under the keys of PyG's `BatchNorm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.module = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        return run_batch_norm(self.module, x, grid)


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
