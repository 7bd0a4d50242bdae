import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import dropout_edge, to_undirected

import dgcn
from tests.nn.support import agreed, alone, assert_same, observe, randomised
from tests.reducers.support import on_ranks
from tests.sharded.support import assert_equal, both
from tests.support.graphs import Case, assert_matches

CASE = Case(weighted=True, seed=2)
TINY = Case(vertices=5, edges=9, seed=1)


class Net(nn.Module):
    """As people write them: three kinds of norm, residuals, functional calls, and a `Data` for an argument."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = pyg.GCNConv(5, 8)
        self.sage = pyg.SAGEConv(8, 8)
        self.gin = pyg.GINConv(pyg.MLP([8, 6, 8], dropout=dropout), train_eps=True)
        self.norms = nn.ModuleList([nn.BatchNorm1d(8, momentum=None), pyg.BatchNorm(8), pyg.LayerNorm(8)])
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 3), nn.ReLU(inplace=True), nn.Linear(3, 3))
        self.rate = dropout

    def forward(self, data, x=None):
        x = self.first(data.x if x is None else x, data.edge_index, data.edge_weight)
        x = functional.dropout(functional.relu(self.norms[0](x)), self.rate, self.training)
        x = x + self.norms[1](self.sage(x, data.edge_index)).relu()
        x = x + self.norms[2](self.gin(x, data.edge_index))
        return self.head(x).log_softmax(1)


MODELS = {
    "hand-written": Net,
    "plain GCN": lambda: pyg.GCN(5, 8, 3, 3),
    "plain GraphSAGE": lambda: pyg.GraphSAGE(5, 8, 2, 3),
    "GIN": lambda: pyg.GIN(5, 8, 2, 3, norm="batch_norm", act="elu", jk="cat"),
    "Sequential": lambda: pyg.Sequential(
        "x, edge_index", [(pyg.GraphConv(5, 4), "x, edge_index -> x"), nn.BatchNorm1d(4, affine=False)]
    ),
}


def caller(model, graph):
    return lambda x: model(graph, x) if isinstance(model, Net) else model(x, getattr(graph, "edge_index", graph))


def observe_converted(world, shape, case, states):
    grid = dgcn.Grid(world, shape)
    graph = dgcn.distribute(case.build().as_pyg(), grid)
    unweighted, results = copy.copy(graph), []
    unweighted.edge_weight = None
    for name, state in states.items():
        pruned = (graph if name == "hand-written" else unweighted).prune(graph.train_mask)
        model = dgcn.convert(MODELS[name](), grid)
        model.load_state_dict(state)
        for training in (True, False):
            x = graph.x.clone().requires_grad_()
            results.append(observe(model.train(training), caller(model, graph), x, graph.origins))
        results.append(observe(model, caller(model, pruned), graph.x, graph.origins[graph.train_mask]))
    return results


@pytest.mark.parametrize(("size", "shape", "case"), [(1, "1x1", CASE), (6, "2x3", CASE), (6, "2x3", TINY)])
def test_converted_models_equal_pyg_on_a_directed_graph(ranks, size, shape, case):
    torch.manual_seed(0)
    data = case.build().as_pyg()
    models = {name: randomised(make()) for name, make in MODELS.items()}
    states = {name: model.state_dict() for name, model in models.items()}
    results = iter(agreed(ranks.run(size, observe_converted, shape, case, states)))
    vertices = torch.arange(case.vertices)
    for name, model in models.items():
        call = caller(model, data)
        for training in (True, False):
            expected = observe(model.train(training), call, data.x.clone().requires_grad_(), vertices)
            assert_same(next(results), expected, f"{name}, training={training}", 1e-4)
        expected = observe(model, lambda x, call=call: call(x)[data.train_mask], data.x, vertices[data.train_mask])
        assert_same(next(results), expected, f"{name}, pruned", 1e-4)


def fit(model, loss, steps=5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def train_wrapped(world, shape, dropout):
    grid = dgcn.Grid(world, shape)
    torch.manual_seed(world.rank)
    graph = dgcn.distribute(CASE.build().as_pyg(), grid)
    original = Net(dropout)
    model = dgcn.wrap(original, grid)
    losses = fit(model, lambda: dgcn.loss(model(graph), graph, graph.train_mask))
    return losses, original.state_dict(), graph.gather(copy.deepcopy(model).eval()(graph))


def test_training_the_twin_trains_the_original_as_pyg_would(ranks):
    data = CASE.build().as_pyg()
    torch.manual_seed(0)
    model = Net()
    expected = fit(model, lambda: functional.nll_loss(model(data)[data.train_mask], data.y[data.train_mask]))
    for losses, state, out in ranks.run(6, train_wrapped, "2x3", 0.0):
        assert_matches(losses, expected, "losses", 1e-4)
        assert_matches(out, model.eval()(data), "output", 1e-4)
        loaded = Net().eval()
        loaded.load_state_dict(state)
        assert_matches(loaded(data), out, "plain PyG with the trained weights", 1e-4)


def test_dropout_is_the_same_on_every_grid(ranks):
    (without, _, _), (single, _, _) = (ranks.run(1, train_wrapped, "1x1", rate)[0] for rate in (0.0, 0.5))
    assert (single - without).abs().min() > 1e-4
    assert_matches(ranks.run(6, train_wrapped, "2x3", 0.5)[0][0], single, "losses", 1e-4)


def test_a_plain_gcn_becomes_the_fused_one_and_drops_the_same_elements():
    grid, original = alone(), pyg.GCN(5, 8, 3, 3, dropout=0.5)
    fused = dgcn.convert(original, grid)
    seen = []
    original.convs[0].register_forward_hook(lambda *_: seen.append(True))
    hooked = dgcn.convert(dgcn.convert(original, grid), grid)
    assert type(fused) is dgcn.nn.GCN and type(hooked) is pyg.GCN
    graphs = [dgcn.distribute(CASE.build().as_pyg(), grid, seed=3) for _ in range(2)]
    assert_matches(
        *(one.gather(model(one.x, one)) for model, one in zip((fused, hooked), graphs, strict=True)), "outputs"
    )
    assert seen == [True]


class Custom(pyg.GCNConv):
    def message(self, x_j, edge_weight):
        return x_j.sin()


def hooked_messages():
    layer = pyg.GCNConv(5, 3)
    layer.register_message_forward_hook(lambda layer, inputs, messages: messages.sin())
    return layer


def cached_on(first, second):
    return lambda layer, d: layer(d.x, d.edge_index[:, first]) + layer(d.x.cos(), d.edge_index[:, second])


def changed_in_place(layer, d):
    d.edge_index[0, 0] += 1
    return layer(d.x, d.edge_index)


def usual(layer, d):
    return layer(d.x, d.edge_index)


LEFT_TO_PYG = [
    (lambda: pyg.SAGEConv(5, 3, aggr="std"), usual),
    (lambda: pyg.GCNConv(5, 3, flow="target_to_source"), usual),
    (lambda: pyg.GraphConv(-1, 3), usual),
    (lambda: Custom(5, 3), usual),
    (hooked_messages, usual),
    (lambda: pyg.DirGNNConv(pyg.GATConv(5, 3)), usual),
    (lambda: pyg.DeepGCNLayer(pyg.GCNConv(5, 5), pyg.GraphNorm(5), nn.Softmax(0), ckpt_grad=True), usual),
    (lambda: pyg.GCNConv(5, 3), lambda layer, d: layer(d.x, d.edge_index, d.edge_weight.sqrt())),
    (lambda: pyg.GCNConv(5, 3), lambda layer, d: layer(d.x, dropout_edge(d.edge_index)[0])),
    (lambda: pyg.GCNConv(5, 3).double(), lambda layer, d: layer(d.x.double(), d.edge_index)),
    (lambda: pyg.GCNConv(5, 3, cached=True), cached_on(slice(9), ...)),
    (lambda: pyg.GCNConv(5, 3, cached=True), lambda layer, d: usual(layer, d) + layer(d.x, d.edge_index[:, :9])),
    (lambda: pyg.SAGEConv(5, 3), lambda layer, d: layer((d.x, d.x.cos()), d.edge_index)),
    (lambda: pyg.ChebConv(5, 3, 3), lambda layer, d: layer(d.x, d.edge_index, lambda_max=torch.ones(2), batch=d.y % 2)),
    (lambda: pyg.GCN(5, 4, 2, 3), lambda model, d: model(d.x, to_undirected(d.edge_index))),
    (lambda: pyg.GCN(5, 4, 2, 3), lambda model, d: model(d.x, d.edge_index, edge_attr=None, batch=None)),
    (lambda: pyg.GCNConv(5, 3), changed_in_place),
]


@on_ranks(1, 2)
def test_what_cannot_be_fused_gives_pygs_result(world):
    data, graph = both(world, data=CASE.build().as_pyg())
    for index, (make, call) in enumerate(LEFT_TO_PYG):
        results = []
        for edges in (data, graph):
            torch.manual_seed(0)
            model = make() if edges is data else dgcn.wrap(make(), graph.grid)
            out = call(model, edges)
            out.square().sum().backward()
            results.append([out, [parameter.grad for parameter in model.parameters()]])
        assert_equal(results[1], results[0], graph, f"case {index}")


@on_ranks(2)
def test_a_converted_layer_resets_as_pygs_does(world):
    data, graph = both(world, data=CASE.build().as_pyg())
    results = []
    for edges, layer in (
        (data, pyg.SGConv(5, 3, cached=True)),
        (graph, dgcn.convert(pyg.SGConv(5, 3, cached=True), graph.grid)),
    ):
        layer(edges.x, edges.edge_index)
        torch.manual_seed(0)
        layer.reset_parameters()
        results.append(layer(edges.x.sin(), edges.edge_index))
    assert_equal(results[1], results[0], graph)


def test_a_converted_layer_answers_as_pygs_and_can_be_explained():
    data, results = CASE.build().as_pyg(), []
    graph = dgcn.distribute(data, alone())
    task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    for edges in (data, graph):
        torch.manual_seed(0)
        model = pyg.GCN(5, 4, 2, 3) if edges is data else dgcn.wrap(pyg.GCN(5, 4, 2, 3), graph.grid)
        assert isinstance(model, pyg.GCN) and isinstance(model.convs[0], pyg.GCNConv) and model.supports_edge_weight
        model.convs[0].add_self_loops = False
        explainer = Explainer(model, GNNExplainer(epochs=2), "model", task, edge_mask_type="object")
        results.append([explainer(edges.x, edges.edge_index).edge_mask, model(edges.x, edges.edge_index)])
    assert type(model) is dgcn.nn.GCN
    assert_equal(results[1], results[0], graph)


def test_torchscript_is_refused():
    with pytest.raises(dgcn.UsageError, match="TorchScript"):
        dgcn.wrap(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), alone())


def test_a_lazy_layer_that_has_run_is_converted():
    data, layer = CASE.build().as_pyg(), pyg.SAGEConv((-1, -1), 3)
    expected = layer(data.x, data.edge_index)
    graph = dgcn.distribute(data, alone())
    assert_matches(dgcn.convert(layer, graph.grid)(graph.x, graph), expected, "output")


class Checkpointed(nn.Module):
    """Linear in `x` and in each weight, so that each of their gradients must give back the output."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second = pyg.GCNConv(5, 4, bias=False), pyg.GCNConv(4, 4, bias=False)
        self.last = nn.Linear(4, 2, bias=False)
        self.reentrant = reentrant

    def block(self, x, edge_index):
        return self.second(functional.dropout(x.relu()), edge_index)

    def forward(self, x, edge_index):
        return self.last(checkpoint(self.block, self.first(x, edge_index), edge_index, use_reentrant=self.reentrant))


def run_checkpointed(world, reentrant):
    graph = dgcn.distribute(CASE.build().as_pyg(), dgcn.Grid(world))
    model = dgcn.wrap(Checkpointed(reentrant), graph.grid)
    loss = dgcn.mean_loss(model(graph.x, graph), graph)
    loss.backward()
    return loss.item(), [(weight * weight.grad).sum().item() for weight in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_replays_dropout(ranks, reentrant):
    for loss, from_gradients in ranks.run(2, run_checkpointed, reentrant):
        assert from_gradients == pytest.approx([loss] * 3, abs=1e-6)
    graph = dgcn.distribute(CASE.build().as_pyg(), alone())
    with pytest.raises(dgcn.UsageError, match="recompute=True"):
        checkpoint(dgcn.nn.GCN(5, 4, 2, dropout=0.5), graph.x.requires_grad_(), graph, use_reentrant=reentrant)
