"""One pass over rows: taking, adding, scaling and the epilogue."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.base import NO_EPILOGUE, Epilogue, check_shape
from dgcn.kernels.triton.elements import epilogue_arguments, finish, store
from dgcn.kernels.triton.launcher import Launcher


@triton.jit(do_not_specialize=["count"])
def _move(
    x: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    epilogue: tl.tuple,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    live = rows < count
    inside = live & (lanes < WIDTH)
    named = rows if index is None else tl.load(index + rows, live, 0)
    value = tl.load(x + (rows if ADD else named) * X_STRIDE + lanes, inside, 0.0).to(tl.float32)
    if scale is not None:
        value *= tl.load(scale + named, live, 0.0)
    place = out + (named if ADD else rows) * OUT_STRIDE + lanes
    if ADD:
        value += tl.load(place, inside, 0.0).to(tl.float32)
    store(place, finish(value, rows, live, lanes, epilogue, WIDTH), inside)


def move_rows(
    launcher: Launcher,
    x: Tensor,
    out: Tensor,
    index: Tensor | None = None,
    scale: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    add: bool = False,
) -> None:
    """out = epilogue((diag(scale)·x)[index]), or with `add`, out[index] += diag(scale[index])·x."""
    whole, part = (out, x) if add else (x, out)
    count, width = len(whole if index is None else index), whole.shape[1]
    check_shape(part, (count, width), "the rows to add" if add else "the result")
    rows, lanes = launcher.row_block(width)
    launcher(
        _move,
        (triton.cdiv(count, rows), triton.cdiv(width, lanes)),
        x,
        out,
        launcher.vector(index, torch.int64, count, "the index"),
        launcher.vector(scale, torch.float32, len(whole), "the scale"),
        count,
        epilogue_arguments(launcher, epilogue, count, width),
        *(add, width, x.stride(0), out.stride(0), rows, lanes),
    )
