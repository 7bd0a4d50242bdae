from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from dgcn.errors import UsageError
from dgcn.kernels import Block, Epilogue, Scales
from dgcn.kernels.blocks import merge_repeats
from dgcn.kernels.native_kernel import LayoutProduct
from tests.kernels.cases import TYPES, WIDTHS, Cases, assert_close, check_product, dense, exact, sample, to_scipy


def check_random_products(kernel, prepare, **fixed):
    for seed in sample(kernel, range(80)):
        cases = Cases(seed, kernel.device)
        rows, columns = cases.choice(0, 1, 9, 70, 300), cases.choice(0, 1, 9, 70, 600)
        block = cases.block(rows, columns, cases.choice(0, 3, 40), cases.choice(False, True))
        keys = [cases.maybe(cases.integers(-3, 3, count).int() * 2**29) for count in (rows, columns)]
        check_product(prepare(block, *keys), dense(block).numpy(), cases, cases.choice(0, *WIDTHS, 200), **fixed)


def test_random_products_with_random_options_match_dense_algebra(backend):
    check_random_products(backend, backend.prepare)


def test_the_layout_of_large_blocks_is_right_for_small_ones_too(native):
    check_random_products(native, partial(LayoutProduct, native.context))


@pytest.mark.parametrize("types", [TYPES, TYPES[::-1], TYPES[1:] * 2])
def test_native_products_of_either_type_into_either(native, types):
    for prepare in (native.prepare, partial(LayoutProduct, native.context)):
        check_random_products(native, prepare, types=types)


def test_wrapped_block(backend):
    cases = Cases(0, backend.device)
    block = merge_repeats(cases.block(60, 90, 8, True))
    check_product(backend.wrap(block), to_scipy(block), cases, 41)


def clustered_block(weighted):
    """Has small tiles in two clusters, several large tiles, scattered entries and a hub."""
    rng, rows, columns = np.random.default_rng(0), 2500, 26000
    near = rng.integers(0, 900, (rows, 120)) + 9000 * (np.arange(rows) % 2)[:, None]
    indices = np.hstack([near, rng.integers(0, 17000, (rows, 29)), rng.integers(0, columns, (rows, 1))]).ravel()
    indices = rng.permutation(columns)[np.append(indices, np.arange(columns))]
    offsets = np.append(np.arange(rows + 1) * 150, len(indices))
    values = torch.from_numpy(rng.standard_normal(len(indices), dtype=np.float32)) if weighted else None
    return Block(torch.from_numpy(offsets), torch.from_numpy(indices).int(), values, columns)


@pytest.mark.parametrize("weighted", [False, True])
def test_tiled_block_with_a_hub_row(native, weighted):
    block = clustered_block(weighted)
    torch.set_num_threads(2)
    product = LayoutProduct(native.context, block, torch.arange(block.num_rows).int() % 2, None)
    for width in (5, 16, 41, 140):
        for scale in (None, Cases(0).floats(block.num_columns)):
            check_product(product, to_scipy(block), Cases(width), width, right=scale)


@pytest.mark.parametrize("weighted", [False, True])
def test_tiles_of_bfloat16_pairs_sum_whole_numbers_exactly(native, weighted):
    block = clustered_block(weighted)
    block = replace(block, values=block.values.round()) if weighted else block
    product = LayoutProduct(native.context, block, torch.arange(block.num_rows).int() % 2, None)
    for width in (16, 17, 41, 64, 140):
        x, out = Cases(width).floats(block.num_columns, width).mul(30).round(), torch.empty(block.num_rows, width)
        product.multiply(x.bfloat16(), out)
        assert np.array_equal(out, to_scipy(block) @ x.numpy())


def test_block_with_more_columns_than_16_bits_count(backend):
    cases = Cases(4, backend.device)
    block = cases.block(30000, 70000, 10, False)
    keys = cases.integers(0, 9, 70000).int()
    check_product(backend.prepare(block, keys[:30000], keys), to_scipy(block), cases, 8)


@pytest.mark.parametrize(("dtype", "width", "most"), [(torch.float32, 128, 65521), (torch.bfloat16, 256, 251)])
def test_operands_too_large_for_the_cache(native, dtype, width, most):
    """Packed operands and results of this size are written past the cache."""
    rows, repeats = 33000, 16
    sources = torch.arange(rows).flip(0)
    block = Block(torch.arange(rows + 1) * repeats, sources.repeat_interleave(repeats).int(), None, rows)
    x, out = (torch.arange(rows * width) % most).to(dtype).view(rows, width), native.empty(rows, width, dtype)
    native.prepare(block).multiply(x, out, Scales(torch.full((rows,), 1 / repeats)))
    assert torch.equal(out, x[sources])
    assert torch.equal(native.take_rows(x, sources, None), out)
    assert torch.equal(native.linear(x, torch.eye(width)), x)


def test_wide_product_on_a_wrapped_dense_block(native):
    rows, columns = 100, 8200
    block = Block(torch.arange(rows + 1) * 6000, (torch.arange(rows * 6000) % 6000).int(), None, columns)
    x, out = Cases(0).floats(columns, 130), torch.empty(rows, 130)
    native.wrap(block).multiply(x, out)
    assert_close(out, exact(x)[:6000].sum(0).expand(rows, -1))


@pytest.mark.parametrize("degree", [4, 60])
def test_native_product_repeats_bit_for_bit_on_any_number_of_threads(native, degree):
    cases = Cases(1)
    block, x = cases.block(3000, 3000, degree, True), cases.floats(3000, 70)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(torch.empty(2, 3000, 70))
        LayoutProduct(native.context, block, None, None).multiply(x, results[-1][0])
        native.wrap(block).multiply(x, results[-1][1])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_non_finite_row_reaches_only_its_neighbours(backend):
    cases = Cases(2, backend.device)
    block, x, out = cases.block(200, 50, 5, False), cases.floats(50, 20), cases.floats(200, 20)
    x[0], x[7] = torch.inf, torch.nan
    for columns in (50, 40000):
        operand = torch.cat([x, x.new_zeros(columns - 50, 20)])
        backend.prepare(Block(block.offsets, block.columns, None, columns)).multiply(operand, out)
        assert torch.equal(~out.isfinite().all(1).cpu(), dense(block)[:, [0, 7]].sum(1) > 0)


def test_bfloat16_rows_are_summed_in_float32(backend):
    block = Block(torch.tensor([0, 4000]), torch.arange(4000).int(), None, 4000).to(backend.device)
    x = torch.ones(4000, 3, dtype=torch.bfloat16, device=backend.device)
    for dtype in (torch.float32, torch.bfloat16):
        out = backend.empty(1, 3, dtype)
        backend.prepare(block).multiply(x, out)
        assert out.tolist() == [[4000] * 3]


def test_mismatched_operands_are_refused(backend):
    cases = Cases(3, backend.device)
    product = backend.prepare(cases.block(4, 5, 2, False))
    with pytest.raises(UsageError, match=r"4×5 block cannot multiply \[6, 2\]"):
        product.multiply(cases.floats(6, 2), cases.floats(4, 2))
    with pytest.raises(UsageError, match="dropout mask"):
        product.multiply(cases.floats(5, 2), cases.floats(4, 2), epilogue=Epilogue(dropout=cases.mask(3)))
