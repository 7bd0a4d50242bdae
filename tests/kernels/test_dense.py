import pytest
import torch

from dgcn.kernels import Epilogue
from tests.kernels.cases import WIDTHS, Cases, assert_close, assert_guards_intact, exact, finished, sample

ROWS = (0, 1, 5, 6, 8, 25, 97, 203)


def each_case(kernel, count):
    return (Cases(seed, kernel.device) for seed in sample(kernel, range(count)))


def check_linear(kernel, cases, x, outputs):
    rows, inputs = x.shape
    weight = cases.choice(cases.floats(outputs, inputs), cases.floats(inputs, outputs).t())
    epilogue = cases.epilogue(rows, outputs)
    result = kernel.linear(x, weight, epilogue)
    assert_close(result, finished(exact(x) @ exact(weight).t(), epilogue))
    room = result.new_full((rows + 2, outputs), 7)
    kernel.linear(x, weight, epilogue, room[1:-1])
    assert_close(room[1:-1], exact(result))
    assert (room[[0, -1]] == 7).all()


def check_gradients(kernel, gradient, x):
    weight, bias = kernel.linear_gradients(gradient, x)
    assert_close(weight, exact(gradient).t() @ exact(x))
    assert_close(bias, exact(gradient).sum(0))
    assert_close(kernel.column_sum(gradient), exact(gradient).sum(0))
    assert torch.equal(kernel.weight_gradient(gradient, x), weight)


def check_whole_numbers(kernel, cases, x):
    rows, outputs = len(x), cases.choice(*WIDTHS, 256)
    weight, gradient = cases.floats(outputs, x.shape[1]).round(), cases.matrix(rows, outputs, dtype=x.dtype).round_()
    weight, out = cases.choice(weight, weight.t().contiguous().t()), cases.matrix(rows, outputs, dtype=x.dtype)
    kernel.linear(x, weight, Epilogue(relu=True), out)
    assert out.equal((exact(x) @ exact(weight).t()).relu().to(x.dtype))
    assert_guards_intact(out)
    products, sums = kernel.linear_gradients(gradient, x)
    assert exact(products).equal(exact(gradient).t() @ exact(x)) and exact(sums).equal(exact(gradient).sum(0))


def test_linear_with_random_options(kernel):
    for cases in each_case(kernel, 150):
        x = cases.matrix(cases.choice(*ROWS), cases.choice(0, *WIDTHS, 300), cases.choice(1, 1, 0.5, 0.3, 0.02))
        check_linear(kernel, cases, x, cases.choice(0, *WIDTHS, 256))


def test_gradients(kernel):
    for cases in each_case(kernel, 150):
        rows = cases.choice(*ROWS)
        gradient = cases.matrix(rows, cases.choice(0, *WIDTHS, 256), cases.choice(1, 0.25))
        check_gradients(kernel, gradient, cases.matrix(rows, cases.choice(0, *WIDTHS, 300), cases.choice(1, 0.3, 0.02)))


@pytest.mark.parametrize("density", [1, 0.3, 0.02])
def test_tall_products_on_several_threads(kernel, density):
    cases = Cases(0, kernel.device)
    torch.set_num_threads(2)
    x, gradient = cases.matrix(16411, 70, density), cases.matrix(16411, 40)
    check_linear(kernel, cases, x, 40)
    check_gradients(kernel, gradient, x)
    assert torch.equal(kernel.weight_gradient(gradient, x), kernel.weight_gradient(gradient, x))


@pytest.mark.parametrize("density", [0.3, 0.01])
def test_non_finite_features_are_not_skipped_as_zeros(kernel, density):
    cases = Cases(0, kernel.device)
    x = cases.matrix(40, 200, density)
    x[3, 199], x[9, 0] = torch.nan, torch.inf
    assert kernel.linear(x, cases.floats(64, 200)).isfinite().all(1).logical_not().nonzero().tolist() == [[3], [9]]
    assert (~kernel.weight_gradient(cases.floats(40, 64), x).isfinite().all(0)).nonzero().tolist() == [[0], [199]]


def test_rows_and_columns_unlike_the_rest_are_exact(native):
    """The method goes by a sample of the rows. Whole numbers have the same sums in any order."""
    for cases in each_case(native, 40):
        rows, inputs = cases.choice(47, 49, 63, 64, 65, 129, 400), cases.choice(64, 65, 127, 128, 200)
        x = cases.matrix(rows, inputs, cases.choice(0.3, 0.01, 0)).mul_(3).round_()
        x[1], x[-1], x[:, -1], x[:, 0] = 1, -0.0, 2, 0
        check_whole_numbers(native, cases, x)


def test_bfloat16_gradients_are_summed_in_float32(kernel):
    ones = torch.ones(1001, 4, dtype=torch.bfloat16, device=kernel.device)
    weight, bias = kernel.linear_gradients(ones, ones)
    assert weight.dtype == bias.dtype == torch.float32
    assert (weight == 1001).all() and (bias == 1001).all()
    assert kernel.linear(ones, weight).dtype == torch.bfloat16


def test_products_of_bfloat16_pairs(paired):
    torch.set_num_threads(2)
    for cases in each_case(paired, 150):
        rows, inputs = cases.choice(*ROWS, 191, 192, 193, 1001), cases.choice(0, *WIDTHS, 300)
        check_whole_numbers(paired, cases, cases.matrix(rows, inputs, cases.choice(1, 1, 0.1), torch.bfloat16).round_())


def test_pairs_round_the_weight_and_take_nothing_from_beside_a_matrix(paired):
    for width in (3, 4, 17):
        whole = torch.full((width + 1, width + 2 - width % 2), torch.nan, dtype=torch.bfloat16)
        x, weight = whole[:width, :width].copy_(torch.eye(width)), Cases(width).floats(5, width)
        assert paired.linear(x, weight, out=torch.empty(width, 5)).equal(weight.bfloat16().float().t())
        assert paired.weight_gradient(x, x).equal(torch.eye(width))


def test_native_work_on_bfloat16_is_that_on_float32_rounded_once(native):
    if "BF16" in native.description:
        pytest.skip("pairs round the weight, and are summed in another order")
    for cases in each_case(native, 100):
        rows, inputs, outputs = cases.choice(*ROWS), cases.choice(*WIDTHS, 300), cases.choice(*WIDTHS, 256)
        x = cases.matrix(rows, inputs, cases.choice(1, 1, 0.02), torch.bfloat16)
        gradient, weight = cases.matrix(rows, outputs, dtype=torch.bfloat16), cases.floats(outputs, inputs)
        epilogue, index, scale = (
            cases.epilogue(rows, outputs),
            cases.integers(0, rows + 1, rows) % max(rows, 1),
            cases.floats(rows),
        )
        out = native.linear(x, weight, epilogue, cases.matrix(rows, outputs, dtype=torch.bfloat16))
        assert out.equal(native.linear(x.float(), weight, epilogue).bfloat16())
        assert_guards_intact(out)
        assert all(
            map(torch.equal, native.linear_gradients(gradient, x), native.linear_gradients(gradient.float(), x.float()))
        )
        assert native.take_rows(x, index, scale).equal(native.take_rows(x.float(), index, scale).bfloat16())
        labels = cases.integers(-1, outputs, rows)
        (loss, slope), (same, wide) = (native.cross_entropy(each, labels, 0.5) for each in (gradient, gradient.float()))
        assert loss.equal(same) and slope.equal(wide.bfloat16())
        assert native.quantise_rows(x, 4, labels.sum().abs()).equal(
            native.quantise_rows(x.float(), 4, labels.sum().abs())
        )
        expected = (out.float() + gradient.float() * scale[:, None]).bfloat16()
        native.add_rows(out, None, gradient, scale)
        assert out.equal(expected)
        assert_guards_intact(out)


def test_native_rounding_to_bfloat16_is_torchs(native):
    uppers = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (uppers | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    out = torch.empty_like(x, dtype=torch.bfloat16)
    native.activate(x, out, Epilogue())
    torch.testing.assert_close(out, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_take_and_add_rows(kernel):
    for cases in each_case(kernel, 60):
        rows, width = cases.choice(*ROWS), cases.choice(0, *WIDTHS)
        x, scale = cases.matrix(rows, width), cases.maybe(cases.floats(rows))
        index = cases.maybe(torch.from_numpy(cases.rng.permutation(rows)[: rows // 2]).to(kernel.device))
        chosen = torch.arange(rows) if index is None else index.cpu()
        factors = 1 if scale is None else exact(scale)[chosen, None]
        taken = kernel.take_rows(x, index, scale, cases.maybe(cases.matrix(len(chosen), width)))
        assert_close(taken, exact(x)[chosen] * factors)
        expected = exact(x).index_add(0, chosen, exact(taken) * factors)
        kernel.add_rows(x, index, taken, scale)
        assert_close(x, expected)
        assert_guards_intact(x)
        assert_guards_intact(taken)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0), (torch.bfloat16, 2**-8)])
def test_cross_entropy(kernel, dtype, rounding):
    for cases in each_case(kernel, 60):
        rows, classes = cases.choice(*ROWS, 1100), cases.choice(*WIDTHS)
        logits = cases.matrix(rows, classes, dtype=dtype).mul_(cases.choice(1, 5, 300))
        labels = cases.integers(-1, classes, rows)
        reference = exact(logits).requires_grad_()
        expected = torch.nn.functional.cross_entropy(reference, labels.cpu(), ignore_index=-1, reduction="sum")
        (0.25 * expected).backward()
        loss, gradient = kernel.cross_entropy(logits, labels, 0.25)
        assert loss.item() == pytest.approx(expected.item(), rel=2e-6, abs=1e-6)
        torch.testing.assert_close(exact(gradient), reference.grad, rtol=1e-5 + rounding, atol=1e-7)


def test_cross_entropy_of_non_finite_logits(kernel):
    logits = torch.tensor([[0, -torch.inf, 0], [torch.nan, 0, 0], [0, torch.inf, 0]], device=kernel.device)
    labels = torch.tensor([0, -1, -1], device=kernel.device)
    loss, gradient = kernel.cross_entropy(logits, labels, 1.0)
    assert loss.item() == pytest.approx(0.693147)
    assert_close(gradient, torch.tensor([[-0.5, 0, 0.5], [0, 0, 0], [0, 0, 0]]).double())
    for row in (1, 2):
        assert kernel.cross_entropy(logits[row : row + 1], labels[:1] + 2, 1.0)[0].isnan()
