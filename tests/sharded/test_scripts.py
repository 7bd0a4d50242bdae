"""Lines that PyG's users write, which a rank's own rows would get wrong, against PyG in one process."""

import copy
import io
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
import torch_geometric.transforms as T
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import dropout_edge, negative_sampling

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.partition import GraphRequest, ensure_store, from_arrays
from dgcn.reducers import Aggregator, make_reducer, synchronise
from dgcn.sharded import part_of
from tests.reducers.support import case, on_ranks
from tests.sharded.support import CLASSES, VERTICES, WIDTH, assemblies, assert_equal, both, make_data
from tests.support.graphs import Case

TRAIN_INDEX = torch.tensor([40, 3, 17, 8, 3, 22])
PAIRS = torch.tensor([[0, 5, 9, 33], [7, 5, 40, 2]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(WIDTH, 8), pyg.SAGEConv(8, CLASSES)

    def encode(self, d):
        h = self.first(d.x, d.edge_index).relu()
        return h - h.mean(0)

    def forward(self, d):
        return self.second(self.encode(d), d.edge_index).log_softmax(1)


def masked_loss(model, d):
    return F.nll_loss(model(d)[d.train_mask], d.y[d.train_mask])


def accuracy(model, d):
    return (model(d).argmax(1)[d.val_mask] == d.y[d.val_mask]).sum() / d.val_mask.sum()


def trained(model, loss, steps=2):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    return losses, list(model.parameters())


def penalty(model):
    return 0.1 * sum(parameter.square().sum() for parameter in model.parameters())


def stopped_early(model, original, d):
    scores = []
    while len(scores) < 3 or (scores[-1] > scores[-3] and len(scores) < 9):
        trained(model, lambda: masked_loss(model, d), 1)
        scores.append(float(accuracy(model, d)))
    return scores


def with_a_head(model, original, d):
    head, pooled = nn.Linear(8, CLASSES), nn.Linear(8, 1)
    return trained(
        nn.ModuleList([model, head, pooled]),
        lambda: F.cross_entropy(head(h := model.encode(d)), d.y) + pooled(h.square().mean(0)).sum(),
    )


def trained_copy(model, original, d):
    twin = copy.deepcopy(model)
    return trained(twin, lambda: masked_loss(twin, d)), list(model.parameters())


def by_autograd_grad(model, original, d):
    gradients = torch.autograd.grad(masked_loss(model, d) + penalty(model), list(model.parameters()))
    assert all(type(gradient) is torch.Tensor for gradient in gradients)
    return gradients, [parameter.grad for parameter in model.parameters()]


def accumulated(model, original, d):
    for loss in (masked_loss(model, d), penalty(model), masked_loss(original, d)):
        loss.backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1), [parameter.grad for parameter in model.parameters()]


def on_pairs(model, original, d):
    def loss():
        z = model.encode(d)
        z = d.gather(z) if isinstance(d, dgcn.Graph) else z
        return F.softplus(-z[PAIRS].prod(0).sum(1)).mean()

    return trained(model, loss)


def with_a_penalty_on_the_gradient(model, original, d):
    x = d.x.clone().requires_grad_()
    layer = pyg.GATConv(WIDTH, 2)
    out = layer(x, d.edge_index)
    loss = out.tanh().sum() + F.cross_entropy(out[d.train_mask], d.y[d.train_mask] % 2)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    slope.square().sum().backward()
    return [parameter.grad for parameter in layer.parameters()]


LINES = {
    "a masked loss": lambda model, _, d: trained(model, lambda: masked_loss(model, d)),
    "an L2 term": lambda model, _, d: trained(model, lambda: masked_loss(model, d) + penalty(model)),
    "an auxiliary mean": lambda model, _, d: trained(model, lambda: masked_loss(model, d) + model(d).exp().mean()),
    "indices": lambda model, _, d: trained(model, lambda: F.nll_loss(model(d)[TRAIN_INDEX], d.y[TRAIN_INDEX])),
    "accuracy": lambda model, _, d: accuracy(model, d),
    "early stopping": stopped_early,
    "across rows": lambda model, _, d: [
        (h := model.encode(d)).softmax(0),
        pyg.global_mean_pool(h + 1, None),
        h.size(0),
    ],
    "a head outside the model": with_a_head,
    "a deepcopy": trained_copy,
    "autograd.grad": by_autograd_grad,
    "the original": lambda model, original, d: trained(original, lambda: masked_loss(original, d)),
    "several passes": accumulated,
    "gathered pairs": on_pairs,
    "second derivatives": with_a_penalty_on_the_gradient,
}


@on_ranks(3, mpi=True)
def test_users_lines_give_pygs_values_wrapped_or_not(world):
    data, graph = both(world)
    for name, line in LINES.items():
        results = []
        for d, wraps in ((data, False), (graph, False), (graph, True)):
            torch.manual_seed(0)
            original = Net()
            with assemblies() as warned:
                results.append(line(dgcn.wrap(original, graph.grid) if wraps else original, original, d))
            with case(name, wraps):
                assert_equal(results[-1], results[0], graph)
                assert not warned, warned


@on_ranks(2)
def test_second_derivatives_pass_dropout_and_are_refused_by_fused_layers(world):
    graph = both(world)[1]
    x = graph.x.clone().requires_grad_()
    dropped = F.dropout(x.relu(), 0.5)
    (slope,) = torch.autograd.grad(dropped.square().sum(), x, create_graph=True)
    assert_equal(torch.autograd.grad(slope.sum(), x)[0], 8.0 * (dropped != 0), graph)
    for out in (dgcn.nn.GCNConv(WIDTH, 2)(x, graph).sum(), dgcn.loss(x, graph)):
        with pytest.raises(dgcn.UsageError, match="no second derivatives"):
            torch.autograd.grad(out, x, create_graph=True)


@on_ranks(3)
def test_two_graphs_over_the_same_vertices_mix(world):
    (data, graph), (other, other_graph) = both(world), both(world, data=make_data(edges=60, seed=1))
    assert not torch.equal(part_of(graph.origins).local, part_of(other_graph.origins).local)
    layers = nn.ModuleList([pyg.GCNConv(WIDTH, WIDTH), pyg.SAGEConv(WIDTH, WIDTH)])

    def run(layers, first, second):
        loss = F.cross_entropy(layers[1](layers[0](first.x, second.edge_index), first.edge_index) + second.x, first.y)
        return torch.autograd.grad(loss, list(layers.parameters()))

    for model in (layers, dgcn.convert(layers, graph.grid)):
        assert_equal(run(model, graph, other_graph), run(layers, data, other), graph)


@on_ranks(3)
def test_the_first_manuals_calls_keep_their_results(world):
    data, graph = both(world)
    mask, model = data.train_mask, dgcn.wrap(original := pyg.GCN(WIDTH, 8, 2, CLASSES), graph.grid)
    out = original(data.x, data.edge_index, data.edge_weight)
    loss, pruned = F.cross_entropy(out[mask], data.y[mask]), model(graph.x, graph.prune(graph.train_mask))
    pairs = [
        (data.pos[graph.origins], data.pos),
        (torch.isin(graph.origins, TRAIN_INDEX), torch.isin(torch.arange(VERTICES), TRAIN_INDEX)),
        (graph.gather(model(graph.x, graph.adj_t)), out),
        (graph.gather(graph.x, to=1), data.x if world.rank == 1 else None),
        (pruned, out[mask]),
        (F.cross_entropy(pruned, graph.y[graph.train_mask]), loss),
        (dgcn.loss(pruned, graph, graph.train_mask), loss),
        (dgcn.nn.Objective(graph, graph.train_mask).loss_share(model(graph.x, graph)), loss),
        (dgcn.mean_loss(F.cross_entropy(pruned, graph.y[graph.train_mask], reduction="none"), graph), loss),
        (dgcn.score(pruned, graph, mask), (out.argmax(1) == data.y)[mask].double().mean().item()),
        ([len(graph.x), graph.num_vertices, graph.num_nodes, graph.num_edges], [VERTICES] * 3 + [data.num_edges]),
    ]
    for index, (actual, expected) in enumerate(pairs):
        assert_equal(actual, expected, graph, f"pair {index}")
    assert part_of(pruned).rows is part_of(graph.y[graph.train_mask]).rows
    assert graph.grid.world_size == 3
    with pytest.raises(dgcn.UsageError, match="delete the division"):
        penalty(model) / graph.grid.size


@on_ranks(2)
def test_a_reducer_on_a_converted_model_counts_each_gradient_once(world):
    data, graph = both(world)
    for way in ("synchronise", "Aggregator", "topk:k=999"):
        model = dgcn.convert(original := Net(), graph.grid)
        expected = torch.autograd.grad(masked_loss(original, data) + penalty(original), list(original.parameters()))
        if way == "Aggregator":
            aggregator = Aggregator(model, make_reducer("dense", graph.grid))
            aggregator.begin()
        else:
            synchronise(model, graph.grid, way.replace("synchronise", "dense"))
        (masked_loss(model, graph) + penalty(model)).backward()
        assert way != "Aggregator" or aggregator.apply(aggregator.finish())
        assert_equal([parameter.grad for parameter in model.parameters()], expected, graph, way)


@on_ranks(2)
def test_the_gradients_of_generic_layers_are_compressed_too(world):
    graph, sent = both(world)[1], {}
    for reducer in ("dense", "topk:k=2"):
        model = dgcn.wrap(pyg.GATConv(WIDTH, 200, aggr="mean"), graph.grid, reducer)
        before = world.traffic.sent["gradients"]
        (model(graph.x, graph.edge_index).square().mean() + penalty(model)).backward()
        sent[reducer] = world.traffic.sent["gradients"] - before
    assert sent["topk:k=2"] < sent["dense"] / 2 <= 2.1 * sum(parameter.numel() for parameter in model.parameters())


@on_ranks(2)
def test_a_parameter_that_backward_reaches_without_a_gradient_keeps_none(world):
    graph = both(world)[1]
    original = dgcn.nn.GCN(WIDTH, 4, 4, CLASSES, recompute=True)
    original.spare = nn.Parameter(torch.ones(2))  # a recomputed segment returns None for it
    expected = torch.autograd.grad(dgcn.loss(original(graph.x, graph), graph), list(original.convs.parameters()))
    model = dgcn.wrap(original, graph.grid)
    dgcn.loss(model(graph.x, graph), graph).backward()
    assert model.spare.grad is None
    assert_equal([parameter.grad for parameter in model.convs.parameters()], expected, graph)


class WithRows(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.table = nn.Parameter(place(torch.randn(VERTICES, WIDTH)))
        self.plain, self.conv = nn.Embedding(VERTICES, WIDTH), pyg.GCNConv(WIDTH, CLASSES)
        self.register_buffer("history", place(torch.randn(VERTICES, CLASSES)))

    def forward(self, d):
        out = self.conv(self.table + self.plain.weight + self.plain(d.y), d.edge_index) + self.history
        self.history.lerp_(out.detach(), 0.5)
        return out


@on_ranks(1, 3)
def test_parameters_and_buffers_may_have_a_row_for_each_vertex(world):
    data, graph = both(world)
    results = []
    for d, place, wraps in ((data, torch.clone, False), (graph, graph.shard, False), (graph, graph.shard, True)):
        torch.manual_seed(0)
        model = dgcn.wrap(WithRows(place), graph.grid) if wraps else WithRows(place).to(torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(d), d.y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        with assemblies():
            torch.save(model.state_dict(), file := io.BytesIO())
        results.append(torch.load(io.BytesIO(file.getvalue())))
        assert_equal(results[-1], results[0], graph)
        model.load_state_dict({name: 2 * tensor for name, tensor in results[0].items()})
        assert_equal(copy.deepcopy(model).table, 2 * results[0]["table"], graph)
    held = part_of(model.table).local, part_of(optimizer.state[model.table]["exp_avg"]).local
    assert all(len(rows) <= VERTICES // world.size + 1 for rows in held)


@on_ranks(1, 2)
def test_values_leave_and_return_as_in_one_process(world):
    data, graph = both(world)
    with assemblies() as warned:
        for _ in range(2):
            assert (graph.y.tolist(), repr(graph.x), f"{graph.y}") == (data.y.tolist(), repr(data.x), f"{data.y}")
    assert [text.split()[0] for text in warned] == ["tolist", "printing"] and __file__ in warned[0]
    assert (graph.x[3, 1].item(), f"{graph.x[3, 1]:.2f}", repr(graph)) == (
        data.x[3, 1].item(),
        f"{data.x[3, 1]:.2f}",
        repr(data),
    )
    with assemblies():
        assert np.array_equal(np.asarray(graph.edge_index), data.edge_index.numpy())
        with pytest.raises(RuntimeError, match="requires grad"):
            graph.x.clone().requires_grad_().numpy()
        torch.save(graph, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is Data and b"dgcn" not in file.getvalue() and type(loaded.x) is torch.Tensor
    assert_equal(loaded.to_dict(), data.to_dict(), graph)
    assert_equal(T.NormalizeFeatures()(graph.clone().to("cpu")).to_dict(), T.NormalizeFeatures()(data).to_dict(), graph)


def through_numpy(d):
    array = d.x.detach()[:, 1].numpy()
    array[3] = 9
    d.x[5] += 1
    array[:] += array[5]


WRITES = [
    lambda d: d.x.data.mul_(2),
    lambda d: d.x.numpy().__iadd__(1),
    through_numpy,
    lambda d: d.x[7].neg_(),
    lambda d: setattr(d.x, "data", torch.arange(VERTICES * WIDTH).view(VERTICES, WIDTH).sin()),
    lambda d: setattr(d, "x", d.x.cos()),
    lambda d: d.edge_weight.data.sqrt_(),
    lambda d: d.edge_index.numpy().__setitem__((0, 0), 0),
]


@on_ranks(1, 2)
def test_the_cached_first_product_follows_every_write(world):
    data, graph = both(world)
    model = dgcn.wrap(layer := pyg.GCNConv(WIDTH, 3), graph.grid)
    model(graph.x, graph)
    before = world.traffic.sent["activations"]
    model(graph.x, graph)
    assert world.traffic.sent["activations"] == before
    for index, write in enumerate(WRITES):
        with assemblies():
            write(data), write(graph)
        outs = model(graph.x, graph.edge_index, graph.edge_weight), layer(data.x, data.edge_index, data.edge_weight)
        assert_equal(*outs, graph, f"write {index}")


def drawn(world):
    torch.manual_seed(world.rank), np.random.seed(world.rank), random.seed(world.rank)
    early = nn.Linear(WIDTH, 2)
    graph = both(world)[1]
    layer = pyg.GATConv(WIDTH, 3, 2, dropout=0.5)
    with assemblies():
        negative = negative_sampling(graph.edge_index, VERTICES)
    values = {
        "plain": torch.tensor([torch.rand(()), np.random.rand(), random.random()]),
        "early": early(graph.x),
        "attention": layer(graph.x, dropout_edge(graph.edge_index)[0]),
        "negative": negative,
        "dropout": F.dropout(torch.ones_like(graph.x).repeat(1, 50)[graph.train_mask], 0.25),
        "normal": torch.randn_like(graph.x.repeat(1, 50)),
        "uniform": graph.edge_attr.repeat(1, 50).uniform_(2, 3),
    }
    return {name: graph.gather(value.detach()) for name, value in values.items()}


def test_draws_are_the_same_on_every_rank_and_grid(ranks):
    (alone,), several = ranks.run(1, drawn), ranks.run(4, drawn)
    for values in several:
        torch.testing.assert_close(values, alone)
    moments = [value.item() for name in ("dropout", "normal", "uniform") for value in torch.std_mean(alone[name])]
    assert moments == pytest.approx([3**-0.5, 1, 1, 0, 12**-0.5, 2.5], abs=0.03)


@on_ranks(2)
def test_a_seed_that_is_set_after_distribute_decides_the_dropout(world):
    masks = []
    for before, after in ((1, 3), (2, 3), (2, 4)):
        torch.manual_seed(before)
        graph = both(world)[1]
        for _ in range(before):
            F.dropout(graph.x)
        torch.manual_seed(after)
        masks.append(graph.gather(F.dropout(graph.x)))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[1], masks[2])


@on_ranks(2)
def test_a_store_needs_no_pyg(world):
    with mock.patch("dgcn.graph.stored.find_spec", return_value=None):
        graph = dgcn.distribute(Case().source(), dgcn.Grid(world))
    assert not isinstance(graph, Data) and graph.num_nodes == Case().vertices
    layer, data = dgcn.nn.GCNConv(graph.num_features, graph.num_classes), Case().build().as_pyg()
    theirs = pyg.GCNConv(data.num_features, Case().classes)
    layer.load_state_dict(theirs.state_dict())
    assert_equal(layer(copy.copy(graph).x, graph), theirs(data.x, data.edge_index), graph)


@on_ranks(2)
def test_an_operand_too_large_to_assemble_is_an_error_that_names_the_line(world):
    graph = both(world, assemble_limit=500)[1]
    with pytest.raises(dgcn.UsageError, match=r"sort at .*test_scripts.py:\d+ .* \[41, 6\] is too large"):
        graph.x.sort(0)
    assert graph.gather(graph.x).shape == (VERTICES, WIDTH)
    with pytest.raises(dgcn.UsageError, match="no memory to point to"):
        graph.x.data_ptr()
    for stray in (lambda: graph.x[graph.edge_index[0] + 1], lambda: graph.x[[41]], lambda: torch.ones(2)[graph.y]):
        with pytest.raises(IndexError, match="out of bounds"):
            stray()
    table = nn.Parameter(torch.ones(VERTICES, WIDTH))
    with pytest.raises(dgcn.UsageError, match=r"parameter.data.copy_"):
        table.data = graph.x


def stored_edges(world, path):
    data = make_data()
    sources = [path, from_arrays(VERTICES, *data.edge_index.numpy(), features=data.x.numpy(), merge_duplicates=True)]
    sources.append(from_arrays(VERTICES, *data.edge_index.numpy(), data.edge_weight.numpy(), data.x.numpy()))
    results = []
    for source in sources:
        torch.manual_seed(0)
        graph = dgcn.distribute(source, dgcn.Grid(world))
        layer = pyg.GCNConv(graph.num_features, 2)
        fused = dgcn.convert(layer, graph.grid)(graph.x, graph.edge_index, graph.edge_weight)
        assert callable(graph.edge_index.cell._part), "a fused layer has listed the edges"
        assert_equal(layer(graph.x, graph.edge_index, graph.edge_weight), fused, graph)
        assert len(part_of(graph.edge_index).local[0]) < graph.num_edges / world.size * 1.5
        results.append([graph.gather(graph.edge_index), graph.gather(fused.detach())])
    expected = layer(data.x, data.edge_index, data.edge_weight)
    assert_equal(fused, expected, graph)
    assert sorted(results[1][0].t().tolist()) == sorted(data.edge_index.t().tolist())
    return results


def test_a_store_lists_the_same_edges_on_every_grid_and_only_when_asked(ranks):
    path = ensure_store(GraphRequest(graph="synthetic")).path
    torch.testing.assert_close(ranks.run(4, stored_edges, "synthetic")[0], stored_edges(LocalCommunicator(), path))


@on_ranks(4)
def test_no_value_of_an_edge_crosses_the_wire(world):
    """Eight times the edges among the same vertices cost no more bytes, once all rows are wanted everywhere."""
    sent = []
    for repeats in (1, 8):
        data = make_data(edges=1200)
        data = Data(data.x, data.edge_index.repeat(1, repeats), edge_attr=data.edge_attr.repeat(repeats, 1))
        graph = both(world, "2x2", data)[1]
        layers = pyg.GATConv(WIDTH, 3, 2, dropout=0.1, edge_dim=2), pyg.GCNConv(WIDTH, 3)
        before = world.traffic.total - world.traffic.sent["control"]
        out = layers[0](graph.x, graph.edge_index, graph.edge_attr) + layers[1](graph.x, graph.edge_index)[:, :1]
        out.sum().backward()
        sent.append(world.traffic.total - world.traffic.sent["control"] - before)
    assert sent[0] == sent[1] > 0
