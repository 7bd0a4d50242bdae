import pytest
import torch

from dgcn._util.bits import pack_fields, round_stochastic, unpack_fields
from dgcn.errors import UsageError


def packed_by_big_integer(codes, bits):
    word = sum(code << position * bits for position, code in enumerate(codes))
    return list(word.to_bytes(-(-len(codes) * bits // 8), "little"))


@pytest.mark.parametrize("bits", range(1, 33))
def test_fields_match_big_integer_packing_and_round_trip(bits):
    generator = torch.Generator().manual_seed(bits)
    for count in (0, 1, 7, 8, 9, 41):
        codes = torch.randint(2**bits, (3, count), generator=generator)
        codes[0] = 2**bits - 1
        packed = pack_fields(codes, bits)
        assert packed.dtype == torch.uint8
        assert packed.is_contiguous()
        assert packed.tolist() == [packed_by_big_integer(row, bits) for row in codes.tolist()]
        assert torch.equal(unpack_fields(packed, bits, count), codes)


@pytest.mark.parametrize("bits", [1, 3, 4, 8, 11, 16])
@pytest.mark.parametrize("shape", [(1,), (5,), (0, 5), (1, 1), (2, 3, 5)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_fields_take_any_leading_shape_dtype_and_strides(bits, shape, dtype):
    codes = torch.randint(2**bits, (*shape, 2), generator=torch.Generator().manual_seed(0))[..., 0]
    assert torch.equal(pack_fields(codes.to(dtype), bits), pack_fields(codes, bits))
    assert torch.equal(unpack_fields(pack_fields(codes, bits), bits, shape[-1]), codes)


def test_bad_widths_and_short_input_are_refused():
    for bits in (0, 33):
        with pytest.raises(UsageError, match="1 to 32"):
            pack_fields(torch.zeros(4, dtype=torch.int64), bits)
    with pytest.raises(UsageError, match="need 3 bytes"):
        unpack_fields(torch.zeros(2, dtype=torch.uint8), 3, 8)


def test_rounding_is_unbiased_over_a_uniform_grid_of_noise():
    values = torch.tensor([-2.75, -0.125, 0.0, 0.5, 3.0625, 254.875])
    noise = torch.arange(1024)[:, None] / 1024
    rounded = round_stochastic(values, noise)
    assert torch.equal(rounded, (values.double() + noise).floor().float())
    assert torch.equal(rounded.double().mean(0), values.double())


def test_rounding_keeps_integers_and_non_finite_values():
    values = torch.tensor([0.0, 1.0, -1.0, 255.0, 65535.0, 2.0**24, float("inf"), float("nan")])
    for noise in (0.0, 1 - 2.0**-24):
        rounded = round_stochastic(values, torch.full_like(values, noise))
        torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)
