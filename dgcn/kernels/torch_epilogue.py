"""The epilogue in torch, in place."""

from __future__ import annotations

from torch import Tensor

from dgcn.errors import UsageError
from dgcn.kernels.base import DropoutMask, Epilogue
from dgcn.kernels.noise import counter_noise, dropout_terms


def row_chunks(x: Tensor) -> list[slice]:
    """Ranges of rows whose temporaries stay in a CPU's cache, or small beside a GPU's memory."""
    elements = 1 << 18 if x.device.type == "cpu" else 1 << 26
    step = max(1, elements // max(1, x.shape[1]))
    return [slice(start, start + step) for start in range(0, len(x), step)]


def apply_epilogue(x: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.relu_mask is not None:
        x.mul_(epilogue.relu_mask_scale).masked_fill_((epilogue.relu_mask > 0).logical_not_(), 0)
    if epilogue.bias is not None:
        x += epilogue.bias
    if epilogue.addend is not None:
        x += epilogue.addend
    if epilogue.relu:
        x.relu_()
    if epilogue.dropout is not None:
        _drop(x, epilogue.dropout)
    return x


def _drop(x: Tensor, mask: DropoutMask) -> None:
    threshold, scale = dropout_terms(mask.rate)
    if mask.vertices.shape != x.shape[:1]:
        raise UsageError(f"the dropout mask has {len(mask.vertices)} vertices for {len(x)} rows")
    for rows in row_chunks(x):
        noise = counter_noise(mask.key, mask.vertices[rows], mask.first_feature, x.shape[1])
        x[rows].mul_(scale).masked_fill_(noise < threshold, 0)
