"""ReLU and dropout in one pass on the kernel, which keeps no mask for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Epilogue, row_major
from dgcn.summa.routes import Wire


def activate(x: Tensor, wire: Wire, epilogue: Epilogue) -> Tensor:
    return _Activate.apply(x, wire, epilogue) if epilogue else x


def _activated(x: Tensor, wire: Wire, epilogue: Epilogue) -> Tensor:
    with wire.timer.phase("dropout"):
        out = wire.kernel.empty(len(x), x.shape[1], x.dtype)
        wire.kernel.activate(row_major(x), out, epilogue)
    return out


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wire: Wire, epilogue: Epilogue) -> Tensor:
        out = _activated(x, wire, epilogue)
        ctx.save_for_backward(out if epilogue.relu else None)
        ctx.wire, ctx.epilogue = wire, epilogue
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _activated(gradient, ctx.wire, ctx.epilogue.backward(*ctx.saved_tensors)), None, None
