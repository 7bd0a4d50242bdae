"""Quantised exchange on real ranks: unbiased, packed, and confined to training steps."""

import math

import pytest
import torch

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from tests.summa.oracle import OPERATORS, operator_matrix, random_rows, rows_needed
from tests.summa.support import propagate
from tests.support.graphs import Case, assemble, assert_matches

CASE = Case(vertices=48, edges=300, weighted=True, features=13)
WIDTH, DRAWS = 13, 40
BITS = (16, 8, 4, 2)


def draw_products(world):
    grid, operator, results = Grid(world, "2x2"), OPERATORS["symmetric"], {}
    for bits in BITS:
        graph = LocalGraph(grid, CASE.source(), activation_bits=bits)
        view, origins = graph.adj_t, graph.origins
        x = random_rows(CASE, WIDTH, 0)[origins].requires_grad_()
        upstream, draws = random_rows(CASE, WIDTH, 1)[origins], []
        for epoch in [*range(DRAWS), 0]:
            graph.begin_epoch(epoch)
            before = world.traffic.sent["activations"]
            out = propagate(view, x, operator)
            draws.append(torch.stack([out.detach(), *torch.autograd.grad(out, x, upstream)], 1))
        sent = world.traffic.sent["activations"] - before
        with torch.no_grad():
            without_gradients = propagate(view, x, operator)
        exact = [without_gradients, propagate(view, x, operator, training=False), propagate(view, graph.x, operator)]
        results[bits] = {"draws": torch.stack(draws, 1), "exact": torch.stack(exact, 1).detach(), "bytes": sent}
    return origins, results


@pytest.fixture(scope="module")
def by_rank(ranks):
    return ranks.run(4, draw_products)


def joined(by_rank, bits, what):
    return assemble([(origins, results[bits][what]) for origins, results in by_rank], CASE.vertices)


@pytest.mark.parametrize("direction", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize("bits", BITS)
def test_errors_are_small_and_average_out(by_rank, bits, direction):
    matrix = operator_matrix(CASE, "symmetric")
    exact = (matrix.T if direction else matrix) @ random_rows(CASE, WIDTH, direction).double()
    errors = joined(by_rank, bits, "draws")[:, :DRAWS, direction] - exact[:, None]
    single, averaged = errors.square().mean().sqrt(), errors.mean(1).square().mean().sqrt()
    assert 0.1 < single * (2**bits - 1) < 1.5
    # Rounding to the nearest level would leave the error of the mean equal to that of one draw.
    assert 0.8 < averaged * math.sqrt(DRAWS) / single < 1.2


@pytest.mark.parametrize("bits", BITS)
def test_rows_travel_packed(by_rank, bits):
    owners = {vertex: rank for rank, (origins, _) in enumerate(by_rank) for vertex in origins.tolist()}
    rows = 2 * rows_needed(CASE, owners, 2, [True] * CASE.vertices)
    assert sum(results[bits]["bytes"] for _, results in by_rank) == rows * {16: 30, 8: 17, 4: 11, 2: 8}[bits]


def test_an_epoch_rounds_the_same_way_when_it_is_repeated(by_rank):
    draws = joined(by_rank, 4, "draws")
    assert torch.equal(draws[:, 0], draws[:, -1])


def test_evaluation_and_the_product_of_the_features_stay_exact(by_rank):
    matrix, x = operator_matrix(CASE, "symmetric"), random_rows(CASE, WIDTH, 0)
    expected = torch.stack([matrix @ operand.double() for operand in (x, x, CASE.build().x)], 1)
    assert_matches(joined(by_rank, 2, "exact"), expected, "at 2 bits")
