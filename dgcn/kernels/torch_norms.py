"""Layer and batch norm in torch, a range of rows at a time."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dgcn.kernels.base import Epilogue, Norm
from dgcn.kernels.torch_epilogue import apply_epilogue, row_chunks


def column_moments(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros(2, x.shape[1], dtype=torch.float64)
    mean, variance = (part.double() for part in torch.batch_norm_update_stats(x.float(), None, None, 0.0))
    return len(x) * torch.stack([mean, variance + mean.square()])


def normalise(x: Tensor, norm: Norm, activation: Epilogue, out: Tensor) -> Tensor:
    for rows in row_chunks(x):
        scaled = torch.addcmul(norm.bias, _standardised(x[rows], norm)[0], norm.weight)
        out[rows] = apply_epilogue(scaled, activation.part(rows))
    return out


def gradients(
    gradient: Tensor,
    x: Tensor,
    norm: Norm,
    activation: Epilogue,
    out: Tensor | None,
    means: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    sums = x.new_zeros(2, x.shape[1], dtype=torch.float32)
    for rows in row_chunks(x):
        standard, inverse = _standardised(x[rows], norm)
        mask = torch.addcmul(norm.bias, standard, norm.weight) if activation.relu else None
        backward = replace(activation.part(rows), relu=False, relu_mask=mask)
        passed = apply_epilogue(gradient[rows].to(torch.float32, copy=True), backward)
        sums += torch.stack([(passed * standard).sum(0), passed.sum(0)])
        if out is None:
            continue
        # What the gradient would do to the mean and to the variance is taken out of it.
        slope = passed.mul_(norm.weight)
        if norm.moments is None:
            slope -= torch.addcmul(slope.mean(1, keepdim=True), standard, (slope * standard).mean(1, keepdim=True))
        elif means is not None:
            slope -= torch.addcmul(means[1], standard, means[0]).mul_(norm.weight)
        slope *= inverse
        out[rows] = slope if addend is None else slope.add_(addend[rows])
    return sums


def _standardised(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """In float32, with the inverse deviations."""
    if norm.moments is None:
        standard, _, inverse = torch.native_layer_norm(x.float(), x.shape[1:], None, None, norm.eps)
        return standard, inverse
    inverse = (norm.moments[1] + norm.eps).rsqrt()
    return (x - norm.moments[0]).mul_(inverse), inverse
