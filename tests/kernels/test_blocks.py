import pytest
import torch

from dgcn.kernels.blocks import merge_repeats
from tests.kernels.cases import Cases, assert_close, dense, to_scipy


def small_blocks(kernel):
    for seed in range(50):
        cases = Cases(seed, kernel.device)
        shape = cases.choice(0, 1, 8, 60), cases.choice(0, 1, 8, 60)
        yield cases, cases.block(*shape, cases.choice(0, 2, 20), cases.choice(False, True))


def some_rows(cases, block):
    return cases.maybe(torch.from_numpy(cases.rng.permutation(block.num_rows)[: block.num_rows // 2]).to(cases.device))


def entries_by_row(block):
    values = [1.0] * block.num_entries if block.values is None else block.values.tolist()
    entries, offsets = list(zip(block.columns.tolist(), values, strict=True)), block.offsets.tolist()
    return [entries[offsets[row] : offsets[row + 1]] for row in range(block.num_rows)]


def test_select_renames_and_drops_columns_and_keeps_their_order(kernel):
    for cases, block in small_blocks(kernel):
        rows, column_map = some_rows(cases, block), cases.maybe(cases.integers(-1, 4, block.num_columns).int())
        chosen = kernel.select(block, rows, column_map, block.num_columns if column_map is None else 4)
        names = range(block.num_columns) if column_map is None else column_map.tolist()
        renamed = [[(names[c], value) for c, value in row if names[c] >= 0] for row in entries_by_row(block)]
        assert entries_by_row(chosen) == (renamed if rows is None else [renamed[row] for row in rows])
        assert (chosen.offsets.dtype, chosen.columns.dtype) == (torch.int64, torch.int32)


def test_transpose_gives_ascending_columns(kernel):
    for _, block in small_blocks(kernel):
        transposed = kernel.transpose(block)
        assert_close(dense(transposed), dense(block).t())
        assert (transposed.values is None) == (block.values is None)
        assert all(row == sorted(row, key=lambda entry: entry[0]) for row in entries_by_row(transposed))


def test_merging_repeats_keeps_the_matrix(twin):
    for _, block in small_blocks(twin):
        merged = merge_repeats(block)
        assert_close(dense(merged), dense(block))
        assert to_scipy(merged).has_canonical_format
        assert merge_repeats(merged) is merged


def test_used_columns(kernel):
    for cases, block in small_blocks(kernel):
        rows, entries = some_rows(cases, block), entries_by_row(block)
        used = {column for row in (range(block.num_rows) if rows is None else rows) for column, _ in entries[row]}
        assert kernel.used_columns(block, rows).tolist() == [column in used for column in range(block.num_columns)]


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_do_not_change_the_result(native, twin, threads):
    cases = Cases(0)
    block = cases.block(3000, 500, 40, True)
    rows, column_map = cases.integers(0, 3000, 2000), cases.integers(-1, 3, 500).int()
    torch.set_num_threads(threads)
    for operation in (lambda k: k.transpose(block), lambda k: k.select(block, rows, column_map, 3)):
        ours, theirs = to_scipy(operation(native)), to_scipy(operation(twin))
        assert all((getattr(ours, part) == getattr(theirs, part)).all() for part in ("indptr", "indices", "data"))
    assert torch.equal(native.used_columns(block, rows), twin.used_columns(block, rows))
