"""Norms with their activation, against torch's own in float64."""

import pytest
import torch
from torch.nn import functional

from dgcn.errors import UsageError
from dgcn.kernels import Epilogue, Norm
from tests.kernels.cases import TYPES, WIDTHS, Cases, assert_close, assert_guards_intact, exact, finished, sample

EPS = 1e-3


def moments_of(kernel, x):
    mean, squares = kernel.column_moments(x) / len(x)
    return torch.stack([mean, squares - mean.square()]).float()


def check_norm(kernel, cases, kind, x):
    (rows, width), dtype = x.shape, x.dtype
    gradient, out, addend = (cases.matrix(rows, width, dtype=dtype) for _ in range(3))
    activation, addend = Epilogue(None, cases.choice(False, True), cases.maybe(cases.mask(rows))), cases.maybe(addend)
    moments = moments_of(kernel, x) if kind == "batch" else cases.floats(2, width).abs() if kind == "fixed" else None
    norm = Norm(cases.floats(width), cases.floats(width), EPS, moments)

    leaves = [exact(tensor).requires_grad_() for tensor in (x, norm.weight, norm.bias)]
    if kind == "layer":
        expected = functional.layer_norm(leaves[0], [width], *leaves[1:], EPS)
    else:
        running = exact(moments) if kind == "fixed" else (None, None)
        expected = functional.batch_norm(leaves[0], *running, *leaves[1:], kind == "batch", eps=EPS)
    expected = finished(expected, activation)
    of_x, *of_parameters = torch.autograd.grad(expected, leaves, exact(gradient))

    tolerance = 1e-4 if dtype == torch.float32 else 2**-8
    assert_close(result := kernel.normalise(x, norm, activation), expected.detach(), tolerance)
    assert result.dtype == dtype
    assert_close(sums := kernel.norm_gradients(gradient, x, norm, activation), torch.stack(of_parameters), 1e-4)
    means = sums / rows if kind == "batch" else None
    assert_close(kernel.norm_gradients(gradient, x, norm, activation, out, means, addend), exact(sums))
    assert_close(out, of_x if addend is None else of_x + exact(addend), tolerance)
    assert_guards_intact(out)


@pytest.mark.parametrize("kind", ["layer", "batch", "fixed"])
def test_random_norms_and_their_gradients(kernel, kind):
    for seed in sample(kernel, range(12 if kernel.name == "triton" else 60)):
        cases = Cases(seed, kernel.device)
        x = cases.matrix(cases.choice(5, 8, 17, 97, 300), cases.choice(*WIDTHS[2:], 256), dtype=cases.choice(*TYPES))
        check_norm(kernel, cases, kind, x)


@pytest.mark.parametrize("shape", [(0, 5), (3, 1)])
def test_no_rows_or_one_column(kernel, shape):
    cases = Cases(0, kernel.device)
    x, norm = cases.floats(*shape), Norm(cases.floats(shape[1]), cases.floats(shape[1]), EPS)
    assert kernel.normalise(x, norm, Epilogue()).equal(norm.bias.expand(shape))
    assert_close(kernel.column_moments(x), torch.stack([exact(x).sum(0), exact(x).square().sum(0)]))
    sums = kernel.norm_gradients(x, x, norm, Epilogue(), out := torch.ones_like(x))
    assert_close(sums, torch.stack([0 * exact(x).sum(0), exact(x).sum(0)]))
    assert_close(out, 0 * exact(x), 0.01)


def test_a_large_mean_does_not_drown_the_variance(kernel):
    x = Cases(0, kernel.device).floats(2000, 40) + 3000
    assert_close(moments_of(kernel, x)[1], exact(x).var(0, correction=0), 1e-3)
    norm = Norm(torch.ones_like(x[0]), torch.zeros_like(x[0]), EPS)
    assert_close(kernel.normalise(x, norm, Epilogue()), functional.layer_norm(exact(x), [40], eps=EPS), 1e-3)


@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_tall_norms_are_right_and_the_same_on_any_number_of_threads(native, kind):
    cases, results = Cases(1), []
    x, gradient = cases.floats(33001, 128), cases.floats(33001, 128)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        norm, out = Norm(x[0], x[1], EPS, moments_of(native, x) if kind == "batch" else None), native.empty(*x.shape)
        sums = native.norm_gradients(gradient, x, norm, Epilogue(), out)
        results.append((native.normalise(x, norm, Epilogue()), sums, out))
    assert all(map(torch.equal, *results))
    check_norm(native, Cases(6), kind, x[:3001])
    assert results[0][0][-9:].equal(native.normalise(x[-9:], norm, Epilogue()))
    native.norm_gradients(gradient[-9:], x[-9:], norm, Epilogue(), last := torch.empty(9, 128))
    assert out[-9:].equal(last)


def test_vectors_and_matrices_of_other_sizes_are_refused(native):
    x, norm = torch.ones(4, 3), Norm(torch.ones(3), torch.ones(3), EPS)
    for cause, operation in (
        ("weight", lambda: native.normalise(x[:, :2], norm, Epilogue())),
        ("moments", lambda: native.normalise(x, Norm(x[0], x[0], EPS, x), Epilogue())),
        ("gradient", lambda: native.norm_gradients(x[:2], x, norm, Epilogue())),
        ("result", lambda: native.norm_gradients(x, x, norm, Epilogue(), x[:2])),
        ("addend", lambda: native.norm_gradients(x, x, norm, Epilogue(), x.clone(), addend=x[:2])),
    ):
        with pytest.raises(UsageError, match=cause):
            operation()
