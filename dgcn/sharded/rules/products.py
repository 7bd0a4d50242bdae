"""Dense matrix products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.sharded.call import Call, table
from dgcn.sharded.part import Part, contracted
from dgcn.sharded.tensor import part_of


def _product(call: Call) -> Any:
    """`mm` and `bmm`: a sharded dimension is one of the result's, or the one that is summed over."""
    left, right = map(part_of, call.args[:2])
    count = left.local.dim()
    if right.local.dim() != count or left.shape[-1] != right.shape[-2] or left.shape[:-2] != right.shape[:-2]:
        raise RuntimeError(f"matrices of shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    height, width = count - 2, count - 1
    for part in (left, right):
        if part.rows is not None and part.dim < height:
            return Part(call.op(left.at(part.rows, 0), right.at(part.rows, 0)), part.rows)
    if left.is_along(height):
        return left._replace(local=call.op(left.local, right.whole()))
    if right.is_along(width):
        return right._replace(local=call.op(left.whole(), right.local))
    rows = left.rows or right.rows
    if rows is None:
        return NotImplemented
    return contracted(call.family, call.op(left.at(rows, width), right.at(rows, height)))


def _added_product(call: Call) -> Any:
    """`addmm`, `baddbmm` and `addmv`."""
    (term, first, second), beta, alpha = call.args, call["beta"], call["alpha"]
    left, right, added = map(part_of, (first, second, term))
    if call.name == "addmm" and left.is_along(0) and right.rows is None and left.rows is not None:
        local = call.op(added.at(left.rows, term.dim() - 2), left.local, right.local, beta=beta, alpha=alpha)
        return left._replace(local=local)
    if not term.is_floating_point():
        return NotImplemented
    product = (first @ second) * alpha
    return torch.add(product, term, alpha=beta) if beta else product


def _with_vector(call: Call) -> Tensor:
    first, vector = call.args
    return torch.mm(first if call.name == "mv" else first[None], vector[:, None]).reshape(first.shape[:-1])


RULES = table((_product, "mm.default bmm.default"), (_added_product, "addmm baddbmm addmv"), (_with_vector, "mv dot"))
