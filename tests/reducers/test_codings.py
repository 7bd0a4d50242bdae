"""The coders and other parts that need no ranks."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dgcn.errors import UsageError
from dgcn.reducers.buckets import plan_buckets
from dgcn.reducers.codings import Exponents, Signed, Split, sum_levels
from dgcn.reducers.count_sketch import PRIME, CountSketch, median, polynomial_hash
from dgcn.reducers.elias import Elias, omega_bits
from dgcn.reducers.greedy import Greedy, pack_words
from dgcn.reducers.grids import round_to
from dgcn.reducers.selection import how_many, top_indices, top_indices_per_block
from tests.reducers.support import assert_close, gaussian

MIB = 2**20


def levels_of(bits):
    """Runs of small and of large levels, so that every mode and code length turns up."""
    top = 2**bits - 1
    limits = st.sampled_from([0, min(3, top), min(15, top), min(127, top), top])
    runs = limits.flatmap(lambda limit: st.lists(st.integers(-limit, limit), min_size=1, max_size=20))
    return st.lists(runs, min_size=1, max_size=5).map(lambda runs: [level for run in runs for level in run])


def assert_round_trip(coding, levels, bits):
    levels = torch.as_tensor(levels, dtype=torch.float32)
    payload = coding.encode(levels, bits)
    assert payload.dtype == torch.uint8
    assert torch.equal(coding.decode(payload, len(levels), bits), levels)
    return len(payload)


def omega_length(level):
    number, length = abs(level) + 1, 1 + (level != 0)
    while number > 1:
        length += number.bit_length()
        number = number.bit_length() - 1
    return length


@pytest.mark.parametrize("coding", [Signed(), Split(), Elias(), Greedy()], ids=lambda coding: type(coding).__name__)
@given(data=st.data())
def test_levels_survive_the_round_trip(coding, data):
    bits = data.draw(st.integers(1, coding.most_bits))
    levels = data.draw(levels_of(bits))
    size = assert_round_trip(coding, levels, bits)
    if isinstance(coding, Signed):
        assert size == math.ceil(len(levels) * (bits + 1) / 8)
    if isinstance(coding, Elias):
        assert size == math.ceil(sum(map(omega_length, levels)) / 8)


@pytest.mark.parametrize("bits", [1, 2, 6, 7, 8, 23])
def test_exponent_codes_cover_the_grid(bits):
    levels = [0] + [sign * 2**power for power in range(bits + 1) for sign in (1, -1)]
    width = math.ceil(math.log2(2 * bits + 3))
    assert assert_round_trip(Exponents(), levels, bits) == math.ceil(len(levels) * width / 8)


def test_elias_codes_every_level_and_a_one_hot_vector():
    assert_round_trip(Elias(), range(-(2**10) + 1, 2**10), 10)
    assert_round_trip(Elias(), [0, 0, 255, 0], 8)
    assert_round_trip(Elias(), [2**23 - 1, 0, 1 - 2**23], 23)
    # 0; 10 0; 11 0; 10 100 0; 10 100 10000 0; each but the first with a sign.
    assert [len(omega_bits(torch.tensor([level]))) for level in (0.0, 1.0, -2.0, 3.0, 15.0)] == [1, 4, 4, 7, 12]


@given(levels_of(8))
def test_greedy_words_equal_those_of_a_sequential_packer(levels):
    values, expected = [abs(level) for level in levels], []
    rest = values
    while rest:
        modes = enumerate([(15, 2), (7, 4), (4, 7), (3, 8)])
        mode, (count, width) = next(item for item in modes if max(rest[: item[1][0]]) < 2 ** item[1][1])
        expected.append(mode + sum(value << 2 + at * width for at, value in enumerate(rest[:count])))
        rest = rest[count:]
    assert [word % 2**32 for word in pack_words(torch.tensor(values, dtype=torch.int32)).tolist()] == expected


@pytest.mark.parametrize("level", [256, -1])
def test_greedy_packing_rejects_levels_out_of_range(level):
    with pytest.raises(UsageError, match="0 to 255"):
        pack_words(torch.tensor([1, level], dtype=torch.int32))


@given(size=st.integers(1, 300), bits=st.integers(1, 16), count=st.integers(1, 40), lanes=st.booleans())
def test_lanes_sum_without_carrying(size, bits, count, lanes):
    largest = 2**bits
    levels = gaussian((size, count), size, bits).mul(largest).round().clamp(-largest, largest)
    levels[:, 0], levels[:, -1] = largest, -largest
    exchanges = [sum_levels(own, largest, size, lanes) for own in levels]
    words = torch.stack([next(exchange).tensor for exchange in exchanges])
    with pytest.raises(StopIteration) as finished:
        exchanges[0].send(words.sum(0, dtype=words.dtype))
    assert torch.equal(finished.value.value, levels.double().sum(0).float())
    if lanes or size * largest > 127:
        assert words.shape[1] == math.ceil(count / (63 // math.ceil(math.log2(2 * size * largest + 1))))


def test_the_float_below_128_truncates_to_64():
    below = torch.nextafter(torch.tensor(128.0), torch.tensor(0.0))
    values = torch.tensor([below, -below, 128, 0.99, 1, 3, 0])
    assert round_to("pow2", values, None).tolist() == [64, -64, 128, 0, 1, 2, 0]


def reference_top(values, k):
    return sorted(sorted(range(len(values)), key=lambda at: (-abs(values[at]), at))[:k])


@given(
    st.lists(st.sampled_from([0.0, 1.0, -1.0, 1e30, -2e30, 1e-30, -2e-30]), min_size=1, max_size=40),
    st.integers(1, 50),
    st.integers(1, 12),
)
def test_top_k_ranks_by_magnitude_and_breaks_ties_by_index(values, k, block):
    assert top_indices(torch.tensor(values), k).tolist() == reference_top(values, k)
    starts = range(0, len(values), block)
    expected = [start + at for start in starts for at in reference_top(values[start : start + block], k)]
    assert top_indices_per_block(torch.tensor(values), k, block).tolist() == expected


@pytest.mark.parametrize("kind", ["gaussian", "ties", "misleading sample"])
def test_top_k_of_a_long_vector_is_exact(kind):
    x = gaussian(2**16)
    if kind == "ties":
        x = x.round()
    if kind == "misleading sample":
        x[::5] *= 1000
    expected = x.abs().sort(descending=True, stable=True).indices[:700].sort().values
    assert torch.equal(top_indices(x, 700), expected)


def test_k_is_clamped_and_ratios_are_taken_as_written():
    assert [how_many(100, 500), how_many(7, None), how_many(250, None), how_many(100, None, 1, 0.29)] == [100, 1, 2, 29]


def test_hashes_equal_big_integer_arithmetic():
    coefficients = [[PRIME - 1] * 4, [123456789, 2**30, 5, PRIME - 2]]
    keys = [0, 1, 2**16, 2**30 + 3, PRIME - 1]
    expected = [[(a * i**3 + b * i**2 + c * i + d) % PRIME for i in keys] for a, b, c, d in coefficients]
    assert polynomial_hash(torch.tensor(coefficients), torch.tensor(keys)).tolist() == expected


@pytest.mark.parametrize("rows", range(1, 9))
def test_the_median_is_a_true_one(rows):
    table = gaussian((rows, 50), rows)
    assert_close(median(list(table)), torch.tensor([statistics.median(column) for column in table.T.tolist()]))


@pytest.mark.parametrize("blocks", [1, 3])
def test_sketches_are_linear_and_each_row_is_unbiased(blocks):
    x, y, columns, draws = gaussian(40, 1) + 1, gaussian(40, 2), 8, 600
    generator = torch.Generator().manual_seed(0)
    sketches = [CountSketch(40, 1, columns, blocks, generator, x.device) for _ in range(draws)]
    assert_close(sketches[0].table(2 * x - y), 2 * sketches[0].table(x) - sketches[0].table(y))
    errors = torch.stack([sketch.estimates(sketch.table(x)) - x for sketch in sketches])
    bound = x.square().sum() / columns
    assert errors.mean(0).abs().max() < 4.5 * (bound / draws).sqrt()
    assert 0.8 * bound < errors.square().mean() < 1.05 * bound


def test_buckets_fill_largest_first_and_small_ones_merge():
    sizes = {"a": 30 * MIB, "b": 20 * MIB, "c": 14 * MIB, "d": 11 * MIB, "e": 100, "f": 200}
    assert plan_buckets(sizes, 25 * MIB) == [["c", "d"], ["b", "e", "f"], ["a"]]
    assert plan_buckets(sizes, 0) == [[name] for name in "fedcba"]


@given(st.lists(st.integers(0, 4 * MIB), max_size=12), st.integers(1, 6 * MIB))
def test_buckets_hold_each_tensor_once_and_respect_the_cap(sizes, cap):
    sizes = {str(at): size for at, size in enumerate(sizes)}
    buckets = plan_buckets(sizes, cap)
    assert sorted(name for bucket in buckets for name in bucket) == sorted(sizes)
    assert all(len(bucket) == 1 or sum(map(sizes.get, bucket)) <= cap for bucket in buckets)
