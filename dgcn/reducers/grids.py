"""From values to signed whole levels: a scale, a grid and a rounding."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from dgcn._util.bits import round_stochastic

Norm = Literal["l2", "max"]
Spacing = Literal["uniform", "pow2"]

_EXPONENT_BITS = 0x7F800000


def scale_of(x: Tensor, norm: Norm) -> Tensor:
    """Infinite unless x is finite, since a MAX all-reduce may drop a NaN."""
    lowest, highest = torch.aminmax(x)
    scale = torch.maximum(lowest.abs(), highest.abs())
    if norm == "l2":  # of x / max|x|, whose squares can neither overflow nor vanish
        scale = (scale * torch.linalg.vector_norm(x / scale.where(scale != 0, 1))).clamp(max=torch.finfo(x.dtype).max)
    return scale.nan_to_num(torch.inf, torch.inf)


def in_units_of(scale: Tensor, x: Tensor) -> Tensor:
    """x / scale, or zeros if the scale is zero or infinite. Multiplying back then gives zeros or NaN."""
    return (x / scale).nan_to_num_(0)


def top_level(grid: Spacing, bits: int) -> int:
    """The level that stands for the scale itself."""
    return 2**bits if grid == "pow2" else 2**bits - 1


def round_to(grid: Spacing, values: Tensor, generator: torch.Generator | None) -> Tensor:
    """To whole numbers, or to 0 and powers of two; stochastically, or toward zero without a generator."""
    if grid == "pow2":
        # The float's own exponent: a floored logarithm rounds up just below a power of two.
        spacing = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
        return round_to("uniform", values / spacing, generator).mul_(spacing)
    if generator is None:
        return values.trunc()
    return round_stochastic(values, torch.rand(values.shape, generator=generator, device=values.device))
