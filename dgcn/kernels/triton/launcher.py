"""Where tensors become the arguments of a launch."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from dgcn.kernels.base import check_shape
from dgcn.kernels.triton.tuning import Tuning

_TYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class Launcher:
    device: torch.device
    tuning: Tuning

    def __call__(self, function: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        if 0 in grid:
            return
        named.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its own default will change
        # Triton launches on the current device, wherever the tensors lie.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            function[grid](*arguments, **named)

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def vector(self, values: Tensor | None, dtype: torch.dtype, length: int, role: str) -> Tensor | None:
        if values is None:
            return None
        check_shape(values, (length,), role)
        return values.detach().to(self.device, dtype).contiguous()

    def row_block(self, width: int) -> tuple[int, int]:
        """The rows and lanes of a program that streams through a matrix."""
        lanes = min(triton.next_power_of_2(max(width, 1)), self.tuning.elements)
        return self.tuning.elements // lanes, lanes


def is_plain(*matrices: Tensor | None) -> bool:
    """Whether a device function can use the matrices where they lie. None is one that is yet to be made."""
    return all(x is None or (x.dtype in _TYPES and x.ndim == 2 and 1 in (x.shape[1], x.stride(1))) for x in matrices)


def plain(x: Tensor) -> Tensor:
    """The matrix, or a plain copy of it."""
    return x if is_plain(x) else x.float().contiguous()
