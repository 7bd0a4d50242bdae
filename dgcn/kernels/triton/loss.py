"""Softmax cross-entropy and its gradient in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from dgcn.kernels.triton.elements import store
from dgcn.kernels.triton.launcher import Launcher


@triton.jit(do_not_specialize=["count"])
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Three passes over each row, of which only the first reaches memory."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes, live = tl.arange(0, LANES)[None, :], rows < count
    label = tl.load(labels + rows, live, -1)
    place, counts = logits + rows * STRIDE + lanes, label >= 0
    largest = tl.full((ROWS, LANES), float("-inf"), tl.float32)
    for first in range(0, WIDTH, LANES):
        value = tl.load(place + first, counts & (first + lanes < WIDTH), 0.0).to(tl.float32)
        largest = tl.where(first + lanes < WIDTH, tl.maximum(largest, value), largest)
    top = tl.max(largest, 1, keep_dims=True)
    powers = tl.full((ROWS, LANES), 0.0, tl.float32)
    for first in range(0, WIDTH, LANES):
        value = tl.load(place + first, counts & (first + lanes < WIDTH), 0.0).to(tl.float32)
        powers += tl.where(first + lanes < WIDTH, tl.exp(value - top), 0.0)
    total = tl.sum(powers, 1, keep_dims=True)
    for first in range(0, WIDTH, LANES):
        inside = live & (first + lanes < WIDTH)
        value = tl.load(place + first, inside & counts, 0.0).to(tl.float32)
        slope = (tl.exp(value - top) / total - (first + lanes == label).to(tl.float32)) * scale
        store(gradient + rows * WIDTH + first + lanes, tl.where(counts, slope, 0.0), inside)
    # A label past the classes, which torch refuses with an assertion on the device, gives NaN.
    chosen = tl.load(logits + rows * STRIDE + label, counts & (label < WIDTH), 0.0).to(tl.float32)
    loss = tl.where(label < WIDTH, tl.log(total) - (chosen - top), float("nan"))
    tl.store(losses + rows, tl.where(counts, loss, 0.0), live)


def cross_entropy(launcher: Launcher, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    count, width = logits.shape
    losses, gradient = launcher.new(count), launcher.new(count, width, dtype=logits.dtype)
    rows, lanes = launcher.row_block(width)
    targets = launcher.vector(labels, torch.int64, count, "the labels")
    arguments = logits, targets, losses, gradient, count, float(scale), width, logits.stride(0), rows, lanes
    launcher(_cross_entropy, (triton.cdiv(count, rows),), *arguments)
    return losses.sum(), gradient
