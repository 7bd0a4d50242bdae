"""Device functions on single elements: bfloat16, noise and the epilogue."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import Epilogue, check_shape
from dgcn.kernels.noise import dropout_terms
from dgcn.kernels.triton.launcher import Launcher, plain

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def upper_half(value: tl.tensor) -> tl.tensor:
    """float32 truncated to bfloat16."""
    return (value.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def store(place: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    """Stores float32 values in the matrix's type, rounded to the nearest."""
    if INTERPRETED and place.dtype.element_ty == tl.bfloat16:  # the interpreter would truncate
        word = value.to(tl.uint32, bitcast=True)
        value = upper_half(tl.where(value == value, word + 0x7FFF + (word >> 16 & 1), 0x7FC00000))
    tl.store(place, value, inside)


@triton.jit
def terms_of(value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 terms, largest first, that add up to a finite float32 exactly."""
    rest = value - (value.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    last = rest - (rest.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return upper_half(value), upper_half(rest), upper_half(last)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a·b for bfloat16 blocks, on the tensor cores. Their products are exact, but they truncate each sum."""
    if INTERPRETED:  # it has no bfloat16 arithmetic, and its own conversion is slow
        a = (a.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        b = (b.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.dot(a, b, total)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


@triton.jit
def noise(key: tl.tensor, ids: tl.tensor, features: tl.tensor) -> tl.tensor:
    """`counter_noise` for a column of ids and a row of features. The key is read from memory, for replays."""
    golden = tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    seed = _mix(ids.to(tl.uint64) * golden + _mix(tl.load(key).to(tl.uint64) + golden))
    return scramble(seed.to(tl.uint32), features, (seed >> 32).to(tl.uint32))


@triton.jit
def scramble(seeds: tl.tensor, features: tl.tensor, salt: tl.tensor) -> tl.tensor:
    word = seeds + features.to(tl.uint32) * 0x9E3779B9
    word = (word ^ word >> 16) * 0x21F0AAAD
    word = (word ^ word >> 15 ^ salt) * 0x735A2D97
    return (word >> 8).to(tl.int32)


class EpilogueArguments(NamedTuple):
    """An `Epilogue` as device functions take it."""

    bias: Tensor | None
    RELU: tl.constexpr
    key: Tensor | None
    vertices: Tensor | None
    first_feature: int
    threshold: int
    survivor_scale: float
    relu_mask: Tensor | None
    relu_mask_scale: float
    MASK_STRIDE: tl.constexpr
    addend: Tensor | None
    ADDEND_STRIDE: tl.constexpr


def epilogue_arguments(launcher: Launcher, epilogue: Epilogue, rows: int, width: int) -> EpilogueArguments:
    dropout, relu_mask, addend = epilogue.dropout, epilogue.relu_mask, epilogue.addend
    if relu_mask is not None:
        check_shape(relu_mask := plain(relu_mask), (rows, width), "the ReLU mask")
    if addend is not None:
        check_shape(addend := plain(addend), (rows, width), "the addend")
    return EpilogueArguments(
        launcher.vector(epilogue.bias, torch.float32, width, "the bias"),
        tl.constexpr(epilogue.relu),
        dropout.key.to(launcher.device) if dropout else None,
        launcher.vector(dropout.vertices if dropout else None, torch.int64, rows, "the dropout mask's vertices"),
        dropout.first_feature if dropout else 0,
        *dropout_terms(dropout.rate if dropout else 0),
        relu_mask,
        float(epilogue.relu_mask_scale),
        tl.constexpr(0 if relu_mask is None else relu_mask.stride(0)),
        addend,
        tl.constexpr(0 if addend is None else addend.stride(0)),
    )


@triton.jit
def finish(
    value: tl.tensor, rows: tl.tensor, live: tl.tensor, lanes: tl.tensor, epilogue: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """The epilogue of a block. `rows` and `live` are columns, and `lanes` is a row."""
    if epilogue.relu_mask is not None:
        earlier = tl.load(epilogue.relu_mask + rows * epilogue.MASK_STRIDE + lanes, live & (lanes < WIDTH), 0.0)
        value = tl.where(earlier.to(tl.float32) > 0, value * epilogue.relu_mask_scale, 0.0)
    if epilogue.bias is not None:
        value += tl.load(epilogue.bias + lanes, lanes < WIDTH, 0.0)
    if epilogue.addend is not None:
        term = tl.load(epilogue.addend + rows * epilogue.ADDEND_STRIDE + lanes, live & (lanes < WIDTH), 0.0)
        value += term.to(tl.float32)
    if epilogue.RELU:
        value = tl.where(value < 0, 0.0, value)  # unlike a maximum, this keeps NaN
    return drop_out(value, rows, live, lanes, epilogue)


@triton.jit
def drop_out(value: tl.tensor, rows: tl.tensor, live: tl.tensor, lanes: tl.tensor, epilogue: tl.tuple) -> tl.tensor:
    if epilogue.key is not None:
        drawn = noise(epilogue.key, tl.load(epilogue.vertices + rows, live, 0), lanes + epilogue.first_feature)
        value = tl.where(drawn < epilogue.threshold, 0.0, value * epilogue.survivor_scale)
    return value
