"""Set-up operations on blocks in plain torch, on whichever device the block lies."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.kernels.base import Block


def select(block: Block, rows: Tensor | None, column_map: Tensor | None, num_columns: int) -> Block:
    offsets, columns, values = block.offsets, block.columns, block.values
    if rows is not None:
        lengths = offsets.diff()[rows]
        starts, offsets = offsets[rows], offsets_of(lengths)
        index_type = _index_type(max(block.num_entries, int(offsets[-1])))
        entries = (starts - offsets[:-1]).to(index_type).repeat_interleave(lengths.to(index_type))
        entries += torch.arange(len(entries), dtype=index_type, device=entries.device)
        columns, values = columns.index_select(0, entries), _take(values, entries)
    if column_map is not None:
        columns = column_map.index_select(0, columns)
        if not (kept := columns >= 0).all():
            entries = kept.nonzero().view(-1)
            offsets, columns, values = torch.searchsorted(entries, offsets), columns[entries], _take(values, entries)
    return Block(offsets, columns, values, num_columns)


def transpose(block: Block) -> Block:
    order = block.columns.argsort(stable=True)
    lengths = block.offsets.diff().to(_index_type(block.num_entries))
    rows = torch.repeat_interleave(lengths).int()[order]
    offsets = offsets_of(block.columns.bincount(minlength=block.num_columns))
    return Block(offsets, rows, _take(block.values, order), block.num_rows)


def used_columns(block: Block, rows: Tensor | None) -> Tensor:
    return select(block, rows, None, block.num_columns).columns.bincount(minlength=block.num_columns) > 0


def merge_repeats(block: Block) -> Block:
    """The same matrix with ascending, distinct columns in each row, as torch's CSR layout requires."""
    descents = (block.columns[1:] <= block.columns[:-1]).nonzero().view(-1) + 1
    if torch.isin(descents, block.offsets).all():
        return block
    keys, order = (block.entry_rows() * block.num_columns + block.columns).sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    values = (
        counts.float() if block.values is None else torch.segment_reduce(block.values[order], "sum", lengths=counts)
    )
    offsets = offsets_of((keys // block.num_columns).bincount(minlength=block.num_rows))
    return Block(offsets, (keys % block.num_columns).int(), values, block.num_columns)


def with_entries(block: Block, rows: Tensor, columns: Tensor, values: Tensor) -> Block:
    """With these further entries at the ends of their rows, which ascend. A block of ones ignores their values."""
    places = block.offsets[rows + 1] + torch.arange(len(rows), device=rows.device)
    is_old = rows.new_ones(block.num_entries + len(rows), dtype=torch.bool).index_fill_(0, places, False)

    def merged(old: Tensor, new: Tensor) -> Tensor:
        return old.new_empty(len(is_old)).masked_scatter_(is_old, old).index_copy_(0, places, new.to(old))

    offsets = block.offsets + torch.searchsorted(rows, torch.arange(len(block.offsets), device=rows.device))
    values_of_all = None if block.values is None else merged(block.values, values)
    return Block(offsets, merged(block.columns, columns), values_of_all, block.num_columns)


def one_in_each_row(columns: Tensor, num_columns: int) -> Block:
    """Its transpose lists the positions of each value in `columns`, so transposing it is a counting sort."""
    return Block(torch.arange(len(columns) + 1, device=columns.device), columns, None, num_columns)


def cache_order(keys: Tensor | None, degrees: Tensor) -> Tensor:
    """By community, and within it by falling degree."""
    order = degrees.argsort(stable=True, descending=True)
    return order if keys is None else order[keys[order].argsort(stable=True)]


def inverse_of(places: Tensor, size: int) -> Tensor:
    """int32: where each index below `size` stands among the places, or −1. It is a column map for `select`."""
    numbers = torch.arange(len(places), dtype=torch.int32, device=places.device)
    return numbers.new_full((size,), -1).index_copy_(0, places, numbers)


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def _take(values: Tensor | None, entries: Tensor) -> Tensor | None:
    return None if values is None else values.index_select(0, entries)


def _index_type(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 else torch.int64
