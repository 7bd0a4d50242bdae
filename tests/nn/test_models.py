import copy
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

import dgcn
from dgcn.config.model import ATTENTION, LABEL_MODELS, ModelOptions
from dgcn.export.scorer.networks import make_pyg_model
from dgcn.graph import LocalGraph
from dgcn.runs.models import make_model
from tests.nn.support import agreed, alone, assert_same, observe, randomised
from tests.support.graphs import Case, assert_matches

CASE = Case(vertices=90, edges=130, train_share=0.15, seed=3)
BASE = ModelOptions(layers=3, hidden=6, dropout=0.0)
HEADS = {model: {"heads": 2} for model in ATTENTION}
OPTIONS = [
    *(
        replace(BASE, model=model, norm=norm, **HEADS.get(model, {}))
        for model in LABEL_MODELS
        for norm in ("none", "batch")
        if norm == "none" or model not in ATTENTION[1:]
    ),
    replace(BASE, model="gat", heads=3, residual=True, norm="layer", bias=False),
    replace(BASE, model="sage", aggr="max"),
    replace(BASE, residual=True, norm="layer", layers=5),
    replace(BASE, model="sage", residual=True, norm="batch", bias=False),
    replace(BASE, residual=True, layers=4),
    replace(BASE, model="sage", residual=True, activation="none", layers=4),
    replace(BASE, model="gin", residual=True, norm="layer", layers=1),
    replace(BASE, model="appnp", hops=2, layers=1),
    replace(BASE, model="gcn2", layers=5, norm="layer"),
    replace(BASE, activation="none", normalize_adjacency=False),
]


def build(options):
    return randomised(make_model(options, CASE.features, CASE.classes, seed=0))


def observe_models(world, shape, changes, bits=32):
    graph = dgcn.distribute(CASE.build().as_pyg(), dgcn.Grid(world, shape), seed=1, activation_bits=bits)
    pruned, results = graph.prune(graph.train_mask), []
    for options in OPTIONS:
        model = build(replace(options, **changes | ({"edge_dropout": 0.0} if options.model == "mlp" else {})))
        for training in (True, False):
            graph.begin_epoch(1)
            model.train(training)
            results.append(observe(model, partial(model, edge_index=pruned), graph.x, graph.origins[graph.train_mask]))
    return results


@pytest.mark.parametrize(("size", "shape"), [(1, "1x1"), (6, "2x3")])
def test_pruned_models_equal_their_pyg_twins(ranks, size, shape):
    data = CASE.build().as_pyg()
    results = iter(agreed(ranks.run(size, observe_models, shape, {})))
    for options in OPTIONS:
        twin = make_pyg_model(asdict(options), CASE.features, CASE.classes)
        twin.load_state_dict(build(options).state_dict())
        for training in (True, False):
            expected = observe(
                twin.train(training),
                lambda x, twin=twin: twin(x, data.edge_index)[data.train_mask],
                data.x,
                data.train_mask.nonzero().view(-1),
            )
            assert_same(next(results), expected, f"{options}, training={training}", 1e-4)


def test_dropout_is_where_the_pyg_twins_have_it():
    graph = dgcn.distribute(CASE.build().as_pyg(), alone())
    for options in (replace(options, dropout=0.3) for options in OPTIONS):
        model, twin = build(options), make_pyg_model(asdict(options), CASE.features, CASE.classes)
        twin.load_state_dict(model.state_dict())
        graph.begin_epoch(1)
        out = model(graph.x, graph.prune(graph.train_mask))
        graph.begin_epoch(1)
        assert_matches(out, twin(graph.x, graph.edge_index)[graph.train_mask], str(options), 1e-4)


def test_recomputation_changes_nothing_on_another_grid_or_with_quantised_rows(ranks):
    noisy = {"dropout": 0.3, "input_dropout": 0.2, "edge_dropout": 0.2}
    again = {**noisy, "recompute": True}
    for first, second in (((1, "1x1", noisy), (2, "2x1", again)), ((2, "1x2", noisy, 8), (2, "1x2", again, 8))):
        plain, recomputed = (agreed(ranks.run(size, observe_models, *rest)) for size, *rest in (first, second))
        for index, (expected, actual) in enumerate(zip(plain, recomputed, strict=True)):
            assert_same(actual, expected, f"{OPTIONS[index // 2]} {second}", 1e-4)


@pytest.mark.parametrize("model", ["gcn", "gcn2"])
def test_recomputation_keeps_far_fewer_activations(model):
    graph = LocalGraph(alone(), CASE.source())

    def count_saved(recompute):
        out = build(replace(BASE, model=model, layers=64, recompute=recompute))(graph.x, graph)
        kept, stack, seen = [], [out.grad_fn], set()
        while stack:
            node = stack.pop()
            if node is not None and node not in seen:
                seen.add(node)
                kept += [tensor for tensor in getattr(node, "saved_tensors", ()) if tensor is not None]
                stack += [function for function, _ in node.next_functions]
        return len({tensor.data_ptr() for tensor in kept if len(tensor) == CASE.vertices})

    assert count_saved(True) < count_saved(False) / 3


def test_embeddings_feed_the_output_layer():
    graph = dgcn.distribute(CASE.build().as_pyg(), alone())
    heads = {
        replace(BASE, model="sage"): lambda model, hidden: model.convs[-1](hidden, graph),
        BASE: lambda model, hidden: model.convs[-1](hidden, graph),
        replace(BASE, residual=True): lambda model, hidden: model.lin_out(hidden),
        replace(BASE, model="gcn2"): lambda model, hidden: model.lin_out(hidden),
        replace(BASE, model="appnp"): lambda model, hidden: model.prop(model.mlp.lins[-1](hidden), graph),
    }
    for options, head in heads.items():
        model = build(options).eval()
        assert_matches(head(model, model.embed(graph.x, graph)), model(graph.x, graph), str(options))
    with pytest.raises(dgcn.UsageError, match="no hidden layer"):
        build(replace(BASE, layers=1)).embed(graph.x, graph)


def test_every_model_trains_in_bfloat16():
    data = CASE.build().as_pyg()
    exact, rough = (dgcn.distribute(data, alone(), dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    for options in OPTIONS:
        model = build(options)
        out = copy.deepcopy(model)(rough.x, rough)
        dgcn.loss(out, rough, rough.train_mask).backward()
        assert out.dtype == torch.bfloat16
        assert_matches(out.float(), model(exact.x, exact), str(options), 0.15)
