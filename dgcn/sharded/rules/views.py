"""Views. A meta tensor gives the result's shape and strides, and a rule gives its part."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from dgcn.sharded.call import Call, table
from dgcn.sharded.cell import View, ViewCell
from dgcn.sharded.part import Part, in_backward, resized, summed
from dgcn.sharded.rows import Rows
from dgcn.sharded.tensor import Sharded, history_of, on_cell, wrap

aten = torch.ops.aten
ViewRule = Callable[[Call, Part, Rows, torch.Size], View | None]


def view(call: Call, known: View | None = None) -> Any:
    """Any view of one tensor. `known` is its present value, if the caller has that."""
    x: Sharded = call.args[0]
    if (share := x.cell.share) is not None and call.name in _OF_SHARES and in_backward():
        return wrap(call.family, Part(call.op(share, *call.args[1:], **call.kwargs), is_share=True))
    parent = x.cell.root if call.name == "as_strided" else x.cell
    call = Call(call.family, call.op, (x.cell.meta, *call.args[1:]), call.kwargs)  # a view must not keep `x` alive
    meta, rule = call.run(), _RULES.get(call.name)

    def derive(part: Part) -> View:
        if part.rows is None:
            return View(part._replace(local=_applied(call, part.local, meta)))
        return (rule and rule(call, part, part.rows, meta.shape)) or _of_whole(call, part, meta)

    cell = ViewCell(parent, derive, meta, call.family.operation[1], known or derive(parent.read()))
    with torch.inference_mode(x.is_inference()):
        return on_cell(cell, x.dtype, x.device)


def _applied(call: Call, whole: Tensor, meta: Tensor) -> Tensor:
    if call.name == "as_strided":
        return whole.as_strided(meta.shape, meta.stride(), whole.storage_offset() + meta.storage_offset())
    return call.op(whole, *call.args[1:], **call.kwargs)


def _of_whole(call: Call, part: Part, meta: Tensor) -> View:
    whole = part.whole()
    return View(Part(_applied(call, whole, meta)), lambda parent, _: _store_whole(parent, whole))


def _store_whole(parent: Part, whole: Tensor) -> None:
    assert parent.rows is not None
    parent.local.copy_(Part(whole).at(parent.rows, parent.dim))


def _same(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View:
    return View(part)


def _permuted(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View:
    lengths = range(2, 2 + len(shape))  # all different, so that each dimension can be found again
    dim = call.run(self=torch.empty(tuple(lengths), device="meta")).shape.index(lengths[part.dim])
    return View(Part(call.run(self=part.local), rows, dim))


def _unsqueezed(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View:
    return View(Part(call.run(self=part.local), rows, part.dim + (call["dim"] % len(shape) <= part.dim)))


def _squeezed(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View | None:
    before = part.shape
    asked = call.get("dim", range(len(before)))
    dims = [dim % len(before) for dim in ([asked] if isinstance(asked, int) else asked) if before[dim] == 1]
    if part.dim in dims:
        return None
    return View(Part(part.local.squeeze(dims), rows, part.dim - sum(dim < part.dim for dim in dims)))


def _expanded(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View | None:
    dim = part.dim + len(shape) - part.local.dim()
    return (
        View(Part(part.local.expand(resized(shape, dim, rows.count)), rows, dim)) if shape[dim] == rows.size else None
    )


def _reshaped(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View | None:
    """The sharded dimension may swallow its neighbours, and give them up again."""
    before, after = math.prod(part.shape[: part.dim]), math.prod(part.shape[part.dim + 1 :])
    while rows.tiling is not None:
        rows, outer, inner = rows.tiling
        before, after = before * outer, after * inner
    for dim in range(len(shape)) if shape.numel() else ():
        ahead, behind = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if before % ahead == 0 and after % behind == 0:
            merged = rows.tiled(before // ahead, after // behind)
            local = part.local.reshape(resized(shape, dim, merged.count))
            return View(Part(local, merged, dim), lambda parent, new: _store_reshaped(parent.local, new))
    if not shape.numel() and part.dim < len(shape) and shape[: part.dim + 1] == part.shape[: part.dim + 1]:
        assert part.rows is not None
        return View(part._replace(local=part.local.reshape(resized(shape, part.dim, part.rows.count))))
    return None


def _store_reshaped(parent: Tensor, new: Tensor) -> None:
    """`reshape` copies rows that are a strided view of a copy."""
    if parent.data_ptr() != new.data_ptr():
        parent.copy_(new.view(parent.shape))


def _selected(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View:
    dim = call["dim"] % part.local.dim()
    if dim != part.dim:
        return View(Part(call.run(self=part.local), rows, part.dim - (dim < part.dim)))
    here = (rows.ids == call["index"] % rows.size).nonzero().view(-1).to(part.local.device)
    own = part.local.index_select(dim, here).sum(dim, dtype=part.local.dtype)

    def store(parent: Part, new: Tensor) -> None:
        parent.local.index_copy_(dim, here, new.unsqueeze(dim).narrow(dim, 0, len(here)))

    return View(Part(summed(call.family, own)), store)


def _sliced(call: Call, part: Part, rows: Rows, shape: torch.Size) -> View:
    dim = call["dim"] % part.local.dim()
    if dim != part.dim:
        return View(part._replace(local=call.run(self=part.local)))
    chosen = range(rows.size)[call["start"] : call["end"] : call["step"]]
    if len(chosen) == rows.size:
        return View(part)
    start = offset = 0
    for piece in rows.parents if rows.is_joined else ():  # as in the backward of `cat`
        if chosen == range(start, start + piece.size):
            return View(Part(part.local.narrow(dim, offset, piece.count), piece, dim))
        start, offset = start + piece.size, offset + piece.count
    subset, positions = rows.span(chosen)
    positions = positions.to(part.local.device)
    taken = Part(part.local.index_select(dim, positions), subset, dim)
    return View(taken, lambda parent, new: parent.local.index_copy_(dim, positions, new))


def _split(call: Call) -> list[Tensor]:
    x, dim, meta = call["self"], call["dim"], call.run(self=call["self"].cell.meta)
    stops = list(accumulate(piece.shape[dim] for piece in meta))
    return [aten.slice.Tensor(x, dim, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def _unbind(call: Call) -> list[Tensor]:
    x, part = call["self"], call.part()
    dim = call["dim"] % x.dim()
    if not part.is_along(dim):
        return [aten.select.int(x, dim, index) for index in range(x.shape[dim])]
    whole, history, rows = part.whole(), call.family.operation[1], []  # a loop over the rows costs one message
    for index, row in enumerate(whole.unbind(dim)):
        call.family.operation = "unbind", hash((history, index))
        known = View(Part(row), lambda parent, _: _store_whole(parent, whole))
        rows.append(view(Call(call.family, aten.select.int, (x, dim, index), {}), known))
    return rows


def _view_in_place(call: Call) -> Tensor:
    """`unsqueeze_` and its like turn a tensor into a view of what it was."""
    x = call["self"]
    op = getattr(getattr(aten, call.name[:-1]), "int" if call.name == "transpose_" else call.op._overloadname)
    x.cell = op(*call.args, **call.kwargs).cell
    x.cell.history = hash((x.cell.history, history_of(call.name)))
    with no_dispatch():
        aten.as_strided_.default(x, x.cell.meta.shape, x.cell.meta.stride(), x.cell.meta.storage_offset())
    return x


_OF_SHARES = frozenset(
    ["alias", "detach", "t", "transpose", "permute", "view", "_unsafe_view", "squeeze", "unsqueeze", "select", "slice"]
)
_RULES: dict[str, ViewRule] = table(
    (_same, "alias detach lift_fresh"),
    (_permuted, "t transpose permute"),
    (_unsqueezed, "unsqueeze"),
    (_squeezed, "squeeze"),
    (_expanded, "expand"),
    (_reshaped, "view _unsafe_view _reshape_alias"),
    (_selected, "select"),
    (_sliced, "slice"),
)
RULES = table(
    (view, "view.default _unsafe_view as_strided diagonal unfold"),
    (view, " ".join(name for name in _RULES if name != "view")),
    (_split, "split unsafe_split split_with_sizes unsafe_split_with_sizes"),
    (_unbind, "unbind"),
    (_view_in_place, "t_ transpose_ squeeze_ unsqueeze_"),
    (lambda call: call["self"], "detach_"),
)
