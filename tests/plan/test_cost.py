"""The cost model against the rows that must travel, and its estimates against its exact counts."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcn.cost.choice import choose
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.random_graph import RandomGraph
from dgcn.cost.sampling import SampledGraph
from dgcn.cost.workload import Sizes
from dgcn.errors import UsageError
from dgcn.layout import GridShape
from dgcn.partition import from_arrays
from dgcn.runs.workload import workload_of
from tests.summa.oracle import reaches, rows_needed
from tests.support.graphs import Case

THREE_LAYERS = workload_of({"layers": 3, "hidden": 8}, features=4, classes=9)

cases = st.builds(
    Case,
    vertices=st.integers(1, 60),
    edges=st.integers(0, 150),
    directed=st.booleans(),
    train_share=st.sampled_from([0.02, 0.3, 1.0]),
    order=st.sampled_from(["natural", "balanced"]),
    seed=st.integers(0, 99),
)


@given(cases, st.builds(GridShape, st.integers(1, 4), st.integers(1, 4)))
def test_a_small_graph_is_counted_exactly(case, shape):
    source = case.source()
    statistics = SampledGraph(source, THREE_LAYERS)
    origins = source.read_vertices(0, case.vertices).origins
    slices = np.split(origins, source.slice_bounds(shape.size)[1:-1])
    owners = {vertex: rank for rank, vertices in enumerate(slices) for vertex in vertices.tolist()}
    for reach, outputs in enumerate(reaches(case, 3)):
        counts = statistics.counts(shape, statistics.pruned(reach))
        assert counts.sent.sum() == counts.received.sum() == rows_needed(case, owners, shape.columns, outputs)
        assert counts.vertices.tolist() == [int(outputs[vertices].sum()) for vertices in slices]


def skewed_graph(*, directed, local_share, size=30_000, edges=90_000):
    """Log-normal degrees, with a share of the edges between vertices that are near in the order."""
    rng = np.random.default_rng(0)
    chance = rng.lognormal(0, 1, size)
    ends = rng.choice(size, (2, edges), p=chance / chance.sum())
    near = rng.random(edges) < local_share
    ends[1, near] = (ends[0, near] + rng.integers(1, 200, near.sum())) % size
    ends = ends if directed else np.concatenate([ends, ends[::-1]], 1)
    labels, splits = rng.integers(9, size=size), (rng.random(size) < 0.1).astype(np.uint8)
    return from_arrays(size, *ends, features=np.zeros((size, 4)), labels=labels, splits=splits, order="natural")


@pytest.mark.parametrize("directed", [False, True])
def test_a_sample_comes_within_five_percent(directed):
    source, workload = skewed_graph(directed=directed, local_share=0.6), THREE_LAYERS
    exact = SampledGraph(source, workload)
    sampled = SampledGraph(source, workload, sample=source.facts.num_edges // 4)
    assert "sampled" in sampled.basis and "sampled" not in exact.basis
    for shape in (GridShape(2, 2), GridShape(1, 9), GridShape(16, 1), GridShape(8, 8)):
        estimate, truth = predict(sampled, shape), predict(exact, shape)
        assert estimate.activation_bytes == pytest.approx(truth.activation_bytes, rel=0.05)
        assert estimate.setup_bytes == pytest.approx(truth.setup_bytes, rel=0.05)


def test_bare_sizes_describe_a_graph_without_locality():
    exact = SampledGraph(skewed_graph(directed=False, local_share=0), THREE_LAYERS)
    assumed = RandomGraph(exact.sizes, exact.workload, skew=1)
    for shape in (GridShape(2, 2), GridShape(1, 9), GridShape(16, 1), GridShape(32, 32)):
        expected = predict(exact, shape).activation_bytes
        assert predict(assumed, shape).activation_bytes == pytest.approx(expected, rel=0.05)


def test_memory_holds_the_features_and_falls_with_more_ranks():
    statistics = RandomGraph(Sizes(10**7, 10**8, 1000, 10), workload_of({"hidden": 16}, 1000, 10))
    memory = [predict(statistics, GridShape(side, side)).peak_memory_bytes for side in (1, 2, 4)]
    for ranks, size in zip((1, 4, 16), memory, strict=True):
        assert 1 < size / (4 * 10**10 / ranks) < 3


def test_a_missing_split_is_refused():
    with pytest.raises(UsageError, match="no split 1"):
        SampledGraph(Case().source(), replace(THREE_LAYERS, split=1))


SQUARE = Prediction(GridShape(2, 2), 10**9, 0, 0, 10**8, 10, 10**9, 10**9, 100)
FLAT = replace(SQUARE, shape=GridShape(1, 4), activation_bytes=9 * 10**8, peak_memory_bytes=200)


@pytest.mark.parametrize(
    ("flat", "memory", "shape", "reason"),
    [
        (FLAT, 200, "1x4", "the fewest bytes (2x2 sends 1 GB)"),
        (FLAT, 199, "2x2", "the fewest bytes that fit (1x4 needs 200 B a rank)"),
        (FLAT, 99, "2x2", "the least memory"),
        (replace(FLAT, messages=100), 200, "1x4", "the fewest bytes"),
        (replace(FLAT, messages=10**4), 200, "2x2", "fewer messages than 1x4"),
        (replace(FLAT, sparse_flops=4 * 10**9), 200, "2x2", "a more even load than 1x4"),
    ],
)
def test_the_fewest_bytes_win_unless_memory_or_time_forbid(flat, memory, shape, reason):
    best, why = choose([SQUARE, flat], memory)
    assert str(best.shape) == shape
    assert why.startswith(reason)
