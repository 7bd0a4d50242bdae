"""Layer and batch norm with the ReLU and dropout after them, in one launch each way. A program holds whole rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import Epilogue, Norm, check_shape
from dgcn.kernels.triton.elements import drop_out, epilogue_arguments, finish, store
from dgcn.kernels.triton.launcher import Launcher, plain


@triton.jit
def _standardise(
    place: tl.tensor, inside: tl.tensor, lanes: tl.tensor, norm: tl.tuple, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The standardised block, its inverse deviations, the weight, and the norm's result. Padding stays zero."""
    weights, biases, moments, eps = norm
    value = tl.load(place, inside, 0.0).to(tl.float32)
    if moments is None:
        gap = tl.where(inside, value - tl.sum(value, 1, keep_dims=True) / WIDTH, 0.0)
        inverse = 1 / tl.sqrt_rn(tl.sum(gap * gap, 1, keep_dims=True) / WIDTH + eps)
    else:
        gap = tl.where(inside, value - tl.load(moments + lanes, lanes < WIDTH, 0.0), 0.0)
        inverse = 1 / tl.sqrt_rn(tl.load(moments + WIDTH + lanes, lanes < WIDTH, 1.0) + eps)
    standard, weight = gap * inverse, tl.load(weights + lanes, lanes < WIDTH, 0.0)
    return standard, inverse, weight, standard * weight + tl.load(biases + lanes, lanes < WIDTH, 0.0)


@triton.jit(do_not_specialize=["count"])
def _normalise(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    norm: tl.tuple,
    activation: tl.tuple,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes, live = tl.arange(0, LANES)[None, :], rows < count
    inside = live & (lanes < WIDTH)
    value = _standardise(x + rows * STRIDE + lanes, inside, lanes, norm, WIDTH)[3]
    store(out + rows * WIDTH + lanes, finish(value, rows, live, lanes, activation, WIDTH), inside)


@triton.jit(do_not_specialize=["count", "span"])
def _norm_gradients(
    gradient: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    norm: tl.tuple,
    activation: tl.tuple,
    last_steps: tl.tuple,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One span of rows, whose column sums go to `parts`."""
    part, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    of_weight, of_bias = tl.full((ROWS, LANES), 0.0, tl.float32), tl.full((ROWS, LANES), 0.0, tl.float32)
    for first in range(0, span, ROWS):
        rows = (part * span + first + tl.arange(0, ROWS))[:, None]
        live = rows < count
        inside = live & (lanes < WIDTH)
        standard, inverse, weight, result = _standardise(x + rows * STRIDES[1] + lanes, inside, lanes, norm, WIDTH)
        passed = tl.load(gradient + rows * STRIDES[0] + lanes, inside, 0.0).to(tl.float32)
        passed = drop_out(passed, rows, live, lanes, activation)
        if activation.RELU:
            passed = tl.where(result > 0, passed, 0.0)
        of_weight += passed * standard
        of_bias += passed
        if out is not None:
            slope = passed * weight
            if norm[2] is None:
                sums = tl.sum(slope, 1, keep_dims=True) + standard * tl.sum(slope * standard, 1, keep_dims=True)
                slope -= sums / WIDTH
            elif means is not None:
                shift = tl.load(means + WIDTH + lanes, lanes < WIDTH, 0.0)
                slope -= (shift + standard * tl.load(means + lanes, lanes < WIDTH, 0.0)) * weight
            store(
                out + rows * STRIDES[2] + lanes, finish(slope * inverse, rows, live, lanes, last_steps, WIDTH), inside
            )
    place = parts + part * (2 * WIDTH) + lanes
    tl.store(place, tl.sum(of_weight, 0, keep_dims=True), lanes < WIDTH)
    tl.store(place + WIDTH, tl.sum(of_bias, 0, keep_dims=True), lanes < WIDTH)


def normalise(launcher: Launcher, x: Tensor, norm: Norm, activation: Epilogue) -> Tensor:
    count, width = x.shape
    out, (rows, lanes) = launcher.new(count, width, dtype=x.dtype), launcher.row_block(width)
    steps = _norm_arguments(launcher, norm, width), epilogue_arguments(launcher, activation, count, width)
    launcher(_normalise, (triton.cdiv(count, rows),), x, out, count, *steps, width, x.stride(0), rows, lanes)
    return out


def gradients(
    launcher: Launcher,
    gradient: Tensor,
    x: Tensor,
    norm: Norm,
    activation: Epilogue,
    out: Tensor | None,
    means: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    (count, width), gradient = x.shape, plain(gradient)
    check_shape(gradient, x.shape, "the gradient")
    if out is not None:
        check_shape(out, x.shape, "the result")
    rows, lanes = launcher.row_block(width)
    span = rows * max(1, triton.cdiv(count, rows * launcher.tuning.gradient_programs))
    parts = launcher.new(triton.cdiv(count, span), 2, width)
    launcher(
        _norm_gradients,
        (len(parts),),
        *(gradient, x, out, _pair(launcher, means, width), parts, count, span, _norm_arguments(launcher, norm, width)),
        *(epilogue_arguments(launcher, steps, count, width) for steps in (activation, Epilogue(addend=addend))),
        *(width, (gradient.stride(0), x.stride(0), 0 if out is None else out.stride(0)), rows, lanes),
    )
    return parts.sum(0)


def _norm_arguments(launcher: Launcher, norm: Norm, width: int) -> tuple[Tensor | float | None, ...]:
    weight, bias = (launcher.vector(part, torch.float32, width, "a norm's vector") for part in (norm.weight, norm.bias))
    return weight, bias, _pair(launcher, norm.moments, width), float(norm.eps)


def _pair(launcher: Launcher, vectors: Tensor | None, width: int) -> Tensor | None:
    return None if vectors is None else launcher.vector(vectors.flatten(), torch.float32, 2 * width, "two vectors")
