"""Attention, maxima and thinning on every back end, against dense algebra in float64 and its autograd."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import leaky_relu

from dgcn.errors import UsageError
from dgcn.kernels import Attention, Block, EdgeDropout, EdgeMask, Neighbours, Score
from dgcn.kernels.blocks import offsets_of, transpose
from tests.support.graphs import assert_matches

ROWS, COLUMNS, SLOPE = 23, 300, 0.25


def counts_of(seed, counted):
    """Short rows, two empty ones, and a hub that is longer than any back end's chunk."""
    generator = torch.Generator().manual_seed(seed)
    counts = (torch.rand(ROWS, COLUMNS, generator=generator) < torch.linspace(0.002, 0.1, ROWS)[:, None]).float()
    counts[3], counts[5], counts[-1] = 1, 0, 0
    return counts * torch.randint(1, 4, counts.shape, generator=generator) if counted else counts


def neighbours_of(counts, device):
    """In shuffled orders: forward, and transposed."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.randperm(size, generator=generator) for size in counts.shape)
    shuffled = counts[rows][:, columns]
    values = shuffled[shuffled > 0] if (counts > 1).any() else None
    block = Block(offsets_of((shuffled > 0).sum(1)), shuffled.nonzero()[:, 1].int(), values, len(columns))
    rows, columns = rows.to(device), columns.to(device)
    return Neighbours(block.to(device), rows, columns), Neighbours(transpose(block).to(device), columns, rows)


def every_pair(mask, heads):
    rows, columns = torch.cartesian_prod(torch.arange(len(mask.row_words)), torch.arange(len(mask.column_words))).t()
    return mask.keeps(rows, columns, heads).view(len(mask.row_words), -1, heads)


def on(device, mask):
    return mask and EdgeMask(mask.rate, mask.row_words.to(device), mask.column_words.to(device))


def dense_attention(kind, counts, queries, keys, values, vector, survival):
    heads = survival.shape[2]
    queries, keys = queries.view(len(queries), 1, heads, -1), keys.view(1, len(keys), heads, -1)
    if kind == "dot":
        scores = (queries * keys).sum(3) / keys.shape[3] ** 0.5
    else:
        scores = (leaky_relu(queries + keys, SLOPE) * vector.view(heads, -1)).sum(3)
    # One more column, which only empty rows attend to.
    scores = torch.cat([scores + counts.log()[:, :, None], torch.full_like(scores[:, :1], -1e300)], 1)
    weights = scores.softmax(1)[:, :-1] * survival
    return torch.einsum("ijh,jhc->ihc", weights, values.view(len(values), heads, -1)).flatten(1)


def compare(kernel, kind, counts, operands, gradient, vector, mask, tolerance, heads=2):
    survival = every_pair(mask, heads) / (1 - mask.rate) if mask else torch.ones(1, 1, heads)

    leaves = [x.double().requires_grad_() for x in operands]
    expected = dense_attention(kind, counts.double(), *leaves, vector.double(), survival)
    of_queries, of_keys, of_values = torch.autograd.grad(expected, leaves, gradient.double())

    device, (forward, backward) = kernel.device, neighbours_of(counts, kernel.device)
    score, gradient = Score(kind, heads, SLOPE, vector.to(device) if kind == "rectified" else None), gradient.to(device)
    attention = Attention(score, *(x.to(device) for x in operands), on(device, mask))
    part = kernel.on_neighbours.attend(forward, attention, kind == "additive")
    peaks, totals, tilts = part.statistics.tensor_split(3, 1)
    assert peaks.isfinite().all()

    def dots(x):
        return (gradient * x).view(len(x), heads, -1).sum(2)

    statistics = torch.cat([peaks, 1 / totals.clamp(min=0.5), dots(part.means)], 1)
    found_keys, found_values = kernel.on_neighbours.gradients(backward, attention, gradient, statistics, by_source=True)
    if kind == "additive":
        found_queries = dots(part.tilted) - dots(part.means) * tilts
        assert_matches(kernel.on_neighbours.attend(forward, attention, False).means, part.means, "means alone")
    else:
        found_queries = kernel.on_neighbours.gradients(forward, attention, gradient, statistics, by_source=False)[0]
    factor = vector if kind == "rectified" else 1
    assert_matches(part.means.cpu(), expected, "means", tolerance)
    assert_matches(found_values.cpu(), of_values, "gradient of the values", tolerance)
    found = torch.cat([found_queries, found_keys]).cpu() * factor
    assert_matches(found, torch.cat([of_queries, of_keys]), "gradient of the queries and keys", tolerance)


@pytest.mark.parametrize("kind", ["additive", "rectified", "dot"])
@pytest.mark.parametrize(
    ("heads", "head", "counted", "rate", "size"),
    [(4, 16, False, 0, 1), (1, 41, True, 0.4, 1), (3, 2, True, 0.4, 100), (2, 133, False, 0, 1)],
)
def test_attention_and_its_gradients_equal_dense_algebra(kernel, kind, heads, head, counted, rate, size):
    generator, counts, width = torch.Generator().manual_seed(head), counts_of(head, counted), heads * head
    scored = heads if kind == "additive" else width
    shapes = (ROWS, scored), (COLUMNS, scored), (COLUMNS, width), (ROWS, width), (scored,)
    queries, keys, values, gradient, vector = (torch.randn(shape, generator=generator) for shape in shapes)
    # Scores that overflow `exp` have a larger rounding error too.
    queries, keys = (x * size ** (0.5 if kind == "dot" else 1) for x in (queries, keys))
    vector = torch.ones(scored) if kind == "additive" else vector / head**0.5
    mask = EdgeDropout(rate, torch.tensor(5)).mask(torch.arange(ROWS), torch.arange(COLUMNS)) if rate else None
    compare(kernel, kind, counts, (queries, keys, values), gradient, vector, mask, 1e-5 * size**0.5, heads)


@pytest.mark.parametrize("head", [8, 13, 48])
@pytest.mark.parametrize("spread", [1, 20, 60, 250])
def test_long_rows_of_additive_scores_are_right_however_far_the_keys_spread(native, head, spread):
    """They take no exponential for an entry while float32 can hold their factors. Row i sees only the lowest 20 + 2·i
    keys, so most are far below the largest."""
    generator, counts = torch.Generator().manual_seed(spread), torch.ones(140, COLUMNS)
    counts[torch.arange(COLUMNS) >= 20 + 2 * torch.arange(140)[:, None]] = 0
    queries, keys = (spread * (2 * torch.rand(size, 2, generator=generator) - 1) for size in counts.shape)
    values, gradient = (
        torch.randn(COLUMNS, 2 * head, generator=generator),
        torch.randn(140, 2 * head, generator=generator),
    )
    operands = queries.round(), (4 * keys.sort(0).values).round() / 4, values
    for scale in (1, 1e-12):
        compare(native, "additive", counts, operands, gradient * scale, torch.ones(2), None, 1e-5)


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (4, 0), (4, 5)])
def test_a_block_without_entries_gives_zeros(kernel, shape):
    forward, backward = neighbours_of(torch.zeros(shape), kernel.device)
    queries, values = (torch.ones(size, 6, device=kernel.device) for size in shape)
    attention = Attention(Score("dot", 2), queries, values, values)
    part = kernel.on_neighbours.attend(forward, attention, False)
    results = (
        part.means,
        part.statistics[:, 2:4],
        *kernel.on_neighbours.gradients(backward, attention, queries, queries, by_source=True),
    )
    assert [x.shape[0] for x in results] == [shape[0]] * 2 + [shape[1]] * 2 and not any(x.any() for x in results)
    assert (kernel.on_neighbours.maximum(forward, values) == -torch.inf).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_score_or_an_element_that_is_not_a_number_shows_in_its_rows_only(kernel):
    counts = counts_of(0, False)
    forward, x = neighbours_of(counts, kernel.device)[0], torch.ones(COLUMNS, 1, device=kernel.device)
    column = int(counts.sum(0).argmax())
    spoilt = x.index_fill(0, x.new_tensor([column]).long(), torch.nan)
    means = kernel.on_neighbours.attend(forward, Attention(Score("additive", 1), x[:ROWS], spoilt, x), False).means
    for out in (means, kernel.on_neighbours.maximum(forward, spoilt)):
        assert torch.equal(out[:, 0].isnan().cpu(), counts[:, column] > 0)


@pytest.mark.parametrize(("width", "counted"), [(1, False), (70, True)])
def test_maxima_and_their_ties_equal_dense_algebra(kernel, width, counted):
    generator, counts, device = torch.Generator().manual_seed(0), counts_of(1, counted), kernel.device
    x, shares = torch.randint(-6, 2, (COLUMNS, width), generator=generator).float(), torch.randn(ROWS, width)
    largest = x.where(counts[:, :, None] > 0, -torch.inf).amax(1)
    ties = (x == largest[:, None]) * counts[:, :, None]
    forward, backward = neighbours_of(counts, device)
    x, largest = x.to(device), largest.to(device)
    assert torch.equal(kernel.on_neighbours.maximum(forward, x), largest)
    assert torch.equal(kernel.on_neighbours.sum_ties(forward, largest, x, None).cpu(), ties.sum(1))
    spread = kernel.on_neighbours.sum_ties(backward, x, largest, shares.to(device))
    assert_matches(spread.cpu(), (ties * shares[:, None]).sum(0), "spread")


@pytest.mark.parametrize("counted", [False, True])
def test_thinning_keeps_the_entries_of_the_mask_in_order(kernel, counted):
    block = neighbours_of(counts_of(2, counted), "cpu")[0].block
    mask = EdgeDropout(0.3, torch.tensor(9)).mask(torch.arange(ROWS), torch.arange(COLUMNS))
    kept = every_pair(mask, 1)[block.entry_rows(), block.columns, 0]
    thinned = kernel.thin(block.to(kernel.device), on(kernel.device, mask)).to("cpu")
    assert torch.equal(thinned.entry_rows(), block.entry_rows()[kept])
    assert torch.equal(thinned.columns, block.columns[kept])
    assert torch.equal(thinned.values, block.values[kept]) if counted else thinned.values is None


@pytest.mark.parametrize("spares_loops", [False, True])
def test_edges_are_dropped_at_the_rate_and_independently(spares_loops):
    ids = torch.arange(400)
    first, second = (every_pair(EdgeDropout(0.3, torch.tensor(key), spares_loops).mask(ids, ids), 2) for key in (1, 2))
    kept, loops = first[:, :, 0], first[ids, ids, 0].float().mean()
    assert loops == 1 if spares_loops else abs(loops - 0.7) < 0.08
    assert abs(kept.float().mean() - 0.7) < 0.005 and (kept.float().mean(1) - 0.7).abs().max() < 0.1
    for other in (
        second[:, :, 0],
        first[:, :, 1],
        kept.t(),
        kept.roll(1, 0),
        kept.roll(1, 1),
        kept.roll((1, 1), (0, 1)),
    ):
        assert abs((kept & other).float().mean() - 0.49) < 0.008


def test_native_attention_is_the_same_on_any_number_of_threads(native):
    counts = (torch.rand(700, 700, generator=torch.Generator().manual_seed(0)) < 0.3).float()
    (forward, backward), (queries, values, gradient) = neighbours_of(counts, "cpu"), torch.randn(3, 700, 24)
    attention, results = Attention(Score("rectified", 3, 0.2, values[0]), queries, values, values), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        part = native.on_neighbours.attend(forward, attention, False)
        results.append(
            [
                part.means,
                *native.on_neighbours.gradients(backward, attention, gradient, part.statistics, by_source=True),
            ]
        )
    assert all(map(torch.equal, *results))
    with pytest.raises(UsageError, match="the queries must have shape"):
        native.on_neighbours.attend(forward, replace(attention, queries=queries[1:]), False)
