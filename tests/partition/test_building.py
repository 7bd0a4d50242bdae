"""Merging, orders, communities, transforms and a trained run's schema."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dgcn.errors import DgcnError
from dgcn.layout import GridShape
from dgcn.partition import from_arrays, native
from dgcn.partition.report import count_blocks, imbalance
from scripts.bench.standin import write_standin
from tests.partition.helpers import Dense, Folder, table
from tests.support.commands import read_losses, train_on

MERGES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=20),
    rule=st.sampled_from(list(MERGES)),
    directed=st.booleans(),
    reverse=st.booleans(),
    order=st.sampled_from(["balanced", "natural", "random", "community"]),
)
def test_repeated_edges_merge_by_the_rule(folder, rows, rule, directed, reverse, order):
    listed_both_ways = sorted(rows) == sorted((b, a, weight) for a, b, weight in rows)
    expected = np.zeros((5, 5))
    for target, source in np.ndindex(5, 5):
        pairs = {(source, target)} if directed or listed_both_ways else {(source, target), (target, source)}
        if weights := [weight for a, b, weight in rows if (a, b) in pairs]:
            expected[target, source] = MERGES[rule](weights)
    flags = {
        "duplicates": rule,
        "directed": directed,
        "reverse": reverse and directed,
        "order": order,
        "random_features": 1,
    }
    graph = folder.graph(edges=table(rows), weight_column="2", num_vertices=5, id_base=0, **flags)
    np.testing.assert_allclose(graph.adjacency, expected.T if reverse and directed else expected, rtol=1e-6)
    assert graph.store.facts.symmetric == np.array_equal(expected, expected.T)


def test_unweighted_repeats_can_be_counted(folder):
    graph = folder.graph(edges="0,1\n1,0\n0,1\n1,2\n", no_header="edges", duplicates="sum")
    assert (graph.adjacency[1].tolist(), graph.store.facts.weights) == ([3, 0, 1], "counts")


@pytest.mark.parametrize("weighted", [False, True])
def test_spilling_changes_no_byte(folder, weighted):
    random = np.random.default_rng(1)
    rows = np.column_stack([random.integers(0, 700, (2, 6000)).T ** 2 // 700, random.integers(1, 99, 6000)])
    flags = {"edges": folder.file(table(rows)), "features": folder.file(random.random((700, 40))), "id_base": 0}
    flags |= {"weight_column": "2", "duplicates": "sum"} if weighted else {}
    small, large = folder.store(memory="64K", **flags), folder.store(**flags)
    assert small.manifest["arrays"] == large.manifest["arrays"]
    edges = small.read_edges(0, 700)
    assert np.all(np.diff(np.repeat(np.arange(700), np.diff(edges.offsets)) * 700 + edges.columns) > 0)


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("skewed"))
    write_standin("products", folder.path / "graph", scale=0.004)
    return folder.store(graph=folder.path / "graph", random_features=1)


def test_the_default_order_balances_every_grid(skewed):
    for side in (2, 3, 4, 8):
        blocks = count_blocks(skewed, GridShape(side, side))
        assert blocks.sum() == skewed.facts.num_edges
        assert imbalance(blocks) < 0.05


def test_block_counts_equal_the_dense_matrix(folder):
    store = folder.store(edges=np.random.default_rng(0).integers(0, 12, (2, 60)), directed=True, order="natural")
    matrix = Dense.of(store).adjacency * (1 - np.eye(12))
    expected = matrix.reshape(2, 6, 2, 3, 2).sum(axis=(1, 2, 4))
    np.testing.assert_array_equal(count_blocks(store, GridShape(2, 3)), expected)


def share_inside(store, groups):
    edges = store.read_edges(0, len(groups))
    return np.mean(np.repeat(groups, np.diff(edges.offsets)) == groups[edges.columns])


@pytest.mark.parametrize("compiled", [True, False])
def test_communities_are_the_planted_ones(folder, skewed, monkeypatch, compiled):
    if not compiled:
        monkeypatch.setattr(native, "library", lambda: None)
    elif native.library() is None:
        pytest.skip("the native library is not built")
    store = folder.store(graph=skewed.path)
    assert store.facts == skewed.facts
    vertices = store.read_vertices(0, store.facts.num_vertices)
    assert share_inside(store, vertices.communities) > 0.9 * share_inside(store, vertices.labels)
    assert np.bincount(vertices.communities).max() < 1.5 * np.bincount(vertices.labels).max()


@pytest.mark.parametrize("order", ["metis", "community"])
def test_locality_orders_keep_most_edges_inside_a_slice(folder, skewed, order):
    if order == "metis":
        pytest.importorskip("pymetis")
    store = folder.store(graph=skewed.path, order=order, parts=4)
    assert store.facts == skewed.facts
    sizes = np.diff(store.slice_bounds(4))
    assert share_inside(store, np.repeat(np.arange(4), sizes)) > 0.6 and imbalance(sizes) < 0.2
    assert store.slice_bounds(2) == store.slice_bounds(4)[::2] and len(store.slice_bounds(3)) == 4


def test_the_loss_curve_does_not_depend_on_the_order(folder, ranks):
    pytest.importorskip("pymetis")
    curves = []
    for order in ("natural", "balanced", "random", "metis", "community"):
        store, out = folder.store(graph="synthetic", order=order, parts=4), folder.path / order
        train_on(ranks, 4, out, "--graph", store.path, "--grid", "2x2", "--epochs", 6, "--hidden", 16)
        curves.append(read_losses(out))
    assert curves[0][-1] < curves[0][0]
    np.testing.assert_allclose(curves[1:], [curves[0]] * 4, rtol=1e-4)


def test_a_store_equals_the_same_graph_in_memory(folder):
    random = np.random.default_rng(2)
    edges, features, labels = (
        np.unique(random.integers(0, 50, (200, 2)), axis=0),
        random.random((50, 3)),
        np.arange(50) % 3,
    )
    store = folder.store(edges=edges, features=features, labels=labels, splits=np.ones(50), directed=True)
    source = from_arrays(50, *edges.T, None, features, labels)
    assert store.facts == source.facts
    for start, stop in ((0, 50), (7, 31), (50, 50)):
        np.testing.assert_equal(vars(store.read_edges(start, stop)), vars(source.read_edges(start, stop)))
        np.testing.assert_equal(store.read_features(start, stop), source.read_features(start, stop))


NODES = "id,age,city,label,split\na,10,Oslo,y,train\nb,,Rome,x,train\nc,30,Oslo,z,train\nd,1000,Bern,x,test\n"
DEVIATIONS = np.array([np.std([10, 20, 30]), np.std([1, 0, 1]), np.std([0, 1, 0])])


@pytest.fixture
def trained(folder):
    flags = {"impute": "mean", "standardize": True, "categorical": "auto", "directed": True, "reverse": True}
    return folder.store(edges="src,dst,w\na,b,2\nc,d,3\n", features=NODES, weight_column="w", **flags)


def test_transforms_are_fitted_on_the_training_vertices(trained):
    encoded = np.array([[10, 1, 0], [20, 0, 1], [30, 1, 0], [1000, 0, 0]])
    np.testing.assert_allclose(Dense.of(trained).features, (encoded - [20, 2 / 3, 1 / 3]) / DEVIATIONS, rtol=1e-5)
    assert trained.schema["features"]["columns"] == ["age", "city=Oslo", "city=Rome"]


def test_a_new_graph_follows_the_schema(folder, trained):
    flags = {"edges": "w,dst,src\n4,q,p\n", "schema": trained.schema}
    graph = folder.graph(features="city,extra,id,age\nRome,5,q,\nLima,6,p,40\n", **flags)
    expected = (np.array([[40, 0, 0], [20, 0, 1]]) - [20, 2 / 3, 1 / 3]) / DEVIATIONS
    np.testing.assert_allclose(graph.features, expected, rtol=1e-5)
    assert (graph.adjacency.tolist(), graph.store.facts.task) == ([[0, 4], [0, 0]], "unlabelled")
    labelled = folder.graph(features="id,age,city,label\np,1,Rome,z\nq,2,Rome,z\n", **flags)
    assert (labelled.labels.tolist(), labelled.store.facts.num_classes) == ([2, 2], 3)
    assert folder.store(graph=trained.path, schema=trained.schema).facts == trained.facts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"features": "id,age\np,1\nq,2\n"}, "lacks the feature column 'city'"),
        ({"features": np.ones((2, 5)), "edges": "src,dst,w\n0,1,1\n"}, "has 5 features, but the run was trained on 3"),
        ({}, "give --features"),
        ({"features": "id,age,city,label\np,1,Rome,new\nq,2,Rome,z\n"}, "class 'new'"),
        ({"directed": False}, "trained on a directed graph"),
    ],
)
def test_a_new_graph_that_differs_is_refused(folder, trained, flags, message):
    with pytest.raises(DgcnError, match=message):
        folder.store(**{"edges": "src,dst,w\np,q,1\n", **flags}, schema=trained.schema)


def test_gaps_in_only_the_new_graph_take_the_saved_mean(folder):
    schema = folder.store(edges="1,0\n", features=np.array([[1.0], [5]]), standardize=True).schema
    graph = folder.graph(edges="1,0\n", features=np.array([[np.nan], [7]]), impute="mean", schema=schema)
    assert graph.features.tolist() == [[0], [2]]
    with pytest.raises(DgcnError, match="trained without --normalize-features"):
        folder.store(edges="1,0\n", features=np.ones((2, 1)), normalize_features=True, schema=schema)


def test_a_store_with_other_transforms_or_direction_is_refused(folder):
    flags = {"edges": "1,2\n0,1\n", "features": np.array([[1.0], [2], [4]]), "directed": True}
    schema = folder.store(**flags).schema
    for changes, message in (({"standardize": True}, "transformed otherwise"), ({"directed": False}, "--directed")):
        with pytest.raises(DgcnError, match=message):
            folder.store(graph=folder.store(**flags | changes).path, schema=schema)
