"""Operations in which each rank computes its rows alone, once the operands share a layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dgcn.kernels.noise import NOISE_BITS, counter_noise
from dgcn.sharded.call import Call, table
from dgcn.sharded.part import Part, contracted, resized
from dgcn.sharded.rows import Rows, joined, rows_for
from dgcn.sharded.tensor import Sharded, part_of

_LARGEST_PLAIN = 2**20
"""In elements. A new tensor that is larger is sharded, even if none of its lengths has a layout."""


def pointwise(call: Call) -> Any:
    tensors = call.tensors()
    if (of_shares := _of_shares(call, tensors)) is not None:
        return of_shares
    parts = [part_of(tensor) for tensor in tensors]
    keeps_own = call.in_place and parts[0].rows is not None
    rows, dim = (parts[0].rows, parts[0].dim - tensors[0].dim()) if keeps_own else _layout_of(tensors, parts)
    if rows is None:
        return NotImplemented

    return _on_own_rows(call, lambda tensor: part_of(tensor).at(rows, dim + tensor.dim()), rows, dim)


def _on_own_rows(call: Call, local: Callable[[Tensor], Tensor], rows: Rows, dim: int) -> Any:
    if not call.in_place:
        return _on(call.run(local), rows, dim)
    target = call["self"]
    own = local(target) if part_of(target).rows is rows else local(target).clone()
    call.run(local, self=own)
    return call.assign(target, _on(own, rows, dim))


def _layout_of(tensors: list[Tensor], parts: list[Part]) -> tuple[Rows | None, int]:
    """That of the first sharded operand that is not broadcast along it, with its dimension counted from the end."""
    for tensor, part in zip(tensors, parts, strict=True):
        if part.rows is not None:
            dim = part.dim - tensor.dim()
            if part.rows.size != 1 or all(other.dim() < -dim or other.shape[dim] == 1 for other in tensors):
                return part.rows, dim
    return None, 0


def _on(out: Any, rows: Rows, dim: int) -> Any:
    if isinstance(out, Tensor):
        return Part(out, rows, dim % out.dim())
    return tuple(_on(one, rows, dim) for one in out)


def _of_shares(call: Call, tensors: list[Tensor]) -> Part | None:
    """Autograd scales and adds gradients on their way to a parameter, for which they need not be summed yet."""
    shares = [tensor.cell.share if isinstance(tensor, Sharded) else None for tensor in tensors]
    if all(share is None for share in shares) or call.kwargs.get("rounding_mode"):
        return None
    are_terms = all(isinstance(value, Tensor) for value in call.args[:2]) and call.name in ("add", "sub")
    is_scaled = len(tensors) == 1 and tensors[0] is call.args[0] and call.name in ("mul", "div", "neg", "clone")
    if not (are_terms or is_scaled) or any(
        share is None and isinstance(tensor, Sharded) for tensor, share in zip(tensors, shares, strict=True)
    ):
        return None
    ranks = call.family.world.size
    return Part(call.run(lambda one: one.as_share(ranks) if isinstance(one, Sharded) else one / ranks), is_share=True)


def _like(call: Call) -> Any:
    """Only the first operand has rows."""
    name = "elements" if "elements" in call else "self"
    if name not in call or (part := call.part(name)).rows is None:
        return NotImplemented
    return part._replace(local=call.run(lambda tensor: part_of(tensor).whole(), **{name: part.local}))


def _new(call: Call) -> Any:
    """`new_zeros` and its like, into which PyG and autograd scatter."""
    like, size = call["self"], call["size"]
    part = Part(like.cell.share) if like.cell.share is not None else part_of(like)
    rows, dim = None, 0
    if part.rows is not None and size:
        found = ((part.rows.relative(size[dim]), dim) for dim in [min(part.dim, len(size) - 1), *range(len(size))])
        rows, dim = next((pair for pair in found if pair[0] is not None), (None, 0))
        if rows is None and math.prod(size) > _LARGEST_PLAIN:
            rows, dim = rows_for(call.family, max(size)), size.index(max(size))
    if rows is None:
        return call.run(self=part.local)
    shape = resized(size, dim, rows.count)
    strides = {"stride": torch.empty(shape, device="meta").stride()} if "stride" in call else {}
    return Part(call.run(self=part.local, size=shape, **strides), rows, dim)


def _random(call: Call) -> Any:
    """Keyed by row, so that a draw is the same on every grid. Torch's generator gives the key, so seeds hold."""
    x, name = call["self"], call.name.removesuffix("_like").rstrip("_")
    part = part_of(x)
    if part.rows is None:
        return NotImplemented
    rows, dim, generator = part.rows, part.dim, call.get("generator")
    key = int(torch.randint(2**62, (), generator=generator, device=None if generator is None else generator.device))
    shape = part.local.movedim(dim, 0).shape
    noise = counter_noise(key, rows.keys, 0, math.prod(shape[1:])).view(shape).movedim(0, dim).to(x.device)
    uniform = noise / 2**NOISE_BITS
    if name == "bernoulli":
        chance = call.get("p", x)
        drawn = uniform < (
            part_of(chance).at(rows, dim + chance.dim() - x.dim()) if torch.is_tensor(chance) else chance
        )
    elif name in ("rand", "uniform"):
        drawn = call.get("from", 0) + uniform * (call.get("to", 1) - call.get("from", 0))
    else:
        normal = torch.special.ndtri((noise.double() + 0.5) / 2**NOISE_BITS)
        drawn = call.get("mean", 0) + normal * call.get("std", 1)
    out = Part(drawn.to(call.get("device") or x.device, call.get("dtype") or x.dtype), rows, dim)
    return call.assign(x, out) if call.in_place else out


def _native_dropout(call: Call) -> tuple[Tensor, Tensor]:
    x, rate = call["input"], call["p"] if call["train"] in (True, None) else 0
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


def along_other_dims(call: Call) -> Any:
    """The operation works along `dim` or `dims`, and keeps all dimensions. Its operands have as many."""
    tensors = call.tensors()
    sharded = next((part for part in map(part_of, tensors) if part.rows is not None), None)
    if sharded is None or sharded.rows is None:
        return NotImplemented
    rows, dim, count = sharded.rows, sharded.dim, sharded.local.dim()
    dims = call["dims"] if "dims" in call else [call["dim"]]
    if not dims or dim in [one % count for one in dims]:
        return NotImplemented
    if any(tensor.dim() == count and tensor.shape[dim] != rows.size for tensor in tensors):
        return NotImplemented
    return _on_own_rows(call, lambda one: part_of(one).at(rows, dim if one.dim() == count else -1), rows, dim)


def _cat(call: Call) -> Any:
    tensors = [tensor for tensor in call["tensors"] if tensor.shape != (0,)] or call["tensors"]
    meta = call.run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    parts, dim = [part_of(tensor) for tensor in tensors], call["dim"] % meta.dim()
    first = next((part for part in parts if part.rows is not None), None)
    if first is None or first.rows is None:
        return NotImplemented
    if first.dim != dim:
        return Part(torch.cat([part.at(first.rows, first.dim) for part in parts], dim).to(meta.dtype), *first[1:])
    layouts = [part.rows if part.is_along(dim) else None for part in parts]
    pieces = [rows or rows_for(call.family, part.shape[dim]) for part, rows in zip(parts, layouts, strict=True)]
    local = torch.cat([part.at(rows, dim) for part, rows in zip(parts, pieces, strict=True)], dim)
    return Part(local.to(meta.dtype), joined(pieces), dim)


def _stack(call: Call) -> Tensor:
    return torch.cat([tensor.unsqueeze(call["dim"]) for tensor in call["tensors"]], call["dim"])


def _repeat(call: Call) -> Any:
    part, repeats = call.part(), call["repeats"]
    if part.rows is None:
        return NotImplemented
    dim = part.dim + len(repeats) - part.local.dim()
    return Part(call.run(self=part.local), part.rows.tiled(repeats[dim], 1), dim) if repeats[dim] else NotImplemented


def _pad(call: Call) -> Any:
    part, pad = call.part(), call["pad"]
    if part.rows is None or any(pad[2 * (part.local.dim() - 1 - part.dim) :][:2]):
        return NotImplemented
    return part._replace(local=call.run(self=part.local))


def _view_backward(call: Call) -> Any:
    """The gradient of a slice or a selection: zeros, with the view's gradient in its place."""
    gradient = call["grad_output"]
    whole = gradient.new_zeros(call["input_sizes"])
    getattr(torch.ops.aten, call.name.removesuffix("_backward"))(whole, *call.args[2:]).copy_(gradient)
    return whole


def _layer_norm(call: Call) -> Any:
    part, is_backward = call.part("input"), call.name.endswith("backward")
    leading = part.local.dim() - len(call["normalized_shape"])
    if part.rows is None or part.dim >= leading:
        return NotImplemented
    rows, dim, count = part.rows, part.dim, part.local.dim()
    out = call.run(lambda one: part_of(one).at(rows, dim if one.dim() == count else -1))
    if not is_backward:
        return _on(out, rows, dim)
    of_x, *of_parameters = out
    sums = (None if term is None else contracted(call.family, term) for term in of_parameters)
    return None if of_x is None else Part(of_x, rows, dim), *sums


RULES = table(
    (pointwise, "copy_ fill fill_ zero_ masked_fill masked_fill_ where.self floor_divide floor_divide_ rsub"),
    (pointwise, "clamp_min_ clamp_max_ relu_ elu elu_ celu celu_ gelu gelu_ leaky_relu leaky_relu_ hardtanh hardtanh_"),
    (pointwise, "softplus mish mish_ hardswish hardswish_ hardsigmoid hardsigmoid_ hardshrink softshrink threshold"),
    (pointwise, "threshold_ _prelu_kernel _prelu_kernel_backward native_dropout_backward elu_backward gelu_backward"),
    (pointwise, "leaky_relu_backward hardtanh_backward softplus_backward mish_backward hardswish_backward"),
    (pointwise, "hardsigmoid_backward hardshrink_backward softshrink_backward abs_ eq_ ne_ lt_ le_ gt_ ge_"),
    (_like, "_to_copy empty_like zeros_like ones_like full_like isin.Tensor_Tensor isin.Tensor_Scalar"),
    (_new, "new_empty new_zeros new_ones new_full new_empty_strided"),
    (_random, "bernoulli bernoulli_ uniform_ normal_ rand_like randn_like"),
    (_native_dropout, "native_dropout"),
    (
        along_other_dims,
        "cumsum cumsum_ cumprod cummax cummin logcumsumexp sort flip roll glu glu_backward linalg_cross",
    ),
    (_cat, "cat"),
    (_stack, "stack"),
    (_repeat, "repeat"),
    (_pad, "constant_pad_nd"),
    (_view_backward, "select_backward slice_backward"),
    (_layer_norm, "native_layer_norm native_layer_norm_backward"),
)
