import numpy as np
import pytest
import torch

from dgcn.errors import UsageError
from dgcn.kernels import Block
from tests.kernels.cases import WIDTHS, Cases, assert_close, assert_guards_intact, dense, exact, finished, to_scipy


def random_options(cases, rows, columns, width):
    options = {
        "column_scale": cases.maybe(cases.floats(columns)),
        "row_scale": cases.maybe(cases.floats(rows)),
        "accumulate": cases.choice(False, True),
        "diagonal": cases.maybe(cases.floats(rows)),
    }
    if options["diagonal"] is not None and (rows > columns or cases.choice(False, True)):
        options["diagonal_rows"] = cases.integers(-1, columns, rows)
    return options | cases.epilogue(rows, width)


def expected_product(
    matrix, x, out, column_scale=None, row_scale=None, accumulate=False, diagonal=None, diagonal_rows=None, **epilogue
):
    x = exact(x)
    total = torch.as_tensor(matrix @ (x if column_scale is None else x * exact(column_scale)[:, None]).numpy())
    if row_scale is not None:
        total *= exact(row_scale)[:, None]
    if accumulate:
        total += exact(out)
    if diagonal is not None:
        own = torch.arange(len(out)) if diagonal_rows is None else diagonal_rows.cpu()
        total[own >= 0] += exact(diagonal)[own >= 0, None] * x[own[own >= 0]]
    return finished(total, **epilogue)


def check_product(product, matrix, cases, width):
    rows, columns = matrix.shape
    x, out = cases.matrix(columns, width), cases.matrix(rows, width)
    options = random_options(cases, rows, columns, width)
    expected = expected_product(matrix, x, out, **options)
    if not options["accumulate"]:
        out.fill_(torch.nan)
    product.multiply(x, out, **options)
    assert_close(out, expected)
    assert_guards_intact(out)


def test_random_products_with_random_options_match_dense_algebra(backend):
    for seed in range(120):
        cases = Cases(seed, backend.device)
        rows, columns = cases.choice(0, 1, 9, 70, 300), cases.choice(0, 1, 9, 70, 600)
        block = cases.block(rows, columns, cases.choice(0, 3, 40), cases.choice(False, True))
        keys = [cases.maybe(cases.integers(-3, 3, count).int().cpu() * 2**29) for count in (rows, columns)]
        check_product(backend.prepare(block, *keys), dense(block).numpy(), cases, cases.choice(0, *WIDTHS))


def clustered_block(weighted):
    """Dense enough for small tiles near the diagonal and large ones beside them, with a scattered rest and a hub."""
    rng, rows, columns = np.random.default_rng(0), 1500, 26000
    near = rng.integers(0, 900, (rows, 70)) + 9000 * (np.arange(rows) % 2)[:, None]
    beside = rng.integers(0, 7000, (rows, 24))
    indices = np.hstack([near, beside, rng.integers(0, columns, (rows, 6))]).ravel()
    indices = rng.permutation(columns)[np.append(indices, np.arange(columns))]
    offsets = np.append(np.arange(rows + 1) * 100, len(indices))
    values = torch.from_numpy(rng.standard_normal(len(indices), dtype=np.float32)) if weighted else None
    return Block(torch.from_numpy(offsets), torch.from_numpy(indices).int(), values, columns)


@pytest.mark.parametrize("weighted", [False, True])
def test_clustered_block_with_a_hub_row(backend, weighted):
    block = clustered_block(weighted)
    torch.set_num_threads(2)
    product = backend.prepare(block, torch.arange(block.num_rows).int() % 2, torch.zeros(block.num_columns).int())
    for width in (5, 41):
        check_product(product, to_scipy(block), Cases(width, backend.device), width)


@pytest.mark.parametrize("degree", [4, 200])
def test_native_product_repeats_bit_for_bit_on_any_number_of_threads(native, degree):
    cases = Cases(1)
    block, x = cases.block(3000, 3000, degree, True), cases.floats(3000, 70)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(torch.empty(3000, 70))
        native.prepare(block).multiply(x, results[-1])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_non_finite_row_reaches_only_its_neighbours(backend):
    cases = Cases(2, backend.device)
    block, x, out = cases.block(200, 50, 5, False), cases.floats(50, 20), cases.floats(200, 20)
    x[0], x[7] = torch.inf, torch.nan
    backend.prepare(block).multiply(x, out)
    assert torch.equal(~out.isfinite().all(1).cpu(), dense(block)[:, [0, 7]].sum(1) > 0)


def test_bfloat16_rows_are_summed_in_float32(backend):
    block = Block(torch.tensor([0, 4000]), torch.arange(4000).int(), None, 4000)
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
        product.multiply(cases.floats(5, 2), cases.floats(4, 2), mask=cases.mask(3))
