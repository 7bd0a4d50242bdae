"""Holds a back end against the torch twin on the CPU, on a small case that reaches each of its routines."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dgcn.kernels.attention import Attention, EdgeDropout, Score
from dgcn.kernels.base import Block, DropoutMask, Epilogue, Kernel, NeighbourKernel, Neighbours, Norm, Scales
from dgcn.kernels.blocks import offsets_of, transpose
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_neighbours import TorchNeighbours

_ROWS, _COLUMNS, _WIDTH, _OUTPUTS = 140, 1000, 41, 128
_CPU = torch.device("cpu")
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 0.03}
"""Of a result's largest value. A float32 product that lost its accuracy to tf32 is off by 2e-4 or more."""


Results = Iterator[tuple[str, Tensor]]


def first_difference(kernel: Kernel, dtype: torch.dtype) -> str | None:
    """The first operation whose result is not the twin's, in words."""
    return _first_difference(results(kernel, dtype), results(TorchKernel(_CPU), dtype), kernel.device, dtype)


def first_difference_on_neighbours(kernel: NeighbourKernel, device: torch.device) -> str | None:
    ours, twins = neighbour_results(kernel, device), neighbour_results(TorchNeighbours(), _CPU)
    return _first_difference(ours, twins, device, torch.float32)


def _first_difference(ours: Results, twins: Results, device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
        for (name, actual), (_, expected) in zip(ours, twins, strict=True):
            tolerance = _TOLERANCES[dtype] if expected.is_floating_point() else 0
            error = float((actual.cpu().double() - expected.double()).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return f"its {name} differs from torch's by {error:.0e} of the largest value"
    return None


def results(kernel: Kernel, dtype: torch.dtype) -> Results:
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
        epilogue = Epilogue(floats(_WIDTH), True, dropout, out, 2.0, out)
        kernel.prepare(Block(offsets, columns, values, _COLUMNS)).multiply(x, total, scales, epilogue, add=True)
        yield name, total

    yield "sampled product", kernel.sample(Block(offsets, columns, None, _COLUMNS), out.float(), x.float())
    yield "dense product", kernel.linear(out, floats(_OUTPUTS, _WIDTH), Epilogue(floats(_OUTPUTS), True, dropout))
    yield "weight gradient", kernel.weight_gradient(matrix(600, _OUTPUTS), x[:600])
    yield from zip(("loss", "loss's gradient"), kernel.cross_entropy(out, index % _WIDTH - 1, 0.5), strict=True)
    moments = floats(2, _WIDTH).abs() + 0.5
    for name, fixed in (("layer norm", None), ("batch norm", moments)):
        norm, activation = Norm(floats(_WIDTH), floats(_WIDTH), 1e-5, fixed), Epilogue(relu=True, dropout=dropout)
        yield name, kernel.normalise(out, norm, activation)
        of_rows = torch.empty_like(out)
        yield f"{name}'s gradient", kernel.norm_gradients(x[:_ROWS], out, norm, activation, of_rows, fixed, out)
        yield f"{name}'s gradient", of_rows
    yield "quantiser", (packed := kernel.quantise_rows(out, 4, key))
    yield "dequantiser", kernel.dequantise_rows(packed, _WIDTH, 4)
    kernel.add_rows(total := x.float().clone(), index, out, scale)
    yield "sum of rows", total


def neighbour_results(kernel: NeighbourKernel, device: torch.device, heads: int = 4, width: int = 40) -> Results:
    generator = torch.Generator().manual_seed(0)

    def floats(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    # Rows of one entry to hundreds.
    pattern = floats(_ROWS // 2, _COLUMNS // 4) < torch.arange(_ROWS // 2, device=device)[:, None] / 16 - 3
    pattern[:, 0] = True
    rows, columns = (floats(size).argsort() for size in pattern.shape)
    block = Block(offsets_of(pattern.sum(1)), pattern.nonzero()[:, 1].int(), None, len(columns))
    forward, backward = Neighbours(block, rows, columns), Neighbours(transpose(block), columns, rows)
    queries, values = floats(len(rows), width), floats(len(columns), width)
    mask = EdgeDropout(0.5, torch.tensor(2**62 + 1, device=device)).mask(rows, columns)
    for score in (
        Score("additive", heads, 0.2),
        Score("rectified", heads, 0.2, floats(width) / 4),
        Score("dot", heads),
    ):
        name, scored = f"{score.kind} attention", heads if score.kind == "additive" else width
        attention = Attention(score, queries[:, :scored], values[:, :scored], values, mask)
        part = kernel.attend(forward, attention, score.kind == "additive")
        yield name, part.means if part.tilted is None else part.means + part.tilted
        operands = attention, queries, part.statistics[:, :heads].repeat(1, 3)
        yield f"{name}'s gradient", torch.cat(kernel.gradients(backward, *operands, by_source=True), 1)
        if score.kind != "additive":
            yield f"{name}'s gradient", kernel.gradients(forward, *operands, by_source=False)[0]
    yield "maximum", (largest := kernel.maximum(forward, values))
    yield "count of ties", kernel.sum_ties(forward, largest, values, None)
    yield "sum over ties", kernel.sum_ties(backward, values, largest, queries)
