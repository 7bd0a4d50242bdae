"""Dropout and the quantiser, which must give the same bits on every back end."""

import pytest
import torch

from dgcn._util.choices import QUANTISED_BITS, packed_row_bytes
from dgcn.errors import UsageError
from dgcn.kernels import DropoutMask, Epilogue, KeyStream
from dgcn.kernels.noise import counter_noise
from tests.kernels.cases import WIDTHS, Cases, assert_guards_intact, mask_on_cpu, sample


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_activation_and_its_gradient_equal_the_twins(kernel, twin):
    for seed in sample(kernel, range(40)):
        cases = Cases(seed, kernel.device)
        rows, width, relu = cases.choice(0, 1, 50), cases.choice(0, *WIDTHS), cases.choice(False, True)
        x, mask, expected = cases.matrix(rows, width), cases.maybe(cases.mask(rows)), torch.empty(rows, width)
        x[::7, ::3] = cases.choice(torch.nan, -torch.inf, 0)
        twin.activate(x.cpu(), expected, Epilogue(relu=relu, dropout=mask and mask_on_cpu(mask)))
        out = cases.choice(x, cases.matrix(rows, width))
        kernel.activate(x, out, Epilogue(relu=relu, dropout=mask))
        assert_same(out, expected)
        assert_guards_intact(out)
        gradient = cases.matrix(rows, width)
        expected = torch.where(out > 0, gradient * 1.25, 0).cpu()
        kernel.activate(gradient, gradient, Epilogue(relu_mask=out, relu_mask_scale=1.25))
        assert_same(gradient, expected)


def kept(kernel, mask, width):
    ones = torch.ones(len(mask.vertices), width, device=kernel.device)
    kernel.activate(ones, ones, Epilogue(dropout=mask))
    return ones.cpu() > 0


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 1])
def test_dropout_keeps_its_share_of_each_feature(kernel, rate):
    shares = (
        kept(kernel, DropoutMask(rate, torch.tensor(5), torch.arange(4000, device=kernel.device)), 40).float().mean(0)
    )
    assert (shares - (1 - rate)).abs().max() <= 4.5 * (rate * (1 - rate) / 4000) ** 0.5


def test_dropout_is_uncorrelated_across_rows_features_and_keys(kernel):
    vertices = torch.arange(2000, device=kernel.device)
    first, second = (kept(kernel, DropoutMask(0.5, torch.tensor(key), vertices), 64) for key in (0, 1))
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs((a == b).float().mean() - 0.5) < 2 / a.numel() ** 0.5


def test_dropout_follows_the_vertex_and_feature_rather_than_the_position(kernel):
    vertices = torch.arange(100, device=kernel.device)
    whole = kept(kernel, DropoutMask(0.5, torch.tensor(9), vertices), 50)
    assert torch.equal(
        kept(kernel, DropoutMask(0.5, torch.tensor(9), vertices.flip(0), 13), 20), whole.flip(0)[:, 13:33]
    )


@pytest.mark.parametrize("bits", QUANTISED_BITS)
def test_quantiser_gives_the_twins_bytes_and_values(kernel, twin, bits):
    for width in sample(kernel, (0, *WIDTHS)):
        cases = Cases(width, kernel.device)
        x = cases.matrix(37, width)
        for row, factor in enumerate((0, -0.0, 1e-42, 1e-20, 1e38, 1e20)):
            x[row] *= factor
        x[6], x[7], x[8, -1:], x[9, :1], x[10] = 1.0, -0.3, torch.nan, torch.inf, x[10].abs()
        packed = kernel.quantise_rows(x, bits, torch.tensor(width))
        assert packed.shape == (37, packed_row_bytes(width, bits))
        assert_same(packed, twin.quantise_rows(x.cpu(), bits, torch.tensor(width)))
        out = kernel.dequantise_rows(packed, width, bits, cases.maybe(cases.matrix(37, width)))
        assert_same(out, twin.dequantise_rows(packed.cpu(), width, bits))
        assert_guards_intact(out)


@pytest.mark.parametrize("bits", QUANTISED_BITS)
def test_quantiser_is_unbiased_and_within_one_level(kernel, bits):
    torch.set_num_threads(2)
    row, draws = Cases(0, kernel.device).floats(1, 21), 5000
    errors = kernel.dequantise_rows(kernel.quantise_rows(row.repeat(draws, 1), bits, torch.tensor(3)), 21, bits) - row
    level = 1.02 * (row.max() - row.min()) / (2**bits - 1)
    assert 0 < errors.abs().max() <= level
    assert errors.mean(0).abs().max() <= 2.25 * level / draws**0.5 + 3e-7


def test_quantiser_refuses_other_widths_and_sizes(kernel):
    x = torch.ones(2, 9, device=kernel.device)
    with pytest.raises(UsageError, match="not 3"):
        kernel.quantise_rows(x, 3, torch.tensor(0))
    with pytest.raises(UsageError, match="rows of 13 bytes"):
        kernel.dequantise_rows(kernel.quantise_rows(x, 4, torch.tensor(0)), 9, 8)


def test_keys_and_noise_are_those_of_every_stored_run():
    keys = KeyStream(7, "dropout", torch.device("cpu"))
    for _ in range(2):  # made one by one, and then from the table
        keys.seek(3)
        drawn = [keys.draw(), keys.draw()]
        keys.seek(4)
        assert list(map(int, drawn)) == [747705747343737061, 7648530512319884119]
    assert counter_noise(drawn[1], torch.tensor([0, 2**33]), 5, 2).tolist() == [
        [12796544, 2137757],
        [15275767, 5270792],
    ]
