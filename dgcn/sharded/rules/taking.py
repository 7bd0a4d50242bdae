"""Reading rows by an index or a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.sharded.call import Call, table
from dgcn.sharded.part import Part, gathered
from dgcn.sharded.rows import Lookup, Rows, refuse_stray, stray_index
from dgcn.sharded.rules.elementwise import along_other_dims
from dgcn.sharded.tensor import part_of


def look_up(rows: Rows, index: Part, *, wraps: bool = False) -> Lookup:
    """PyG expands an index along the features. Those repeats need no planning, and the result's index lacks them."""
    assert index.rows is not None
    local = index.local
    for dim in range(local.dim()):
        if dim != index.dim and local.stride(dim) == 0 and local.shape[dim] > 1:
            local = local.narrow(dim, 0, 1)
    route, places = rows.lookup(local.flatten(), index.rows.size, wraps=wraps)
    return Lookup(route, places.view(local.shape))


def _take(call: Call, x: Tensor, dim: int, index: Tensor, *, wraps: bool) -> Any:
    """`x` with `dim` replaced by the dimensions of `index`."""
    if index.dim() != 1:
        taken = _take(call, x, dim, index.reshape(-1), wraps=wraps)
        if taken is NotImplemented:
            return taken
        return call.wrap(taken).reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]).clone()
    table, asked = part_of(x), part_of(index)
    if table.is_along(dim) and table.rows is not None:
        if asked.rows is None:  # Each row stays where it is.
            rows, positions = table.rows.pick(asked.local, wraps=wraps)
            return Part(table.local.index_select(dim, positions.to(x.device)), rows, dim)
        lookup = look_up(table.rows, asked, wraps=wraps)
        return Part(gathered(table.local, dim, lookup).index_select(dim, lookup.places.to(x.device)), asked.rows, dim)
    if table.rows is not None:
        return table._replace(local=_selected(table.local, dim, asked.whole(), wraps))
    if asked.rows is None:
        return NotImplemented
    _require_inside(index, x.shape[dim], wraps)
    return Part(_selected(table.local, dim, asked.local, wraps), asked.rows, dim)


def _selected(x: Tensor, dim: int, index: Tensor, wraps: bool) -> Tensor:
    return torch.ops.aten.index.Tensor(x, [*[None] * dim, index]) if wraps else x.index_select(dim, index)


def _require_inside(index: Tensor, size: int, wraps: bool) -> None:
    """Raise on every rank, and not only on the one that holds a stray index."""
    refuse_stray(stray_index(index, size, wraps), size)


def _index_select(call: Call) -> Any:
    x, index = call["self"], call["index"]
    if not x.dim() or index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return _take(call, x, call["dim"] % x.dim(), index, wraps=False)


def _embedding(call: Call) -> Any:
    return _take(call, call["weight"], 0, call["indices"], wraps=False)


def one_index(x: Tensor, indices: list[Tensor | None]) -> tuple[Tensor, int, Tensor] | None:
    """Advanced indexing as one index along one dimension of a reshaped `x`, if the indices stand side by side."""
    given = [index for index in indices if index is not None]
    dim = next(position for position, index in enumerate(indices) if index is not None)
    if any(index is None for index in indices[dim : dim + len(given)]) or any(i.dtype == torch.uint8 for i in given):
        return None
    if len(given) == 1 and given[0].dtype == torch.bool:
        mask = given[0]
        if mask.shape != x.shape[dim : dim + mask.dim()]:
            raise IndexError(f"a mask of shape {list(mask.shape)} does not match a tensor of shape {list(x.shape)}")
        return (x.flatten(dim, dim + mask.dim() - 1), dim, mask.flatten()) if mask.dim() else None
    if len(given) == 1:
        return x, dim, given[0]
    given = [one for index in given for one in (index.nonzero().unbind(1) if index.dtype == torch.bool else [index])]
    merged: Any = 0
    for index, size in zip(given, x.shape[dim:], strict=False):
        _require_inside(index, size, True)
        merged = merged * size + index.long() % max(1, size)
    return x.flatten(dim, dim + len(given) - 1), dim, merged


def _index(call: Call) -> Any:
    found = one_index(call["self"], call["indices"])
    if found is None:
        return NotImplemented
    x, dim, index = found
    if index.dtype != torch.bool:
        return _take(call, x, dim, index, wraps=True)
    table, mask = part_of(x), part_of(index)
    rows = table.rows if table.is_along(dim) else mask.rows if table.rows is None else None
    if rows is None:
        return _take(call, x, dim, mask.whole().nonzero().view(-1), wraps=False)
    chosen, positions = rows.select(mask.at(rows, 0))
    return Part(table.at(rows, dim).index_select(dim, positions.to(x.device)), chosen, dim)


def _masked_select(call: Call) -> Tensor:
    x, mask = torch.broadcast_tensors(call["self"], call["mask"])
    return x.reshape(-1)[mask.reshape(-1)]


def _nonzero(call: Call) -> Any:
    x = call["self"]
    mask = part_of((x != 0).reshape(-1))
    if mask.rows is None:
        return NotImplemented
    chosen, positions = mask.rows.select(mask.local)
    return Part(torch.stack(torch.unravel_index(mask.rows.ids[positions], x.shape), 1).to(x.device), chosen)


def _gather(call: Call) -> Any:
    x, table, asked = call["self"], call.part(), call.part("index")
    if not x.dim():
        return NotImplemented
    dim = call["dim"] % x.dim()
    if not table.is_along(dim):
        if table.rows is None and asked.rows is not None and asked.dim == dim:
            _require_inside(call["index"], x.shape[dim], False)
            return asked._replace(local=call.run(self=table.local, index=asked.local))
        return along_other_dims(call)
    if not asked.is_along(dim) or table.rows is None:
        return NotImplemented
    lookup = look_up(table.rows, asked)
    index = lookup.places.to(x.device).expand(asked.local.shape)
    return asked._replace(local=gathered(table.local, dim, lookup).gather(dim, index))


RULES = table(
    (_index_select, "index_select"),
    (_embedding, "embedding"),
    (_index, "index.Tensor _unsafe_index"),
    (_masked_select, "masked_select"),
    (_nonzero, "nonzero"),
    (_gather, "gather"),
)
