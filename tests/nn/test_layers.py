import importlib.util
import inspect

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import dgcn
from tests.nn.support import agreed, alone, assert_same, observe, randomised
from tests.support.graphs import Case

WIDTH = 5
LAYERS = [
    ("GCNConv", (WIDTH, 3), {}),
    ("GCNConv", (WIDTH, 8), {"improved": True, "bias": False}),
    ("GCNConv", (WIDTH, 3), {"add_self_loops": False}),
    ("GCNConv", (WIDTH, 8), {"normalize": False}),
    ("SAGEConv", (WIDTH, 3), {}),
    ("SAGEConv", ((WIDTH, WIDTH), 8), {"aggr": "sum", "project": True, "normalize": True}),
    ("SAGEConv", (WIDTH, 8), {"root_weight": False, "bias": False}),
    ("GraphConv", (WIDTH, 3), {}),
    ("GraphConv", (WIDTH, 8), {"aggr": "mean"}),
    ("GINConv", (), {"eps": 0.3}),
    ("GINConv", (), {"train_eps": True, "aggr": "mean"}),
    ("SGConv", (WIDTH, 3), {"K": 3}),
    ("SGConv", (WIDTH, 8), {"K": 2, "add_self_loops": False}),
    ("SGConv", (WIDTH, 3), {"K": 2, "cached": True}),
    ("APPNP", (3, 0.2), {}),
    ("APPNP", (2, 0.2), {"normalize": False}),
    ("GCN2Conv", (WIDTH, 0.2), {}),
    ("GCN2Conv", (WIDTH, 0.2, 0.5, 2), {"shared_weights": False}),
    ("SimpleConv", (), {}),
    ("SimpleConv", ("mean", "cat"), {}),
    ("SimpleConv", ("sum", "self_loop"), {}),
    ("LGConv", (), {}),
    ("TAGConv", (WIDTH, 3, 2), {}),
    ("TAGConv", (WIDTH, 3, 1), {"normalize": False, "bias": False}),
    ("SSGConv", (WIDTH, 3, 0.2, 2), {"cached": True}),
    ("ARMAConv", (WIDTH, 3, 2, 3), {}),
    ("ARMAConv", (WIDTH, 3, 1, 2), {"shared_weights": True, "act": None, "bias": False}),
    ("MixHopConv", (WIDTH, 3, [2, 0]), {}),
    ("ChebConv", (WIDTH, 3, 4), {}),
    ("ChebConv", (WIDTH, 3, 3, "rw"), {"bias": False}),
    ("GATConv", (WIDTH, 3, 2), {}),
    ("GATConv", (WIDTH, 3, 2), {"add_self_loops": False, "bias": False}),
    ("GATv2Conv", (WIDTH, 3, 2), {}),
    ("TransformerConv", (WIDTH, 3, 2), {"root_weight": False}),
    ("DirGNNConv", ("GCNConv", 0.3), {}),
    ("DirGNNConv", ("SAGEConv", 0.3), {"root_weight": False}),
]
NEEDS_TORCH_SPARSE = pytest.mark.skipif(not importlib.util.find_spec("torch_sparse"), reason="needs torch-sparse")
FORMS = ["repeated edges", "weights passed", "weights left out", "torch.sparse"]


def make_layer(library, name, args, options):
    if name == "GINConv":
        args = (torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(WIDTH, 4)),)
    if name == "DirGNNConv":
        args = (getattr(library, args[0])(WIDTH, 3), *args[1:])
    return getattr(library, name)(*args, **options)


def layers_for(form):
    """PyG has no ARMAConv, ChebConv or DirGNNConv on a matrix, and its added loops depend on the kind of matrix.

    Two attention layers take a matrix's values for edge features.
    """
    if form not in ("torch.sparse", "SparseTensor"):
        return LAYERS
    return [
        recipe
        for recipe in LAYERS
        if recipe[0] not in ("ARMAConv", "ChebConv", "DirGNNConv", "GATv2Conv", "TransformerConv")
        and "self_loop" not in recipe[1]
    ]


def make_data(form):
    """A directed graph with self-loops and isolated vertices."""
    whole = Case(weighted=True, features=WIDTH, edges=250, seed=1).build()
    edges, weights, size = whole.edge_index, whole.edge_weight, (len(whole.x),) * 2
    assert (edges[0] == edges[1]).any()
    if form == "repeated edges":
        return Data(whole.x, torch.cat([edges, edges[:, ::3]], 1))
    if form == "torch.sparse":
        matrix = torch.sparse_coo_tensor(edges.flip(0), weights, size, check_invariants=True)
        return Data(whole.x, adj_t=matrix.to_sparse_csr())
    if form == "SparseTensor":
        from torch_sparse import SparseTensor

        return Data(whole.x, adj_t=SparseTensor(row=edges[1], col=edges[0], value=weights, sparse_sizes=size))
    return Data(whole.x, edges, edge_weight=weights)


def caller(layer, graph, form):
    """The same code serves a `Data` and a `dgcn.Graph`."""
    takes = inspect.signature(layer.forward).parameters
    edges = graph.adj_t if form in ("torch.sparse", "SparseTensor") else graph.edge_index
    weights = [graph.edge_weight] if form == "weights passed" and "edge_weight" in takes else []
    # Changing the result in place must neither upset autograd nor spoil a cached product.
    return lambda x: layer(x, *([x.cos()] if "x_0" in takes else []), edges, *weights).mul_(2)


def run_layers(world, shape, form, states):
    grid = dgcn.Grid(world, shape)
    graph = dgcn.distribute(make_data(form), grid)
    results = []
    for recipe, state in zip(layers_for(form), states, strict=True):
        built, converted = make_layer(dgcn.nn, *recipe), dgcn.convert(make_layer(pyg, *recipe), grid)
        for layer, x in ((built, graph.x.clone().requires_grad_()), (converted, graph.x)):
            assert type(layer) is getattr(dgcn.nn, recipe[0])
            vars(layer)["_generic"] = None  # so that nothing but the fused products can give the result
            layer.load_state_dict(state)
            results.append(observe(layer, caller(layer, graph, form), x, graph.origins))
    return results


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", [*FORMS, pytest.param("SparseTensor", marks=NEEDS_TORCH_SPARSE)])
def test_layers_equal_pyg_on_a_directed_graph(ranks, form):
    torch.manual_seed(0)
    data, states, expected = make_data(form), [], []
    for recipe in layers_for(form):
        layer = randomised(make_layer(pyg, *recipe))
        states.append(layer.state_dict())
        for x in (data.x.clone().requires_grad_(), data.x):
            expected.append((recipe, observe(layer, caller(layer, data, form), x, torch.arange(len(x)))))
    for size, shape in ((1, "1x1"), (6, "2x3")):
        results = agreed(ranks.run(size, run_layers, shape, form, states))
        for actual, (recipe, reference) in zip(results, expected, strict=True):
            assert_same(actual, reference, f"{recipe} on {shape}")


@pytest.mark.parametrize("name", sorted({name for name, _, _ in LAYERS}))
def test_arguments_and_defaults_are_pygs(name):
    for method in ("__init__", "forward"):
        ours, theirs = (inspect.signature(getattr(getattr(library, name), method)) for library in (dgcn.nn, pyg))
        assert [(p.name, repr(p.default)) for p in ours.parameters.values()] == [
            (p.name, repr(p.default)) for p in theirs.parameters.values()
        ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: dgcn.nn.SAGEConv(5, 3, aggr="std"), "aggr='std'"),
        (lambda graph: dgcn.nn.GATConv(5, 3, edge_dim=2), "edge_dim=2"),
        (lambda graph: dgcn.nn.GATConv(5, 3, 0), "at least one head"),
        (lambda graph: dgcn.nn.GAT(5, 10, 2, 3, heads=4), "4 heads do not divide a width of 10"),
        (lambda graph: dgcn.nn.GATConv(5, 3)(graph.x[1:], graph), "a row for each"),
        (lambda graph: dgcn.nn.GATv2Conv(5, 3)(graph.x, graph, graph.x), "edge_attr"),
        (lambda graph: dgcn.nn.DirGNNConv(dgcn.nn.GATConv(5, 3)), "around GATConv"),
        (lambda graph: dgcn.nn.DirGNNConv(dgcn.nn.SAGEConv(5, 3, "max")), "around SAGEConv"),
        (lambda graph: dgcn.nn.GCNConv(-1, 3), "lazy"),
        (lambda graph: dgcn.nn.GraphConv((5, 4), 3), "bipartite"),
        (lambda graph: dgcn.nn.GCNConv(5, 3, heads=2), "heads=2"),
        (lambda graph: dgcn.nn.GCNConv(4, 3)(graph.x, graph), "of 4 columns"),
        (lambda graph: dgcn.nn.GCNConv(5, 3)(graph.x[1:], graph), "a row for each"),
        (lambda graph: dgcn.nn.SAGEConv(5, 3)((graph.x, graph.x), graph), "bipartite"),
        (lambda graph: dgcn.nn.GCNConv(5, 3)(graph.x, torch.zeros(2, 3)), "dgcn.distribute"),
        (lambda graph: dgcn.nn.GCNConv(5, 3)(graph.x, graph, torch.ones(9)), "edge_weight"),
        (lambda graph: dgcn.nn.GCNConv(5, 3)(graph.x, graph.prune(graph.origins < 5)), "pruned graph"),
    ],
)
def test_misuse_is_named(call, message):
    graph = dgcn.distribute(make_data("repeated edges"), alone())
    with pytest.raises(dgcn.UsageError, match=message):
        call(graph)
