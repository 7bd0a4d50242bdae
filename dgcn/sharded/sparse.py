"""A sparse matrix that every rank has whole, such as `adj_t`, times sharded rows. None leaves a call to assembly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dgcn.sharded.boundary import begin, from_local, shared, to_local
from dgcn.sharded.part import Part
from dgcn.sharded.rows import rows_for
from dgcn.sharded.tensor import Sharded, part_of


def sparse_product(matrix: Any = None, x: Any = None, reduce: str = "sum", **more: Any) -> Tensor | None:
    """For `torch.sparse.mm` and its like."""
    if more or not isinstance(matrix, Tensor) or matrix.layout == torch.strided or not isinstance(x, Sharded):
        return None
    if matrix.dim() != 2 or x.dim() != 2 or matrix.shape[1] != len(x) or reduce not in ("sum", "mean"):
        return None
    entries = matrix.to_sparse_coo().coalesce()
    targets, sources = entries.indices()
    return _by_entries(len(matrix), targets, sources, entries.values(), x, reduce == "mean")


def torch_sparse_product(name: str, row: Any, rowptr: Tensor, col: Tensor, value: Any, *more: Any) -> Tensor | None:
    """For the operations behind torch-sparse's `SparseTensor`, whose last argument is the rows."""
    if not isinstance(x := more[-1], Sharded) or x.dim() != 2 or isinstance(value, Sharded):
        return None
    values = torch.ones_like(col, dtype=x.dtype) if value is None else value
    return _by_entries(len(rowptr) - 1, torch.repeat_interleave(rowptr.diff()), col, values, x, name == "spmm_mean")


def _by_entries(height: int, targets: Tensor, sources: Tensor, values: Tensor, x: Sharded, mean: bool) -> Tensor:
    family = x.cell.family
    begin(family, "a sparse product", x, values)
    table, rows = part_of(x), rows_for(family, height)
    inputs = table.rows if table.is_along(0) and table.rows else rows_for(family, len(x))
    own, positions = rows.pick(targets, wraps=False)
    route, places = inputs.lookup(Part(sources).at(own, 0), own.size, wraps=False)
    weights = shared(values, family)[own.ids]
    if mean:
        weights = weights / positions.bincount(minlength=rows.count)[positions]
    needed = route.gather(to_local(x, inputs))
    ends, shape = torch.stack([positions, places]), (rows.count, len(needed))
    block = torch.sparse_coo_tensor(ends, weights, shape, check_invariants=False)
    return from_local(torch.sparse.mm(block, needed), rows, meets=True)
