"""The work on pairs of vertices on every back end, against dense algebra."""

from dataclasses import replace

import pytest
import torch

from dgcn.errors import UsageError
from dgcn.kernels import Block
from dgcn.kernels.blocks import offsets_of
from dgcn.kernels.noise import uniform_below
from dgcn.kernels.torch_pairs import NO_CANDIDATE, scores_and_ids
from tests.support.graphs import assert_matches

ROWS, COLUMNS = 23, 150


def pairs_of(generator, count=700):
    """In no order within a row, with repeats, and with empty rows at both ends."""
    rows = torch.randint(1, ROWS - 1, (count,), generator=generator).sort().values
    columns = torch.randint(COLUMNS, (count,), generator=generator)
    return rows, columns, Block(offsets_of(rows.bincount(minlength=ROWS)), columns.int(), None, COLUMNS)


def block_of(pattern):
    return Block(offsets_of(pattern.sum(1)), pattern.nonzero()[:, 1].int(), None, pattern.shape[1])


@pytest.mark.parametrize(("width", "count"), [(1, 5), (19, 701), (64, 64), (300, 3), (8, 0)])
def test_sampled_products_and_their_adjoint(backend, width, count):
    generator, device = torch.Generator().manual_seed(width), backend.device
    rows, columns, block = pairs_of(generator, count)
    left, right = (
        torch.randn(ROWS, width + 3, generator=generator)[:, 3:],
        torch.randn(COLUMNS, width, generator=generator),
    )
    products = backend.sample(block.to(device), left.to(device), right.to(device)).cpu()
    assert_matches(products, (left.double() @ right.double().t())[rows, columns].float(), "products")

    out = backend.empty(ROWS, width)
    backend.wrap(replace(block, values=products).to(device), ordered=False).multiply(right.to(device), out)
    assert_matches(out.cpu(), torch.zeros(ROWS, width).index_add(0, rows, products[:, None] * right[columns]), "sums")


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_edges_are_recognised(kernel, density):
    generator = torch.Generator().manual_seed(1)
    rows, columns, sought = pairs_of(generator)
    pattern = torch.rand(ROWS, COLUMNS, generator=generator) < density
    found = kernel.contains(block_of(pattern).to(kernel.device), sought.to(kernel.device))
    assert found.cpu().equal(pattern[rows, columns])


@pytest.mark.parametrize(("k", "tile"), [(1, 150), (7, 70), (149, 9)])
def test_the_best_are_those_of_a_stable_sort(kernel, k, tile):
    generator, device = torch.Generator().manual_seed(k), kernel.device
    scores = torch.randn(ROWS, COLUMNS, generator=generator).mul(3).round()  # with many ties, and −0
    known, ids = torch.rand(ROWS, COLUMNS, generator=generator) < 0.3, torch.randperm(COLUMNS, generator=generator)
    best = torch.full((ROWS, k), NO_CANDIDATE, device=device)
    for first in range(0, COLUMNS, tile):
        part = slice(first, first + tile)
        kernel.keep_best(best, scores[:, part].to(device), ids[part].to(device), block_of(known).to(device), first)
    expected, order = scores.masked_fill(known, -torch.inf)[:, ids.argsort()].sort(stable=True, descending=True)
    found, chosen = scores_and_ids(best.cpu())
    assert found.equal(expected[:, :k]) and chosen.equal(order.masked_fill(expected.isinf(), -1)[:, :k])


def test_native_threads_change_no_bit(native):
    generator = torch.Generator().manual_seed(0)
    block, left, right = pairs_of(generator, 30_001)[2], torch.randn(ROWS, 41), torch.randn(COLUMNS, 41)
    alone = native.sample(block, left, right)
    torch.set_num_threads(3)
    assert native.sample(block, left, right).equal(alone)


def test_native_pairs_refuse_a_column_outside_the_matrix(native):
    block = Block(torch.tensor([0, 1]), torch.tensor([5], dtype=torch.int32), None, 5)
    with pytest.raises(UsageError, match="column out of range"):
        native.sample(block, torch.ones(1, 4), torch.ones(5, 4))


def test_drawn_pairs_are_uniform_and_their_ends_unrelated():
    first, second = uniform_below(torch.tensor(3), torch.arange(70_000), 7, 10)
    counts = (first * 10 + second).bincount()
    assert len(counts) == 70 and ((counts - 1000) ** 2).sum() / 1000 < 120  # χ² with 69 degrees of freedom
