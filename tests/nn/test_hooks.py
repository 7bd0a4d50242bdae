"""Fusing must never skip a module's hooks."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

import dgcn
from tests.nn.support import agreed, alone, assert_same, observe, randomised
from tests.support.graphs import Case

CASE = Case()
SIZES = CASE.features, 8, 3, CASE.classes
MODELS = {
    "gcn": lambda: dgcn.nn.GCN(*SIZES, 0.5),
    "residual": lambda: dgcn.nn.GCN(*SIZES, 0.5, norm="layer", residual=True),
    "sage": lambda: dgcn.nn.GraphSAGE(*SIZES, 0.5, project=True),
    "plain sage": lambda: dgcn.nn.GraphSAGE(*SIZES, 0.5),
    "residual sage": lambda: dgcn.nn.GraphSAGE(*SIZES, 0.5, norm="batch", residual=True),
    "gin": lambda: dgcn.nn.GIN(*SIZES, 0.5),
    "appnp": lambda: dgcn.nn.APPNPNet(*SIZES, 0.5),
    "gcn2": lambda: dgcn.nn.GCNII(*SIZES, 0.5),
}


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("name", MODELS)
def test_a_hook_on_any_module_fires_once_and_changes_nothing(name, kind):
    graph, model = dgcn.distribute(CASE.source(), alone()), randomised(MODELS[name]())
    training, calls, state = graph.prune(graph.train_mask), [], copy.deepcopy(model.state_dict())

    def step():
        graph.begin_epoch(1)
        model.load_state_dict(state)
        return observe(model, lambda x: model(x, training), graph.x, graph.origins[graph.train_mask])

    expected = step()
    for path, module in model.named_modules():
        if not isinstance(module, torch.nn.ModuleList):
            with getattr(module, f"register_{kind}")(lambda module, *_: calls.append(module)):
                assert_same(step(), expected, path)
            assert calls == [module], path
            calls.clear()


def hooked(model):
    """Hooks that do not commute with the aggregation, so they must run exactly where PyG runs them."""
    model.convs[0].register_forward_hook(lambda module, inputs, out: out.tanh() - 0.2)
    for path, module in model.convs[1].named_children():
        if path.startswith("lin"):
            module.register_forward_hook(lambda module, inputs, out: out.sin())
    return model


def pyg_model(name):
    torch.manual_seed(0)
    return randomised(getattr(pyg, name)(*SIZES))


def hooked_after_conversion(world, name):
    grid = dgcn.Grid(world, "2x2")
    graph, model = dgcn.distribute(CASE.build().as_pyg(), grid), dgcn.convert(pyg_model(name), grid)
    assert type(model) is getattr(dgcn.nn, name)
    hooked(model)
    return [observe(model, lambda x: model(x, graph), graph.x, graph.origins)]


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def test_hooks_that_change_outputs_give_pygs_result(ranks, name):
    whole, model = CASE.build(), hooked(pyg_model(name))
    expected = observe(model, lambda x: model(x, whole.edge_index), whole.x, torch.arange(CASE.vertices))
    assert_same(*agreed(ranks.run(4, hooked_after_conversion, name)), expected, name)
