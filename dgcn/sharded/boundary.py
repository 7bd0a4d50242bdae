"""Where autograd passes between sharded tensors and the plain tensors that hold a rank's rows."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.comm import bytes_of
from dgcn.comm.sharded import WholeGradient, has_met_rows
from dgcn.kernels.base import first_order
from dgcn.sharded.family import Family
from dgcn.sharded.part import Part
from dgcn.sharded.rows import Rows
from dgcn.sharded.tensor import Sharded, history_of, part_of, wrap


def adopt(family: Family, tensors: Iterable[Tensor]) -> None:
    """Prepare plain tensors to meet sharded rows: a parameter takes rank 0's value, and a gradient will be whole."""
    for tensor in tensors:
        owner = tensor if tensor._base is None or not tensor._base.requires_grad else tensor._base
        if isinstance(tensor, Sharded) or isinstance(owner, Sharded):
            continue
        if isinstance(owner, nn.Parameter) and owner not in family.adopted:
            _take_first_ranks(family, owner)
        if owner.requires_grad and torch.is_grad_enabled() and not has_met_rows(owner):
            owner.register_hook(WholeGradient(owner))


def _take_first_ranks(family: Family, parameter: nn.Parameter) -> None:
    if parameter.layout == torch.strided and parameter.numel():
        family.operation = "the first use of a parameter", hash(tuple(parameter.shape))
        family.meet()
        staged = parameter.data.to(family.world.device).contiguous()
        family.world.broadcast(bytes_of(staged), 0, kind="control").wait()
        parameter.data.copy_(staged)
    family.adopted[parameter] = True


def begin(family: Family, name: str, *operands: Tensor | None) -> int:
    """Start an operation that works on local rows. Returns its history."""
    tensors = [tensor for tensor in operands if tensor is not None]
    adopt(family, tensors)
    for tensor in tensors:
        if not isinstance(tensor, Sharded):
            family.note(tensor.detach())
    histories = (tensor.history if isinstance(tensor, Sharded) else tensor.numel() for tensor in tensors)
    family.operation = name, hash((history_of(name), *histories))
    return family.operation[1]


def to_local(x: Tensor, rows: Rows) -> Tensor:
    """This rank's `rows` of `x`. Do not change them."""
    return _ToLocal.apply(x, rows) if x.requires_grad and torch.is_grad_enabled() else part_of(x).at(rows, 0)


def from_local(local: Tensor, rows: Rows, *, meets: bool = False) -> Tensor:
    """The tensor whose `rows` are `local`. With `meets`, ranks meet before its backward, which communicates."""
    if local.requires_grad and torch.is_grad_enabled():
        return _FromLocal.apply(local, rows, meets)
    return wrap(rows.family, Part(local.detach(), rows))


def shared(parameter: Tensor | None, family: Family) -> Any:
    """A plain tensor for use on local rows, where it gets only this rank's share of its gradient."""
    if isinstance(parameter, Sharded):
        parameter = assembled(parameter)
    if parameter is None or family.world.size == 1 or not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    return _Shared.apply(parameter, family)


def assembled(x: Tensor, *, asked: bool = False) -> Tensor:
    """The whole tensor on every rank, as `Part.whole` gives it, but differentiable."""
    return _Assembled.apply(x, asked) if isinstance(x, Sharded) else x


def in_torch_checkpoint() -> bool:
    """Whether torch will run the calling code twice, or is doing so. It rewinds only its own generators."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def _resume(ctx: Any) -> Family:
    name, history = ctx.operation
    ctx.family.operation = f"the backward of {name}", hash((history, 1))
    return ctx.family


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows, ctx.family, ctx.operation = rows, rows.family, rows.family.operation
        return part_of(x).at(rows, 0).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _resume(ctx)
        return from_local(gradient, ctx.rows), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, rows: Rows, meets: bool) -> Tensor:
        ctx.rows, ctx.family, ctx.operation, ctx.meets = rows, rows.family, rows.family.operation, meets
        return wrap(rows.family, Part(local.detach(), rows))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        family = _resume(ctx)
        if not isinstance(gradient, Sharded):
            adopt(family, [gradient])
            family.note(gradient.detach())
        local = to_local(gradient, ctx.rows)
        if ctx.meets:
            family.meet()
        return local, None, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, family: Family) -> Tensor:
        ctx.family, ctx.operation = family, family.operation
        return parameter.detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return wrap(_resume(ctx), Part(gradient, is_share=True)), None


class _Assembled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded, asked: bool) -> Tensor:
        part = part_of(x)
        ctx.layout, ctx.family, ctx.operation = part[1:3], x.cell.family, x.cell.family.operation
        return part.local.clone() if part.rows is None else part.whole(asked=asked)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows, dim), family = ctx.layout, _resume(ctx)
        if rows is None or torch.is_grad_enabled():
            return gradient, None
        return wrap(family, Part(part_of(gradient).at(rows, dim), rows, dim)), None
