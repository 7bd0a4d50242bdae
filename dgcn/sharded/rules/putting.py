"""Writing rows by an index or a mask: the adjoint of taking them.

A rank first combines its own terms for each row, so a row travels to its owner once, however many edges lead to it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.sharded.call import Call, changed, table
from dgcn.sharded.part import Part, resized
from dgcn.sharded.rows import Rows, rows_for
from dgcn.sharded.rules.elementwise import along_other_dims
from dgcn.sharded.rules.taking import look_up, one_index
from dgcn.sharded.tensor import part_of

_REDUCTIONS = {None: "set", "add": "sum", "multiply": "prod"}


def _put(
    call: Call, x: Tensor, dim: int, index: Tensor, terms: Tensor, how: str, *, own: bool = True, wraps: bool = False
) -> Part:
    """`x` with `terms` combined into it at `index`: a vector, or one for each term. `own` counts `x`'s own values."""
    target, asked, given = part_of(x), part_of(index), part_of(terms)
    rows = target.rows if target.is_along(dim) and target.rows else rows_for(call.family, x.shape[dim])
    out = _writable(call, target, rows, dim)
    index_dim = dim if index.dim() == x.dim() else 0
    if asked.rows is None and index.dim() == 1:
        picked, positions = rows.pick(asked.local, wraps=wraps)
        if given.rows in (None, picked):  # as in the backward of `x[index]`, where the terms lie with their rows
            _combine(out, dim, positions.to(out.device), given.at(picked, dim), how, own)
            return Part(out, rows, dim)
    layouts = [part.rows for part, at in ((given, dim), (asked, index_dim)) if part.is_along(at)]
    layout = (layouts and layouts[0]) or rows_for(call.family, index.shape[index_dim])
    route, places = look_up(rows, Part(asked.at(layout, index_dim), layout, index_dim), wraps=wraps)
    places, local = places.to(out.device), given.at(layout, dim)
    merged = out.new_full(resized(out.shape, dim, sum(map(len, route.parts))), _neutral(how, out.dtype))
    _combine(merged, dim, places, local, how, True)
    owned, arrived = route.deliver(merged.movedim(dim, 0).to(call.family.world.device))
    _combine(out, dim, owned.to(out.device), arrived.to(out.device).movedim(0, dim), how, own)
    return Part(out, rows, dim)


def _writable(call: Call, target: Part, rows: Rows, dim: int) -> Tensor:
    own = target.at(rows, dim)
    return own if call.in_place and target.rows is rows else own.clone(memory_format=torch.contiguous_format)


def _combine(out: Tensor, dim: int, index: Tensor, terms: Tensor, how: str, own: bool) -> None:
    index = index.view(resized([1] * out.dim(), dim, len(index))) if index.dim() == 1 else index
    index = index.expand(terms.shape)
    if how == "set":
        out.scatter_(dim, index, terms)
    elif how == "sum" and own:
        out.scatter_add_(dim, index, terms)
    else:
        out.scatter_reduce_(dim, index, terms, how, include_self=own)


def _neutral(how: str, dtype: torch.dtype) -> float:
    if how not in ("amax", "amin") or dtype == torch.bool:
        return how in ("prod", "amin")
    if dtype.is_floating_point:
        return torch.inf if how == "amin" else -torch.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


def _reduced(call: Call, x: Tensor, dim: int, index: Tensor, terms: Tensor, how: str, own: bool) -> Any:
    if how != "mean":
        return _finish(call, x, _put(call, x, dim, index, terms, how, own=own))
    if not x.is_floating_point():
        return NotImplemented
    ones = torch.ones_like(x), torch.ones_like(terms)
    counts = call.wrap(_put(call, ones[0], dim, index, ones[1], "sum", own=own))
    sums = call.wrap(_put(call, x.clone(), dim, index, terms, "sum", own=own))
    return _finish(call, x, part_of(sums / counts))


def _finish(call: Call, x: Tensor, result: Part) -> Any:
    if call.in_place:
        return call.assign(x, result)
    is_small = result.rows is not None and result.rows.size not in call.family.homes
    return result.whole(asked=True) if is_small and part_of(x).rows is None else result


def _is_across(call: Call, dim: int) -> bool:
    """Whether rows are indexed that another rank may hold."""
    parts = [part for part in map(part_of, call.tensors()) if part.rows is not None]
    return any(part.dim == dim or part.local.dim() == 1 for part in parts)


def _scatter(call: Call) -> Any:
    x, index = call["self"], call["index"]
    if not x.dim() or not index.dim():
        return NotImplemented
    dim = call["dim"] % x.dim()
    if not _is_across(call, dim):
        return along_other_dims(call)
    terms = call["src"] if "src" in call else torch.full_like(index, call["value"], dtype=x.dtype)
    how = "sum" if "add" in call.name else _REDUCTIONS.get(call.get("reduce"), call.get("reduce"))
    if terms.shape != index.shape or resized(index.shape, dim, x.shape[dim]) != x.shape or terms.dtype != x.dtype:
        return NotImplemented
    own = call.get("include_self", True)
    # Whole rows travel, so where each element has an index of its own, the others must be left neutral.
    expanded = all(index.stride(at) == 0 or index.shape[at] == 1 for at in range(x.dim()) if at != dim)
    if (how == "set" or not own) and not expanded:
        return NotImplemented
    return _reduced(call, x, dim, index, terms, how, own)


def _by_vector(call: Call) -> Any:
    """`index_add`, `index_copy`, `index_fill` and `index_reduce`."""
    x, index = call["self"], call["index"]
    if not x.dim() or not index.dim():
        return NotImplemented
    dim = call["dim"] % x.dim()
    if not _is_across(call, dim):
        return along_other_dims(call) if index.dim() != x.dim() else NotImplemented
    if index.dim() != 1:
        return NotImplemented
    shape = resized(x.shape, dim, len(index))
    if "value" in call:
        filled = torch.as_tensor(call["value"], device=x.device).to(x.dtype).expand(shape)
        return _finish(call, x, _put(call, x, dim, index, filled, "set", wraps=True))
    terms = call["source"] if call.get("alpha", 1) == 1 else call["source"] * call["alpha"]
    if terms.shape != shape or terms.dtype != x.dtype:
        return NotImplemented
    how = "sum" if "add" in call.name else call.get("reduce", "set")
    return _reduced(call, x, dim, index, terms, how, call.get("include_self", True))


def _index_put(call: Call) -> Any:
    original, values = call["self"], call["values"]
    found = one_index(original, call["indices"])
    if found is None or values.dtype != original.dtype:
        return NotImplemented
    (x, dim, index), how = found, "sum" if call["accumulate"] else "set"
    target, values = part_of(x), values.to(x.device)
    if target.rows is not None and target.dim != dim:
        return _put_in_rows(call, original, target, x, values)
    if index.dtype == torch.bool:
        mask = part_of(index)
        rows = target.rows or mask.rows or rows_for(call.family, len(index))
        chosen, positions = rows.select(mask.at(rows, 0))
        terms = part_of(_expanded(values, resized(x.shape, dim, chosen.size))).at(chosen, dim)
        out = _writable(call, target, rows, dim)
        _combine(out, dim, positions.to(x.device), terms, how, True)
        result = Part(out, rows, dim)
    else:
        terms = _expanded(values, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
        terms = terms.reshape(resized(x.shape, dim, index.numel()))
        result = _put(call, x, dim, index.reshape(-1), terms, how, wraps=True)
    return _finish(call, original, result if x is original else part_of(call.wrap(result).reshape(original.shape)))


def _put_in_rows(call: Call, original: Tensor, target: Part, x: Tensor, values: Tensor) -> Any:
    """As in `x[:, columns] = values`, with one vector for an index."""
    indices = [index for index in call["indices"] if index is not None]
    if x is not original or indices[0].dim() != 1 or values.dim() > x.dim() or target.rows is None:
        return NotImplemented
    own = part_of(values).at(target.rows, target.dim + values.dim() - x.dim())
    out = call.run(lambda index: part_of(index).whole(), self=target.local, values=own)
    return changed(original) if call.in_place else target._replace(local=out)


def _expanded(values: Tensor, shape: Any) -> Tensor:
    """Assignment also drops leading dimensions of one."""
    while values.dim() > len(shape) and len(values) == 1:
        values = values.squeeze(0)
    return values.expand(shape)


def _masked_scatter(call: Call) -> Any:
    x, mask = torch.broadcast_tensors(call["self"], call["mask"])
    x = call["self"] if call.in_place else x
    return (x if call.in_place else x.clone()).index_put_([mask], call["source"].reshape(-1)[: int(mask.sum())])


def _embedding_backward(call: Call) -> Any:
    gradient, index = call["grad_output"], call["indices"].reshape(-1)
    if call["scale_grad_by_freq"]:
        return NotImplemented
    terms = gradient.reshape(len(index), gradient.shape[-1])
    terms = terms if call["padding_idx"] < 0 else terms.masked_fill((index == call["padding_idx"])[:, None], 0)
    return terms.new_zeros(call["num_weights"], terms.shape[1]).index_add_(0, index, terms)


RULES = table(
    (_scatter, "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_"),
    (_by_vector, "index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_reduce index_reduce_"),
    (_index_put, "index_put index_put_ _index_put_impl_ _unsafe_index_put"),
    (_masked_scatter, "masked_scatter masked_scatter_"),
    (_embedding_backward, "embedding_dense_backward"),
)
