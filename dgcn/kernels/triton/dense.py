"""Products of tall matrices on the tensor cores, at float32's accuracy."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import Epilogue, check_shape
from dgcn.kernels.triton.elements import dot, epilogue_arguments, finish, store, terms_of
from dgcn.kernels.triton.launcher import Launcher

_SHORTEST_SPAN = 256
"""Rows for one program of a weight gradient. With fewer, adding the parts would cost more than making them."""


@triton.jit
def _product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a·b from their terms. The three products left out are below 2⁻²¹ of it, and small ones are added first.

    The caller adds the result to its sum in plain float32, so that truncation does not build up along a row.
    """
    total = tl.full((a[0].shape[0], b[0].shape[1]), 0.0, tl.float32)
    total = dot(a[0], b[2], dot(a[1], b[1], dot(a[2], b[0], total)))
    return dot(a[0], b[0], dot(a[0], b[1], dot(a[1], b[0], total)))


@triton.jit
def _split_weight(
    weight: tl.tensor,
    planes: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """planes [outputs, TERMS, STRIDE], with zeros up to whole blocks."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(1).to(tl.int64) * DEPTH + tl.arange(0, DEPTH))[None, :]
    inside = (rows < SHAPE[0]) & (lanes < SHAPE[1])
    value = tl.load(weight + rows * STRIDES[0] + lanes * STRIDES[1], inside, 0.0).to(tl.float32)
    place = planes + rows * (TERMS * STRIDE) + lanes
    if TERMS == 1:
        store(place, value, None)
    else:
        terms = terms_of(value)
        for term in tl.static_range(TERMS):
            tl.store(place + term * STRIDE, terms[term])


@triton.jit(do_not_specialize=["count"])
def _linear(
    x: tl.tensor,
    planes: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    epilogue: tl.tuple,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs that share rows are neighbours, so that all but one find them in the L2 cache."""
    TERMS: tl.constexpr = 3 if x.dtype.element_ty == tl.float32 else 1
    ACROSS: tl.constexpr = (OUTPUTS + LANES - 1) // LANES
    STRIDE: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(0) % ACROSS * LANES + tl.arange(0, LANES))[None, :]
    live, k = rows < count, tl.arange(0, DEPTH)
    x += rows * X_STRIDE + k[None, :]
    planes += lanes.to(tl.int64) * (TERMS * STRIDE) + k[:, None]
    total = tl.full((ROWS, LANES), 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        a = tl.load(x + first, live & (first + k < INPUTS)[None, :], 0.0)
        b = planes + first
        if TERMS == 1:
            total = dot(a, tl.load(b), total)
        else:
            total += _product(terms_of(a), (tl.load(b), tl.load(b + STRIDE), tl.load(b + 2 * STRIDE)))
    total = finish(total, rows, live, lanes, epilogue, OUTPUTS)
    store(out + rows * OUT_STRIDE + lanes, total, live & (lanes < OUTPUTS))


@triton.jit(do_not_specialize=["count", "span"])
def _weight_gradient(
    gradient: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GRADIENT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One block of gradientᵀ·x over one span of rows."""
    ACROSS: tl.constexpr = (INPUTS + LANES - 1) // LANES
    outputs = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS))[:, None]
    inputs = (tl.program_id(0) % ACROSS * LANES + tl.arange(0, LANES))[None, :]
    part = tl.program_id(1).to(tl.int64)
    k = part * span + tl.arange(0, DEPTH)
    total = tl.full((ROWS, LANES), 0.0, tl.float32)
    for first in range(0, span, DEPTH):
        across, down = (k + first)[None, :], (k + first)[:, None]
        a = tl.load(gradient + across * GRADIENT_STRIDE + outputs, (across < count) & (outputs < OUTPUTS), 0.0)
        b = tl.load(x + down * X_STRIDE + inputs, (down < count) & (inputs < INPUTS), 0.0)
        total += _product(terms_of(a), terms_of(b))
    tl.store(parts + (part * OUTPUTS + outputs) * INPUTS + inputs, total, (outputs < OUTPUTS) & (inputs < INPUTS))


def linear(launcher: Launcher, x: Tensor, weight: Tensor, epilogue: Epilogue, out: Tensor) -> None:
    (count, inputs), outputs = x.shape, len(weight)
    check_shape(out, (count, outputs), "the result")
    rows, lanes, depth = launcher.tuning.linear_block
    lanes, depth = _fitted(lanes, outputs), _fitted(depth, inputs)
    across, steps, terms = triton.cdiv(outputs, lanes), triton.cdiv(inputs, depth), 3 if x.element_size() == 4 else 1
    planes = launcher.new(across * lanes, terms, steps * depth, dtype=torch.bfloat16)
    shape = (outputs, inputs), weight.stride(), terms, steps * depth, lanes, depth
    launcher(_split_weight, (across, steps), weight, planes, *shape)
    launcher(
        _linear,
        (triton.cdiv(count, rows) * across,),
        *(x, planes, out, count, epilogue_arguments(launcher, epilogue, count, outputs)),
        *(inputs, outputs, x.stride(0), out.stride(0), rows, lanes, depth),
        num_warps=_warps(rows),
        num_stages=launcher.tuning.dense_stages,
    )


def weight_gradient(launcher: Launcher, gradient: Tensor, x: Tensor) -> Tensor:
    (count, inputs), outputs = x.shape, gradient.shape[1]
    check_shape(gradient, (count, outputs), "the gradient")
    rows, lanes, depth = launcher.tuning.gradient_block
    rows, lanes = _fitted(rows, outputs), _fitted(lanes, inputs)
    blocks = triton.cdiv(outputs, rows) * triton.cdiv(inputs, lanes)
    spans = max(1, launcher.tuning.gradient_programs // max(1, blocks))
    span = triton.cdiv(max(_SHORTEST_SPAN, triton.cdiv(count, spans)), depth) * depth
    parts = launcher.new(triton.cdiv(count, span), outputs, inputs)
    launcher(
        _weight_gradient,
        (blocks, len(parts)),
        *(gradient, x, parts, count, span, outputs, inputs, gradient.stride(0), x.stride(0), rows, lanes, depth),
        num_warps=_warps(rows),
        num_stages=launcher.tuning.dense_stages,
    )
    return parts.sum(0)


def _fitted(most: int, size: int) -> int:
    """A block's side. The tensor cores take no less than 16."""
    return min(most, max(16, triton.next_power_of_2(size)))


def _warps(rows: int) -> int:
    """Four warps take 64 rows together."""
    return min(8, max(4, rows // 16))
