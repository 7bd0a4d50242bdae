"""Holds a back end against the torch twin on the CPU, on a small case that reaches each of its routines."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dgcn.kernels.base import Block, DropoutMask, Epilogue, Kernel, Scales
from dgcn.kernels.blocks import offsets_of
from dgcn.kernels.torch_kernel import TorchKernel

_ROWS, _COLUMNS, _WIDTH, _OUTPUTS = 140, 1000, 41, 128
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 0.03}
"""Of a result's largest value. A float32 product that lost its accuracy to tf32 is off by 2e-4 or more."""


def first_difference(kernel: Kernel, dtype: torch.dtype) -> str | None:
    """The first operation whose result is not the twin's, in words."""
    twin = TorchKernel(torch.device("cpu"))
    with torch.autocast(kernel.device.type, enabled=False), torch.autocast("cpu", enabled=False):
        for (name, actual), (_, expected) in zip(results(kernel, dtype), results(twin, dtype), strict=True):
            tolerance = _TOLERANCES[dtype] if expected.is_floating_point() else 0
            error = float((actual.cpu().double() - expected.double()).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return f"its {name} differs from torch's by {error:.0e} of the largest value"
    return None


def results(kernel: Kernel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    generator, device = torch.Generator().manual_seed(0), kernel.device

    def floats(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def matrix(rows: int, width: int) -> Tensor:
        return floats(rows, width).to(dtype)

    # Dense tiles, scattered entries, and a row that is long even without its tiles.
    densities = torch.full((_ROWS, _COLUMNS), 0.002, device="cpu")
    densities[:, :100], densities[0] = 0.6, 0.8
    pattern = (torch.rand(densities.shape, generator=generator, device="cpu") < densities).to(device)
    offsets, columns = offsets_of(pattern.sum(1)), pattern.nonzero()[:, 1].int()
    x, out, index = matrix(_COLUMNS, _WIDTH), matrix(_ROWS, _WIDTH), floats(_COLUMNS).cpu().argsort()[:_ROWS].to(device)
    key, scale = torch.tensor(2**62 + 1, device=device), floats(_COLUMNS)
    scales, dropout = Scales(floats(_ROWS), scale, floats(_ROWS), index), DropoutMask(0.5, key, index << 24)
    for name, values in (("sparse product", None), ("weighted sparse product", floats(len(columns)))):
        total = out.float().clone()
        epilogue = Epilogue(floats(_WIDTH), True, dropout, out, 2.0)
        kernel.prepare(Block(offsets, columns, values, _COLUMNS)).multiply(x, total, scales, epilogue, add=True)
        yield name, total

    yield "dense product", kernel.linear(out, floats(_OUTPUTS, _WIDTH), Epilogue(floats(_OUTPUTS), True, dropout))
    yield "weight gradient", kernel.weight_gradient(matrix(600, _OUTPUTS), x[:600])
    yield from zip(("loss", "loss's gradient"), kernel.cross_entropy(out, index % _WIDTH - 1, 0.5), strict=True)
    yield "quantiser", (packed := kernel.quantise_rows(out, 4, key))
    yield "dequantiser", kernel.dequantise_rows(packed, _WIDTH, 4)
    kernel.add_rows(total := x.float().clone(), index, out, scale)
    yield "sum of rows", total
