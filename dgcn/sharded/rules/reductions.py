"""Reductions. Over the sharded dimension they give a plain tensor, so a script can print it on one rank."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dgcn.comm import exchange
from dgcn.sharded.call import Call, table
from dgcn.sharded.part import Part, contracted, resized, summed
from dgcn.sharded.rows import Rows
from dgcn.sharded.rules.elementwise import along_other_dims
from dgcn.sharded.tensor import Sharded, part_of

aten = torch.ops.aten
_NONE, _MEAN = 0, 1
"""ATen's numbers for a loss's reduction."""


def _dims(call: Call) -> list[int]:
    count, dims = call["self"].dim(), call.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(count)
    if not all(-max(1, count) <= dim < max(1, count) for dim in dims):
        raise IndexError(f"{call.name} got dim={list(dims)} for a tensor of {count} dimensions")
    return sorted(dim % max(1, count) for dim in dims)


def _reduction(across: Any) -> Any:
    """A rule that runs locally unless the sharded dimension is reduced, and then calls `across`."""

    def rule(call: Call) -> Any:
        x = call["self"]
        if call.name == "sum" and isinstance(x, Sharded) and x.cell.share is not None:
            return Part(call.run(self=x.cell.share), is_share=True)
        part, dims = part_of(x), _dims(call)
        if part.rows is None or not x.numel():
            return NotImplemented
        if part.dim in dims:
            return across(call, part, part.rows, dims)
        dim = part.dim - (0 if call.get("keepdim") else sum(one < part.dim for one in dims))
        if call.name in ("var", "std", "var_mean", "std_mean") and not part.rows.count:  # torch would warn
            out = call.run(self=part.local.new_zeros(resized(x.shape, part.dim, 1)))
            outs = [one.narrow(dim, 0, 0) for one in (out if isinstance(out, tuple) else [out])]
            out = tuple(outs) if isinstance(out, tuple) else outs[0]
        else:
            out = call.run(self=part.local)
        return Part(out, part.rows, dim) if isinstance(out, Tensor) else tuple(Part(o, part.rows, dim) for o in out)

    return rule


def _sum(call: Call, part: Part, rows: Rows, dims: list[int]) -> Part:
    term = call.run(self=part.local)
    return contracted(call.family, term) if term.is_floating_point() else Part(summed(call.family, term))


def _mean(call: Call, part: Part, rows: Rows, dims: list[int]) -> Any:
    x, dtype = call["self"], call["dtype"] or part.local.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    total = x.sum(dims, bool(call.get("keepdim")), dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(x.shape[dim] for dim in dims)).to(dtype)


def _variance(call: Call, part: Part, rows: Rows, dims: list[int]) -> Any:
    x, keep = call["self"], call["keepdim"]
    mean = x.mean(dims, keepdim=True)
    freedom = math.prod(x.shape[dim] for dim in dims) - (1 if call["correction"] is None else call["correction"])
    spread = (x - mean).square().sum(dims, keep) / max(0, freedom)
    spread = spread.sqrt() if call.name.startswith("std") else spread
    return (spread, mean if keep else mean.squeeze(dims)) if call.name.endswith("mean") else spread


def _of_ranks(call: Call, term: Tensor, dim: int) -> Tensor:
    """All ranks' terms, joined along `dim`."""
    call.family.meet()
    world = call.family.world
    return exchange(world, [term.movedim(dim, 0)] * world.size, kind="activations")[0].movedim(0, dim)


def _twice(call: Call, part: Part, rows: Rows, dims: list[int]) -> Any:
    """A maximum of the ranks' maxima, and likewise whatever else can be applied to its own results."""
    if call.get("ord") == 0:
        return NotImplemented
    shape = [1 if dim in dims else length for dim, length in enumerate(part.shape)]
    # A rank without rows reduces a stand-in, only to learn the result's type.
    own = call.run(self=part.local if rows.count else part.local.new_zeros(shape)).reshape(shape)
    return call.run(self=_of_ranks(call, own.narrow(part.dim, 0, min(1, rows.count)), part.dim))


def _extremes(call: Call, part: Part, rows: Rows, dims: list[int]) -> tuple[Tensor, ...]:
    return tuple(extreme(call["self"], dims, call["keepdim"]) for extreme in (torch.amin, torch.amax))


def _position(call: Call, part: Part, rows: Rows, dims: list[int]) -> Any:
    """`argmax`, and `max` with its indices. Of equal elements the first wins, as in torch."""
    x, keep, dim = call["self"], call["keepdim"], part.dim
    if len(dims) > 1:
        return call.op(x.reshape(-1), 0).view([1] * x.dim() * keep)
    ids = rows.ids.to(x.device).view(resized([1] * x.dim(), dim, rows.count))
    best = (torch.amax if "max" in call.name else torch.amin)(x, dim, keepdim=True)
    is_best = (part.local == best) | part.local.isnan()
    first = call.wrap(part._replace(local=ids.where(is_best, rows.size))).amin(dim, keepdim=keep)
    return first if call.name.startswith("arg") else (best if keep else best.squeeze(dim), first)


def _topk(call: Call) -> Any:
    part, k = call.part(), call["k"]
    if part.rows is None or part.dim != call["dim"] % part.local.dim():
        return along_other_dims(call)
    values, at = call.run(self=part.local, k=min(k, part.rows.count))
    ids = part.rows.ids.to(at.device)[at]
    best, among = call.run(self=_of_ranks(call, values, part.dim))
    return best, _of_ranks(call, ids, part.dim).gather(part.dim, among)


def _softmax(call: Call) -> Any:
    out = along_other_dims(call)
    if out is not NotImplemented or not call.args[0].numel():
        return out
    dim, is_log = call["dim"], "log" in call.name
    if "backward" in call.name:
        gradient, y = call.args[:2]
        if is_log:
            return (gradient - y.exp() * gradient.sum(dim, keepdim=True)).to(call["input_dtype"])
        return (y * (gradient - (gradient * y).sum(dim, keepdim=True))).to(call["input_dtype"])
    x = call["self"].float() if call["half_to_float"] else call["self"]
    shifted = x - x.amax(dim, keepdim=True)
    shifted = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return shifted if is_log else shifted.exp()


def _equal(call: Call) -> bool:
    first, second = call.args[:2]
    return first.shape == second.shape and bool((first == second).all())


def _allclose(call: Call) -> bool:
    return bool(torch.isclose(*call.args, **call.kwargs).all())


def _bincount(call: Call) -> Any:
    x, weights = call["self"], call["weights"]
    if x.dim() != 1 or not x.numel() or x.is_floating_point() or x.min() < 0:
        return NotImplemented
    terms = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    terms = terms if weights is None or weights.dtype == torch.float32 else terms.double()
    return terms.new_zeros(max(int(x.max()) + 1, call["minlength"])).index_add_(0, x.long(), terms)


def _nll_loss(call: Call) -> Any:
    first = next((part for part in (call.part(), call.part("target")) if part.is_along(0)), None)
    if first is None or first.rows is None or call["self"].dim() != 2:
        return NotImplemented
    rows, reduction = first.rows, call["reduction"]
    own = {name: call.part(name).at(rows, 0) for name in ("self", "target")}
    if call.name.endswith("backward"):
        gradient = call.part("grad_output").at(rows, 0 if reduction == _NONE else -1)
        return Part(call.run(lambda tensor: part_of(tensor).whole(), grad_output=gradient, **own), rows)
    loss, weight = call.run(lambda tensor: part_of(tensor).whole(), reduction=2 * bool(reduction), **own)
    if reduction == _NONE:
        return Part(loss, rows), weight
    loss, weight = summed(call.family, torch.stack([loss, weight]))
    return loss / weight if reduction == _MEAN else loss.clone(), weight.clone()


def _elementwise_loss(call: Call) -> Any:
    """A loss with a term for each element, or its gradient."""
    x, reduction = call["self"], call["reduction"]
    sharded = [part for part in (call.part(), call.part("target")) if part.rows is not None]
    if not sharded or sharded[0].rows is None or x.shape != call["target"].shape:
        return NotImplemented
    rows, dim = sharded[0].rows, sharded[0].dim
    own = {"grad_output": call["grad_output"].expand(x.shape)} if "grad_output" in call else {}
    own = {name: part_of(tensor).at(rows, dim) for name, tensor in own.items()}
    terms = call.run(lambda one: part_of(one).at(rows, dim + one.dim() - x.dim()), reduction=_NONE, **own)
    out = call.wrap(Part(terms, rows, dim))
    if own:
        return out / x.numel() if reduction == _MEAN else out
    return out if reduction == _NONE else out.mean() if reduction == _MEAN else out.sum()


def _log_sigmoid(call: Call) -> Any:
    """Torch's own pair passes on a buffer whose shape depends on the device."""
    x = call["self"]
    if call.name.endswith("backward"):
        return call["grad_output"] * (-x).sigmoid()
    return x.clamp(max=0) - (-x.abs()).exp().log1p(), torch.empty(0, dtype=x.dtype, device=x.device)


_LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"]
RULES = table(
    (_reduction(_sum), "sum nansum count_nonzero"),
    (_reduction(_mean), "mean"),
    (_reduction(_variance), "var.correction std.correction var_mean.correction std_mean.correction"),
    (_reduction(_twice), "amax amin max.default min.default any all prod logsumexp linalg_vector_norm"),
    (_reduction(_extremes), "aminmax"),
    (_reduction(_position), "argmax argmin max.dim min.dim"),
    (_reduction(lambda *_: NotImplemented), "median.dim nanmedian.dim mode kthvalue"),
    (_topk, "topk"),
    (_softmax, "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"),
    (_equal, "equal"),
    (_allclose, "allclose"),
    (_bincount, "bincount"),
    (_nll_loss, "nll_loss_forward nll_loss_backward"),
    (_elementwise_loss, " ".join(f"{name} {name}_backward" for name in _LOSSES)),
    (_elementwise_loss, "binary_cross_entropy_with_logits"),
    (_log_sigmoid, "log_sigmoid_forward log_sigmoid_backward"),
)
