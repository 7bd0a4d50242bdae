import numpy as np
import pytest
import torch

from dgcn.classic import Summa
from dgcn.classic.loss import log_softmax
from dgcn.errors import UsageError
from dgcn.grid import Grid
from tests.support.graphs import assert_matches

# (m, k, n) for an m×k times a k×n matrix: primes, sizes below the grid's side, nothing at all, and seeded ones.
SIZES = [(13, 17, 7), (2, 1, 2), (1, 37, 1), (5, 0, 4), (0, 3, 2)]
SIZES += torch.randint(1, 70, (2, 3), generator=torch.Generator().manual_seed(0)).tolist()


def operands(m, k, n):
    generator = torch.Generator().manual_seed(m + k + n)
    a, b = torch.randn(m, k, generator=generator), torch.randn(k, n, generator=generator)
    return a, b, a * (torch.rand(m, k, generator=generator) < 0.3)


def compute(world, kernel):
    summa = Summa(Grid(world), kernel)
    results = []
    for sizes in SIZES:
        whole_a, whole_b, whole_s = operands(*sizes)
        a, b, s = summa.dense(whole_a), summa.dense(whole_b), summa.sparse(whole_s.to_sparse())
        a_t, b_t = summa.transpose(a), summa.transpose(b)
        matrices = {
            "S·B": summa.sparse_product(s, b),
            "Sᵀ·A": summa.sparse_product(summa.sparse_transpose(s), a),
            "S·Aᵀ": summa.sparse_product(s, a_t),
            "A·B": summa.dense_product(a, b),
            "Aᵀ·A": summa.dense_product(a_t, a),
            "Bᵀ·Aᵀ": summa.dense_product(b_t, a_t),
            "A·W": summa.replicated_product(a, whole_b),
            "Aᵀ·W": summa.replicated_product(a_t, whole_s),
            "Aᵀ": a_t,
            "Aᵀᵀ": summa.transpose(a_t),
        }
        results.append({name: summa.gather(matrix) for name, matrix in matrices.items()})
    return results


@pytest.mark.parametrize(("size", "kernel"), [(1, "auto"), (4, "auto"), (9, "auto"), (4, "torch")])
def test_each_primitive_equals_the_one_process_result(ranks, size, kernel):
    for results in ranks.run(size, compute, kernel):
        for sizes, result in zip(SIZES, results, strict=True):
            a, b, s = operands(*sizes)
            expected = [s @ b, s.T @ a, s @ a.T, a @ b, a.T @ a, b.T @ a.T, a @ b, a.T @ s, a.T, a]
            for (name, actual), reference in zip(result.items(), expected, strict=True):
                assert_matches(actual, reference, f"{name} at {sizes}")


def pick_far_row(world, column):
    summa = Summa(Grid(world), "torch")
    length = 2 * column + 2
    x = torch.from_numpy(np.zeros((length, 1), np.float32))  # untouched pages cost nothing
    x[column] = 7
    a = torch.sparse_coo_tensor([[0], [column]], [3.0], (1, length), check_invariants=True)
    return summa.gather(summa.sparse_product(summa.sparse(a), summa.dense(x))).item()


def test_an_index_that_float32_cannot_hold_arrives_intact(ranks):
    column = 2**24 + 1
    assert int(torch.tensor(float(column))) != column
    assert ranks.run(4, pick_far_row, column) == [21] * 4


def split_log_softmax(world, logits):
    summa = Summa(Grid(world))
    x = summa.dense(logits)
    return summa.gather(type(x)(log_softmax(x.block, summa.grid.row_group), x.rows, x.columns))


def test_log_softmax_spans_the_row_with_an_empty_panel_and_extreme_values(ranks):
    logits = torch.tensor([[1e4, -1e4], [-1e4, -1e4], [0.5, 0.25], [90.0, 91.0]])
    torch.testing.assert_close(ranks.run(9, split_log_softmax, logits)[0], logits.log_softmax(1))


def misuse(world):
    with pytest.raises(UsageError, match=r"square grid, not 1x4.*stationary"):
        Summa(Grid(world, "1x4"))
    summa = Summa(Grid(world))
    x = summa.dense(torch.ones(3, 5))
    for product, left, right in (
        (summa.dense_product, x, x),
        (summa.sparse_product, summa.sparse(torch.ones(3, 5)), x),
        (summa.replicated_product, x, torch.ones(3, 5)),
    ):
        with pytest.raises(UsageError, match=r"cannot multiply 5 columns.* by 3 rows"):
            product(left, right)
    with pytest.raises(UsageError, match="two dimensions"):
        summa.dense(torch.ones(3))


def test_misuse_is_refused_on_every_rank(ranks):
    ranks.run(4, misuse)
