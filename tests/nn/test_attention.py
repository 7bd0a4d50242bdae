"""Attention and maxima on the grid, against PyG, on the graphs that make them hard."""

from dataclasses import asdict
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import dgcn
from dgcn.config.model import ATTENTION, LABEL_MODELS, ModelOptions
from dgcn.export.scorer.networks import make_pyg_model
from dgcn.graph import LocalGraph
from dgcn.kernels import EdgeDropout, KeyStream
from dgcn.layout import GridShape
from dgcn.partition import from_arrays
from dgcn.runs.models import make_model
from dgcn.sharded import assembled
from tests.nn.support import agreed, alone, assert_same, joined, observe, probe, randomised
from tests.support.graphs import Case, assert_matches, cut_finely

GRIDS = ["1x1", "1x3", "3x1", "2x2", "2x3"]
WIDTH = 6
LAYERS = [
    ("GATConv", (WIDTH, 4), {"heads": 3}),
    ("GATConv", (WIDTH, 35), {"heads": 2, "add_self_loops": False, "bias": False, "negative_slope": 1.5}),
    ("GATConv", ((WIDTH, WIDTH), 3), {"heads": 2, "concat": False, "residual": True}),
    ("GATv2Conv", (WIDTH, 4), {"heads": 3, "residual": True}),
    ("GATv2Conv", (WIDTH, 35), {"heads": 2, "share_weights": True, "add_self_loops": False, "concat": False}),
    ("TransformerConv", (WIDTH, 35), {"heads": 2}),
    ("TransformerConv", (WIDTH, 3), {"heads": 2, "beta": True, "concat": False, "bias": False}),
    ("SAGEConv", (WIDTH, 3), {"aggr": "max"}),
    ("SAGEConv", (WIDTH, 3), {"aggr": "min", "project": True, "root_weight": False}),
]


def hard_graph():
    """Directed, with loops, repeats, isolated vertices and a hub. Features have five values, so most maxima tie."""
    generator = torch.Generator().manual_seed(0)
    edges, others = torch.randint(6, 60, (2, 200), generator=generator), torch.arange(6, 60)
    hub, loops = torch.stack([others, torch.full_like(others, 7)]), torch.arange(5, 20).expand(2, -1)
    edges = torch.cat([edges, edges[:, :60], hub, hub.flip(0), loops, loops[:, :5]], 1)
    return Data(torch.randint(-2, 3, (60, WIDTH), generator=generator).float(), edges)


def tiny_graph():
    """Most ranks have an empty block, and some have no vertex."""
    return Data(hard_graph().x[:4], torch.tensor([[0, 2, 3], [1, 1, 0]]))


def state_of(recipe):
    torch.manual_seed(0)
    return randomised(getattr(pyg, recipe[0])(*recipe[1], **recipe[2])).state_dict()


def loaded(library, recipe, **more):
    layer = getattr(library, recipe[0])(*recipe[1], **recipe[2], **more)
    layer.load_state_dict(state_of(recipe))
    return layer


def observe_layers(library, edges, x, vertices):
    layers = (loaded(library, recipe) for recipe in LAYERS)
    return [observe(layer, partial(layer, edge_index=edges), x.clone().requires_grad_(), vertices) for layer in layers]


def layers_on_grid(world, shape):
    """On sharded tensors with repeats as they came, and on a rank's own rows with repeats counted, as in a store."""
    grid, sharded, own = dgcn.Grid(world, shape), [], []
    with cut_finely():
        for data in (hard_graph(), tiny_graph()):
            graph = dgcn.distribute(data, grid)
            sharded += observe_layers(dgcn.nn, graph.edge_index, graph.x, graph.origins)
            source = from_arrays(len(data.x), *data.edge_index.numpy(), features=data.x.numpy(), merge_duplicates=True)
            local = LocalGraph(grid, source)
            own += observe_layers(dgcn.nn, local, local.x, local.origins)
    return sharded, own


def on(ranks, shape, function, *arguments):
    return ranks.run(GridShape.parse(shape).size, function, shape, *arguments)


@pytest.mark.parametrize("shape", GRIDS)
def test_outputs_and_gradients_equal_pygs(ranks, shape):
    graphs = hard_graph(), tiny_graph()
    expected = [
        each for data in graphs for each in observe_layers(pyg, data.edge_index, data.x, torch.arange(len(data.x)))
    ]
    sharded, own = zip(*on(ranks, shape, layers_on_grid), strict=True)
    for results in (agreed(sharded), joined(own)):
        for index, (actual, reference) in enumerate(zip(results, expected, strict=True)):
            assert_same(actual, reference, f"{LAYERS[index % len(LAYERS)]} on graph {index // len(LAYERS)}", 1e-5)


def overflowing(library, recipe):
    """Scores reach the thousands, and are whole numbers, so that float32 holds them and ties are real."""
    layer = loaded(library, recipe, **({} if recipe[0] == "TransformerConv" else {"negative_slope": 0.25}))
    for parameter in layer.parameters():
        parameter.data.mul_(12).round_()
    return layer


OVERFLOWING = [(name, (WIDTH, 4), {"heads": 2}) for name in ("GATConv", "GATv2Conv", "TransformerConv")]


def observe_overflow(library, data, vertices):
    layers = (overflowing(library, recipe) for recipe in OVERFLOWING)
    return [observe(layer, partial(layer, edge_index=data.edge_index), data.x, vertices) for layer in layers]


def overflow_on_grid(world, shape):
    graph = dgcn.distribute(hard_graph(), dgcn.Grid(world, shape))
    return observe_overflow(dgcn.nn, graph, graph.origins)


def test_scores_that_overflow_exp_give_pygs_result(ranks):
    data = hard_graph()
    for recipe in OVERFLOWING:
        score, queries, keys, _ = overflowing(dgcn.nn, recipe)._operands(data.x, local_view(data))
        assert score.of(queries[data.edge_index[1]], keys[data.edge_index[0]]).max() > 150
    expected = observe_overflow(pyg, data, torch.arange(len(data.x)))
    for actual, reference in zip(agreed(on(ranks, "2x3", overflow_on_grid)), expected, strict=True):
        assert_same(actual, reference, "overflow", 1e-5)


def dense_graph():
    """Rows long enough for the native kernel to factor GAT's scores in some blocks, and keys that spread widely."""
    generator = torch.Generator().manual_seed(0)
    is_edge = torch.rand(120, 120, generator=generator) < torch.linspace(0.1, 0.9, 120)
    return Data(
        torch.randn(120, WIDTH, generator=generator) * torch.linspace(1, 12, 120)[:, None], is_edge.nonzero().t()
    )


def observe_dense(library, data, vertices):
    layer = loaded(library, LAYERS[0])
    return [observe(layer, partial(layer, edge_index=data.edge_index), data.x.clone().requires_grad_(), vertices)]


def dense_on_grid(world, shape):
    graph = dgcn.distribute(dense_graph(), dgcn.Grid(world, shape))
    return observe_dense(dgcn.nn, graph, graph.origins)


@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_long_rows_give_pygs_result(ranks, shape):
    (expected,) = observe_dense(pyg, dense_graph(), torch.arange(120))
    assert_same(agreed(on(ranks, shape, dense_on_grid))[0], expected, shape, 1e-5)


def local_view(data):
    return LocalGraph(alone(), from_arrays(len(data.x), *data.edge_index.numpy(), order="natural")).adj_t


def weights_of(library, data):
    """With the gradient of a loss on the weights themselves."""
    results = []
    for recipe in LAYERS[:-2]:
        layer = loaded(library, recipe)
        out, (edges, weights) = layer(data.x, data.edge_index, return_attention_weights=True)
        probe(weights, edges[0]).backward()
        gradients = [each.grad.flatten() for each in layer.parameters() if each.grad is not None]
        results.append([*(assembled(x.detach(), asked=True) for x in (out, edges, weights)), torch.cat(gradients)])
    return results


def weights_on_grid(world, shape):
    return weights_of(dgcn.nn, dgcn.distribute(hard_graph(), dgcn.Grid(world, shape)))


@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_attention_weights_are_pygs_in_its_order(ranks, shape):
    for actual, expected in zip(agreed(on(ranks, shape, weights_on_grid)), weights_of(pyg, hard_graph()), strict=True):
        assert torch.equal(actual[1], expected[1])
        for name, found, reference in zip(("out", "edges", "weights", "gradients"), actual, expected, strict=True):
            assert_matches(found, reference, name)


def with_dropout(world, shape):
    """Each layer's result, and that of plain autograd on the weights that it reports after dropout."""
    graph, results = dgcn.distribute(hard_graph(), dgcn.Grid(world, shape), seed=3), []
    for recipe, lin in ((LAYERS[0], "lin"), (("GATv2Conv", (WIDTH, 4), {"heads": 3}), "lin_l")):
        layer = loaded(dgcn.nn, recipe, dropout=0.4)

        def by_hand(x, layer=layer, lin=lin):
            (sources, destinations), weights = layer(x, graph, return_attention_weights=True)[1]
            assert 0.3 < (weights == 0).float().mean() < 0.5
            messages = (weights[:, :, None] * getattr(layer, lin)(x).view(-1, 3, 4)[sources]).flatten(1)
            return x.new_zeros(len(x), 12).index_add(0, destinations, messages) + layer.bias

        for call in (partial(layer, edge_index=graph), by_hand):
            graph.begin_epoch(1)
            results.append(observe(layer, call, graph.x.clone().requires_grad_(), graph.origins))
    return results


def test_attention_dropout_drops_weights_after_the_softmax_on_any_grid(ranks):
    one, many = (agreed(on(ranks, shape, with_dropout)) for shape in ("1x1", "2x3"))
    for index in range(0, len(one), 2):
        for actual in (one[index], many[index], many[index + 1]):
            assert_same(actual, one[index + 1], f"layer {index // 2}", 1e-5)


THINNED = [
    Case(vertices=70, edges=400, weighted=True, train_share=0.1),
    Case(vertices=70, edges=200, directed=False, seed=1),
]


def thinned_options(model):
    model, _, aggr = model.partition(" ")
    more = {"heads": 2} if model in ATTENTION else {"aggr": aggr} if aggr else {}
    return ModelOptions(model=model, hidden=6, layers=3, dropout=0.0, edge_dropout=0.4, **more)


def thinned_models(case):
    for options in map(thinned_options, (*(model for model in LABEL_MODELS if model != "mlp"), "sage max")):
        yield options, randomised(make_model(options, case.features, case.classes, seed=0))


def thinned_on_grid(world, shape):
    grid, results = dgcn.Grid(world, shape), []
    with cut_finely():
        for case in THINNED:
            graph = LocalGraph(grid, case.source(), seed=5)
            pruned = graph.prune(graph.train_mask)
            for _, model in thinned_models(case):
                for training in (True, False):
                    graph.begin_epoch(2)
                    call = partial(model.train(training), edge_index=pruned)
                    results.append(observe(model, call, graph.x, graph.origins[graph.train_mask]))
    return results


@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_edge_dropout_is_pygs_model_on_the_edges_that_are_left(ranks, shape):
    results, keys = iter(joined(on(ranks, shape, thinned_on_grid))), KeyStream(5, "dropout", torch.device("cpu"))
    for case in THINNED:
        data = case.build().as_pyg()
        keys.seek(2)
        ids, (sources, destinations) = torch.arange(case.vertices), data.edge_index
        kept = EdgeDropout(0.4, keys.draw(), spares_loops=True).mask(ids, ids).keeps(destinations, sources, 1)[:, 0]
        assert 0.5 < kept.float().mean() < 0.7 and kept[sources == destinations].all()
        for options, model in thinned_models(case):
            twin = make_pyg_model(asdict(options), case.features, case.classes)
            twin.load_state_dict(model.state_dict())
            for chosen in (kept, slice(None)):
                weights = [data.edge_weight[chosen]] if case.weighted and options.weighs_edges else []
                edges = data.edge_index[:, chosen], *weights
                expected = observe(twin, lambda x: twin(x, *edges)[data.train_mask], data.x, ids[data.train_mask])  # noqa: B023
                assert_same(next(results), expected, f"{options.model} on {case}")


def bytes_by_layer(world, shape):
    graph, sent = LocalGraph(dgcn.Grid(world, shape), Case(vertices=200, edges=6000, features=64).source()), []
    kinds = dgcn.nn.GATConv, dgcn.nn.GATv2Conv, dgcn.nn.TransformerConv
    for layer in (dgcn.nn.GCNConv(64, 64), *(kind(64, 16, 4, dropout=0.1) for kind in kinds)):
        before = world.traffic.sent["activations"]
        layer(graph.x.clone().requires_grad_(), graph).sum().backward()
        sent.append(world.traffic.sent["activations"] - before)
    return sent


@pytest.mark.parametrize("shape", ["1x3", "3x1"])
def test_an_attention_layer_moves_at_most_two_and_a_half_times_a_gcn_layers_bytes(ranks, shape):
    gcn, *others = map(sum, zip(*on(ranks, shape, bytes_by_layer), strict=True))
    assert all(gcn <= sent <= 2.5 * gcn for sent in others), (gcn, others)


def test_backward_keeps_nothing_as_long_as_the_edges():
    graph, sizes = LocalGraph(alone(), Case(vertices=100, edges=9000, features=WIDTH).source()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        for name, _, options in LAYERS:
            getattr(dgcn.nn, name)(WIDTH, 2, **options)(graph.x.requires_grad_(), graph)
    assert 100 <= max(sizes) < graph.facts.num_edges / 3


def test_a_converted_gat_is_fused_and_pruned_and_reports_each_layers_weights():
    data, model = hard_graph(), randomised(pyg.GAT(WIDTH, 8, 2, 3, heads=2, v2=True)).eval()
    graph = dgcn.distribute(data, grid := alone())
    converted = dgcn.convert(model, grid)
    assert type(converted) is dgcn.nn.GAT
    assert_matches(converted(graph.x, graph.prune(graph.origins < 9)), model(data.x, data.edge_index)[:9], "pruned")
    own = dgcn.nn.GAT(WIDTH, 8, 2, 3, heads=2, v2=True).eval()
    own.load_state_dict(model.state_dict())
    x = data.x
    for conv, (edges, weights) in zip(model.convs, own.attention_weights(graph.x, graph), strict=True):
        x, expected = conv(x, data.edge_index, return_attention_weights=True)
        assert torch.equal(edges, expected[0])
        assert_matches(weights, expected[1], "weights")
        x = x.relu()


@pytest.mark.parametrize("recipe", [LAYERS[3], LAYERS[5]], ids=["GATv2Conv", "TransformerConv"])
def test_a_sparse_tensor_without_values_is_fused(recipe):
    data = hard_graph()
    ends = {"row": data.edge_index[1], "col": data.edge_index[0], "sparse_sizes": (60, 60)}
    data = Data(data.x, adj_t=pytest.importorskip("torch_sparse").SparseTensor(**ends))
    graph = dgcn.distribute(data, alone())
    for edges in (graph, graph.adj_t):
        assert_matches(loaded(dgcn.nn, recipe)(graph.x, edges), loaded(pyg, recipe)(data.x, data.adj_t), "output")


def test_a_hook_on_pygs_scores_still_fires():
    graph, seen = dgcn.distribute(hard_graph(), grid := alone()), []
    layer = dgcn.convert(pyg.GATConv(WIDTH, 3, 2, add_self_loops=False), grid)
    layer.register_edge_update_forward_hook(lambda module, inputs, weights: seen.append(weights.shape))
    layer(graph.x, graph.edge_index)
    assert seen == [(graph.num_edges, 2)]


def test_a_loss_on_a_models_weights_reaches_earlier_layers_under_recomputation():
    graph, gradients = dgcn.distribute(hard_graph(), alone()), []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = dgcn.nn.GraphTransformer(WIDTH, 4, 5, 3, heads=2, recompute=recompute)
        model.attention_weights(graph.x, graph)[2][1].square().sum().backward()
        gradients.append(model.convs[0].lin_value.weight.grad)
        assert model.recompute == recompute
    assert_matches(*gradients, "gradient")


def test_in_a_checkpoint_a_layer_with_dropout_is_left_to_pyg_which_replays_it():
    graph = dgcn.distribute(hard_graph(), grid := alone())
    layer, x = dgcn.convert(pyg.GATConv(WIDTH, 3, dropout=0.5, bias=False), grid), graph.x.clone()
    layer.att_src.data.zero_(), layer.att_dst.data.zero_()
    out = checkpoint(layer, x.requires_grad_(), graph.edge_index, use_reentrant=False).sum()
    # With even attention the layer is linear, so only the same mask gives this identity.
    assert_matches((torch.autograd.grad(out, x)[0] * x).sum(), out, "Euler's identity")
