"""Functions that are met whole, before torch takes them apart. A handler returns None to leave a call to torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dgcn.kernels import DropoutMask, Epilogue, row_major
from dgcn.sharded.boundary import begin, from_local, in_torch_checkpoint, shared, to_local
from dgcn.sharded.part import Part, summed
from dgcn.sharded.rows import Rows
from dgcn.sharded.sparse import sparse_product
from dgcn.sharded.tensor import Sharded, part_of, wrap
from dgcn.summa import DenseStep, activate, run_steps, select_rows

_USUAL_LOSS = {"size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0}


def _rows_for_kernel(x: Any, *, any_shape: bool = False) -> Rows | None:
    """The second run of a checkpointed function may not pass through here, and has to repeat the first."""
    if not isinstance(x, Sharded) or not (x.dim() == 2 or any_shape) or 0 in x.shape[1:]:
        return None
    part = part_of(x)
    suits = x.dtype in (torch.float32, torch.bfloat16) and x.device == x.cell.family.world.device
    return part.rows if suits and part.dim == 0 and not in_torch_checkpoint() else None


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """With the keys of the fused models, so that wrapping a model changes no mask."""
    rows = _rows_for_kernel(input, any_shape=True) if training and 0 < p < 1 else None
    if rows is None:
        return None
    family = rows.family
    begin(family, "dropout", input)
    local, mask = to_local(input, rows), DropoutMask(p, family.dropout_keys.draw(), rows.keys)
    matrix = local.reshape(rows.count, math.prod(local.shape[1:]))
    out = from_local(activate(matrix, family.wire, Epilogue(dropout=mask)).view(local.shape), rows)
    return input.copy_(out) if inplace else out


def _relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    """On a CPU, torch's own would map fresh pages."""
    rows = _rows_for_kernel(input) if input.is_cpu and not inplace else None
    if rows is None:
        return None
    begin(rows.family, "relu", input)
    return from_local(activate(to_local(input, rows), rows.family.wire, Epilogue(relu=True)), rows)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Only the kernel multiplies bfloat16 rows by float32 weights."""
    rows = _rows_for_kernel(input) if input.dtype == torch.bfloat16 and weight.dtype == torch.float32 else None
    if rows is None or weight.shape[1:] != input.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    family = rows.family
    begin(family, "linear", input, weight, bias)
    step = DenseStep(shared(weight, family), Epilogue(shared(bias, family)))
    return from_local(run_steps(to_local(input, rows), [step], family.wire, training=False), rows)


def _masked_rows(input: Tensor, mask: Any) -> Tensor | None:
    """`out[mask]` on the kernel, whose memory is mapped already."""
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == input.shape[:1]
    rows = _rows_for_kernel(input) if is_mask else None
    if rows is None:
        return None
    begin(rows.family, "index", input, mask)
    chosen, positions = rows.select(part_of(mask).at(rows, 0))
    return from_local(select_rows(to_local(input, rows), positions, rows.family.wire.kernel), chosen)


def _cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """With the usual arguments, in one pass on the kernel."""
    is_usual = all(options.get(name, usual) == usual for name, usual in _USUAL_LOSS.items())
    suits = options.get("weight") is None and is_usual and target.dtype == torch.int64 and input.dtype == torch.float32
    rows = _rows_for_kernel(input) if suits and target.shape == input.shape[:1] and len(input) else None
    if rows is None:
        return None
    begin(rows.family, "cross_entropy", input, target)
    labels = part_of(target).at(rows, 0).to(input.device)
    lowest, highest = map(int, labels.aminmax()) if rows.count else (0, 0)
    if any(rows.family.meet(lowest < 0 or highest >= input.shape[1])[0]):  # Torch ignores or refuses those.
        return None
    return _CrossEntropy.apply(input, labels, rows)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, rows: Rows) -> Tensor:
        family = rows.family
        loss, gradient = family.wire.kernel.cross_entropy(row_major(part_of(logits).local), labels, 1 / rows.size)
        ctx.save_for_backward(logits, labels, gradient)
        ctx.rows = rows
        return summed(family, loss) / rows.size

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (logits, labels, gradient), rows = ctx.saved_tensors, ctx.rows
        begin(rows.family, "the backward of cross_entropy", logits, upstream)
        if torch.is_grad_enabled():  # for a second derivative
            truth = from_local(functional.one_hot(labels, logits.shape[1]), rows)
            return (logits.softmax(1) - truth) * upstream / rows.size, None, None
        return from_local(gradient * part_of(upstream).local, rows), None, None


def _sum(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Backward spreads a plain gradient over all rows, which the next step would make at its whole size."""
    if not isinstance(input, Sharded) or not (input.requires_grad and torch.is_grad_enabled()):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        total = input.sum(*args, **kwargs)
    _, rows, dim, _ = part_of(input)
    if rows is not None and not isinstance(total, Sharded) and total.grad_fn is not None:
        total.grad_fn.register_hook(partial(_to_rows, rows, dim, rows.family.operation[1]))
    return total


def _to_rows(rows: Rows, dim: int, history: int, gradients: Any, _: Any) -> Any:
    if gradients[0] is None or torch.is_grad_enabled():
        return None
    rows.family.operation = "the backward of sum", hash((history, 1))
    if not isinstance(gradients[0], Sharded):
        rows.family.note(gradients[0])
    return (wrap(rows.family, Part(part_of(gradients[0]).at(rows, dim), rows, dim)),)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, **more: Any) -> Tensor | None:
    """By way of a sum, for its backward."""
    if more or not input.requires_grad or input.dtype not in (torch.float32, torch.float64) or not input.numel():
        return None
    total = input.sum(dim, keepdim)
    return total / (input.numel() // total.numel())


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    count = input.numel() // max(1, input.shape[1]) if input.dim() >= 2 else 0
    if not count or (training and count < 2) or (not training and (running_mean is None or running_var is None)):
        return None
    dims, shape = [0, *range(2, input.dim())], [-1, *[1] * (input.dim() - 2)]
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    mean: Any = x.sum(dims) / count if training else running_mean
    x = x - mean.view(shape)
    variance: Any = x.square().sum(dims) / count if training else running_var
    if training and running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    x = x * scale.view(shape)
    return (x if bias is None else x + bias.view(shape)).to(input.dtype)


HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.dropout: _dropout,
    functional.cross_entropy: _cross_entropy,
    Tensor.__getitem__: _masked_rows,
    functional.linear: _linear,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    **dict.fromkeys(
        (torch.sparse.mm, torch.sparse._sparse._sparse_mm, torch.spmm, torch.mm, Tensor.mm), sparse_product
    ),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), sparse_product),
}
