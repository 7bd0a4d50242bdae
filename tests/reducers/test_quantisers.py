"""Each quantiser against its grid, worked out in float64."""

import math

import torch

from dgcn.reducers import make_reducer
from tests.reducers.support import assert_close, case, gaussian, on_ranks, reduce_one

REPEATS = 256
# The grid, the order of the norm, and whether the scale is shared.
STOCHASTIC = {
    "qsgd-elias:bits=6": ("uniform", 6, 2, False),
    "qsgd-split:bits=3": ("uniform", 3, math.inf, False),
    "qsgd:bits=4": ("uniform", 4, math.inf, False),
    "qsgd-packed:bits=5": ("uniform", 5, math.inf, False),
    "terngrad-split": ("uniform", 1, math.inf, False),
    "terngrad": ("uniform", 1, math.inf, False),
    "qsgd-maxnorm:bits=6": ("uniform", 6, math.inf, True),
    "qsgd-maxnorm-packed:bits=2": ("uniform", 2, math.inf, True),
    "nuqsgd": ("pow2", 8, 2, False),
    "nuqsgd-maxnorm": ("pow2", 8, 2, True),
}


def inputs_of(world):
    """[ranks, repeats, 32]: each coordinate many times over, so that one step gives its mean and variance."""
    rows = [gaussian(32, rank) * (1 + rank / 2) for rank in range(world.size)]
    return torch.stack(rows).unsqueeze(1).repeat(1, REPEATS, 1)


def neighbours(inputs, grid, bits, order, shared):
    """Each magnitude with the grid points below and above it, in real units, and the scales."""
    magnitudes = inputs.double().abs()
    scales = magnitudes.flatten(1).norm(order, 1).view(-1, 1, 1)
    scales = scales.max().expand_as(scales) if shared else scales
    powers = [0] + [2.0**-power for power in range(bits, -1, -1)]
    points = torch.tensor(powers if grid == "pow2" else [at / (2**bits - 1) for at in range(2**bits)]).double()
    above = torch.searchsorted(points, magnitudes / scales, right=True).clamp(max=len(points) - 1)
    return magnitudes, points[above - 1] * scales, points[above] * scales, scales


def assert_unbiased_with(variance, errors, widest):
    """`variance` and `errors` are [repeats, coordinates]; `widest` is the most that one rounding can move a value."""
    assert (errors.mean(0).abs() <= 4.5 * (variance[0] / REPEATS).sqrt() + 2 * widest / REPEATS + 1e-5).all()
    assert abs(errors.square().sum() / variance.sum() - 1) < 0.1


@on_ranks()
def test_stochastic_rounding_is_unbiased_with_the_exact_variance(world):
    inputs = inputs_of(world)
    count, squares = inputs[0].numel(), inputs.double().square().sum((1, 2))
    for spec, (grid, bits, order, shared) in STOCHASTIC.items():
        with case(spec):
            errors = reduce_one(spec, world, inputs[world.rank]).double() - inputs.double().sum(0)
            magnitudes, low, high, scales = neighbours(inputs, grid, bits, order, shared)
            assert_unbiased_with(((high - magnitudes) * (magnitudes - low)).sum(0), errors, (high - low).amax((0, 1)))
            error, top, scales = errors.square().sum(), 2**bits - 1, scales.view(-1)
            if grid == "pow2":
                assert error <= (squares / 8 + count * scales**2 / 4 ** (bits + 1)).sum()
            else:
                assert error <= (count * scales**2 / (4 * top**2)).sum()
            if grid == "uniform" and order == 2:
                assert error <= min(count / top**2, math.sqrt(count) / top) * squares.sum()
            if bits == 1:
                assert abs(error / (scales * magnitudes.sum((1, 2)) - squares).sum() - 1) < 0.1


@on_ranks()
def test_qsgd_with_few_levels_is_sparse(world):
    total = reduce_one("qsgd-elias:bits=2", world, gaussian(2**14, world.rank))
    assert 0 < total.count_nonzero() <= world.size * 3 * (3 + 2**7)


@on_ranks()
def test_truncation_takes_the_grid_point_below(world):
    inputs = inputs_of(world)[:, :1]
    for name in ("qsgd-trunc", "qsgd-trunc-ef", "nuqsgd-trunc", "nuqsgd-trunc-ef"):
        with case(name):
            grid = "pow2" if name.startswith("nu") else "uniform"
            magnitudes, low, _, scales = neighbours(inputs, grid, 4, math.inf, True)
            total = reduce_one(f"{name}:bits=4", world, inputs[world.rank]).double()
            assert_close(total, (low.where(magnitudes < scales, scales) * inputs.sign()).sum(0))
            bounds = torch.maximum(magnitudes / 2, scales / 16) if grid == "pow2" else scales / 15
            assert ((total - inputs.sum(0)).abs() < bounds.sum(0)).all()


@on_ranks()
def test_accumulators_hold_the_largest_sums(world):
    extremes = torch.tensor([3.0] * 11 + [-3.0] * 11 + [3.0, -3.0, 0.0])
    for name in ("qsgd-maxnorm", "qsgd-maxnorm-packed", "qsgd-trunc", "nuqsgd-trunc", "qsgd-multiscale"):
        for bits in (5, 6, 7, 8):
            with case(name, bits):
                assert_close(reduce_one(f"{name}:bits={bits}", world, extremes), extremes * world.size)
    for spec in ("nuqsgd-maxnorm:bits=7", "nuqsgd", "qsgd-elias"):
        for one_hot in (torch.tensor([0, 3.0, 0]), torch.tensor([0, 0, -3.0])):
            with case(spec):
                assert_close(reduce_one(spec, world, one_hot), one_hot * world.size)


@on_ranks()
def test_packed_sums_of_mixed_signs_equal_the_unpacked_sum(world):
    levels = torch.stack([gaussian(101, rank).mul(4).round().clamp(-7, 7) for rank in range(world.size)])
    levels[:, 0] = 7
    assert torch.equal(reduce_one("qsgd-maxnorm-packed:bits=3", world, levels[world.rank]), levels.sum(0))


@on_ranks()
def test_scales_neither_overflow_nor_vanish(world):
    for spec in ("qsgd-elias:bits=16", "qsgd:bits=16", "qsgd-multiscale:bits=16/20", "powersgd:rank=4"):
        for scale in (1e30, 1e-30):
            with case(spec, scale):
                reducer, x = make_reducer(spec, world), gaussian((4, 5))
                for _ in range(2):
                    assert_close(reducer.reduce({"x": x * scale})["x"] / scale, x * world.size, 1e-3)


@on_ranks()
def test_multi_scale_takes_the_finest_grid_that_all_ranks_fit(world):
    inputs = inputs_of(world) * torch.logspace(-2, 0, 32)
    magnitudes = inputs.double().abs()
    scale = magnitudes.max()
    for spec, tops in (("qsgd-twoscale:bits=2/5", (3, 31)), ("qsgd-multiscale:bits=2,4,7", (3, 15, 127))):
        with case(spec):
            spacing = torch.full_like(magnitudes[0], scale / tops[0])
            for top in tops[1:]:
                spacing[magnitudes.amax(0) / scale * top <= tops[0]] = scale / top
            assert len(spacing.unique()) == len(tops)
            total = reduce_one(spec, world, inputs[world.rank]).double()
            assert_close(total / spacing, (total / spacing).round(), 1e-4)
            rest, errors = magnitudes % spacing, total - inputs.sum(0)
            assert_unbiased_with((rest * (spacing - rest)).sum(0), errors, spacing[0])
            assert errors.square().sum() <= world.size * errors.numel() * scale**2 / (4 * tops[0] ** 2)


@on_ranks()
def test_multi_scale_is_unbiased_just_above_the_fine_grid(world):
    x = torch.full((2**14,), 3.5 / 15)
    x[0] = 1
    mean = reduce_one("qsgd-twoscale:bits=2/4", world, x, average=True)[1:].mean()
    assert abs(mean - 3.5 / 15) < 4 * math.sqrt(0.7 * 0.3 / 9 / 2**14)


@on_ranks()
def test_ranks_steps_and_seeds_round_independently(world):
    x = torch.full((2**13,), 0.5)
    x[0] = 1
    reducer = make_reducer("qsgd-maxnorm:bits=1", world, average=True)
    first, twin = reducer.reduce({"x": x, "twin": x}).values()
    assert abs(first[1:].var() * world.size / 0.25 - 1) < 0.1
    assert not torch.equal(first, twin)
    assert not torch.equal(first, reducer.reduce({"x": x, "twin": x})["x"])
    assert not torch.equal(first, reduce_one("qsgd-maxnorm:bits=1", world, x, average=True, seed=1))
    assert torch.equal(first, reduce_one("qsgd-maxnorm:bits=1", world, x, average=True))


@on_ranks()
def test_half_precision_sums_stay_finite(world):
    x = torch.tensor([[6e4, -6e4]])
    for spec in (
        "fp16",
        "bf16",
        "true-topk:half,k=2",
        "local-topk:half,k=2",
        "pkk:half,k=2",
        "sketch:half,k=2,p2=1,columns=99",
    ):
        with case(spec):
            assert_close(reduce_one(spec, world, x), x * world.size, 1e-2 if spec == "bf16" else 2e-3)
