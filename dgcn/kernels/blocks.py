"""Set-up operations on blocks through SciPy, for the back ends that have no native code."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgcn.kernels.base import Block


def select(block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
    if rows is not None:
        block = _from_scipy(_to_scipy(block)[rows.numpy()], block.values is not None, block.num_columns)
    if column_map is None:
        return Block(block.offsets, block.columns, block.values, num_columns)
    columns = column_map.index_select(0, block.columns)
    kept = columns >= 0
    if kept.all():
        return Block(block.offsets, columns, block.values, num_columns)
    offsets = torch.zeros_like(block.offsets)
    filled = block.offsets.diff() > 0
    counts = np.add.reduceat(kept.numpy(), block.offsets[:-1][filled].numpy(), dtype=np.int64)
    offsets[1:][filled] = torch.from_numpy(counts)
    values = None if block.values is None else torch.from_numpy(block.values.numpy()[kept.numpy()])
    return Block(offsets.cumsum_(0), torch.from_numpy(columns.numpy()[kept.numpy()]), values, num_columns)


def transpose(block: Block) -> Block:
    return _from_scipy(_to_scipy(block).tocsc(), block.values is not None, block.num_rows)


def used_columns(block: Block, rows: Tensor | None) -> Tensor:
    used = np.zeros(block.num_columns, dtype=bool)
    used[select(block, rows, None, block.num_columns).columns.numpy()] = True
    return torch.from_numpy(used)


def merge_repeats(block: Block) -> Block:
    """The same matrix with ascending, distinct columns in each row, as torch's CSR layout requires."""
    matrix = _to_scipy(block)
    if matrix.has_canonical_format:
        return block
    matrix = matrix.copy()
    matrix.data = matrix.data.astype(np.float32, copy=False)
    matrix.sum_duplicates()
    return _from_scipy(matrix, True, block.num_columns)


def _to_scipy(block: Block) -> Any:
    from scipy.sparse import csr_matrix

    data = np.ones(block.num_entries, dtype=np.int8) if block.values is None else block.values.numpy()
    return csr_matrix((data, block.columns.numpy(), block.offsets.numpy()), (block.num_rows, block.num_columns))


def _from_scipy(matrix: Any, weighted: bool, num_columns: int) -> Block:
    values = torch.from_numpy(matrix.data) if weighted else None
    return Block(torch.from_numpy(matrix.indptr).long(), torch.from_numpy(matrix.indices).int(), values, num_columns)
