"""ReLU and dropout in one pass on the kernel, which keeps no mask for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.kernels import Epilogue, row_major
from dgcn.summa.routes import Wire


def activate(x: Tensor, wire: Wire, epilogue: Epilogue) -> Tensor:
    return _Activate.apply(x, wire, epilogue, False) if epilogue else x


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wire: Wire, epilogue: Epilogue, is_backward: bool) -> Tensor:
        with wire.timer.phase("dropout"):
            out = wire.kernel.empty(len(x), x.shape[1], x.dtype)
            wire.kernel.activate(row_major(x), out, epilogue)
        ctx.save_for_backward(out if epilogue.relu else None)
        ctx.wire, ctx.epilogue, ctx.is_backward = wire, epilogue, is_backward
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # Backward only scales each element, so it is its own adjoint.
        epilogue = ctx.epilogue if ctx.is_backward else ctx.epilogue.backward(*ctx.saved_tensors)
        return _Activate.apply(gradient, ctx.wire, epilogue, True), None, None, None
