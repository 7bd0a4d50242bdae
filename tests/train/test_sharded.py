"""Per-vertex parameters in scripts and in the trainer, held against one process with PyG and torch's Embedding."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.config.updates import UpdateOptions
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.graph import LocalGraph
from dgcn.nn import VertexEmbedding
from dgcn.nn.models import Network
from dgcn.reducers import Aggregator, Header, make_reducer, register_ddp_hook, synchronise
from dgcn.runs import assembly, tensor_file
from dgcn.runs.tensor_file import LazyTensor
from dgcn.train import stationary
from dgcn.train.updates import Updater
from tests.reducers.support import assert_close, case, default_group, on_ranks
from tests.support.commands import read_losses
from tests.support.graphs import Case
from tests.support.runs import (
    attempt_here,
    checkpoint_files,
    common_ending,
    crash,
    learned,
    limit_files,
    save_store,
    saved_epochs,
)

USUAL, TINY = Case(), Case(vertices=3, edges=5, train_share=1, seed=1)
"""On four ranks, the second leaves a slice empty."""
TABLE = "embedding.weight"
CHUNK_BYTES = 7 * 4 * USUAL.features
ADAM = {"lr": 0.01, "weight_decay": 0.05}
SGD = {"lr": 0.1, "weight_decay": 0.05, "momentum": 0.9}


class Embedded(torch.nn.Module):
    """Adds a learned vector to each vertex's features."""

    def __init__(self, embedding, body, dropout=0.0):
        super().__init__()
        self.embedding, self.body, self.dropout = embedding, body, torch.nn.Dropout(dropout)

    def forward(self, x, edge_index):
        sharded = isinstance(self.embedding, VertexEmbedding)
        return self.body(x + self.dropout(self.embedding() if sharded else self.embedding.weight), edge_index)


def whole_table(graph_case):
    graph = dgcn.distribute(graph_case.source(), dgcn.Grid(LocalCommunicator()))
    return graph.gather(VertexEmbedding(graph, graph_case.features, seed=3).weight)


def pyg_body():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pyg.GCN(USUAL.features, 8, 2, USUAL.classes)


def oracle(graph_case):
    return Embedded(torch.nn.Embedding.from_pretrained(whole_table(graph_case), freeze=False), pyg_body())


def train_oracle(model, graph_case, optimizer, steps):
    data, losses = graph_case.build().as_pyg(), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sharded_model(world, graph_case=USUAL, shape=None, dropout=0.0):
    graph = dgcn.distribute(graph_case.source(), dgcn.Grid(world, shape), seed=0)
    return graph, Embedded(VertexEmbedding(graph, graph_case.features, seed=3), pyg_body(), dropout)


def whole_weights(model, graph):
    return model.state_dict() | {TABLE: graph.gather(model.embedding.weight)}


@on_ranks(1, 3)
def test_initial_values_are_normal_and_follow_the_seed_and_the_vertex_alone(world):
    graph, model = sharded_model(world)
    assert torch.equal(graph.gather(model.embedding()), whole_table(USUAL))
    unordered = Case(order="random", seed=1)
    assert torch.equal(whole_table(unordered), whole_table(USUAL))

    values = graph.gather(VertexEmbedding(graph, 2000, std=0.5, seed=-1).weight).detach()
    assert (values.mean(), values.std()) == pytest.approx((0, 0.5), abs=0.01)
    assert (values.abs() < 0.5).float().mean() == pytest.approx(0.683, abs=0.01)

    def drawn(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return [graph.gather(VertexEmbedding(graph, 4).weight) for _ in range(2)]

    (first, second), (again, _) = drawn(0), drawn(world.rank)
    assert torch.equal(first, again) and not torch.equal(first, second)


@on_ranks(1, 4)
def test_a_wrapped_copy_trains_as_pyg_does(world):
    lossless = [(torch.optim.Adam, ADAM, "dense"), (torch.optim.Adam, ADAM, "topk:k=999")]
    lossless += [(torch.optim.SGD, SGD, "true-topk:k=999,accumulate_error=off")]
    for graph_case in (USUAL, TINY):
        graph, first = sharded_model(world, graph_case)
        for kind, options, reducer in lossless:
            model, alone = copy.deepcopy(first).double().float(), oracle(graph_case)
            optimizer = kind([{"params": part.parameters()} for part in (model.embedding, model.body)], **options)
            model = dgcn.wrap(model, graph.grid, reducer, optimizer=optimizer)
            for _ in range(3):
                optimizer.zero_grad()
                dgcn.loss(model(graph.x, graph.edge_index), graph, graph.train_mask).backward()
                optimizer.step()
            train_oracle(alone, graph_case, kind(alone.parameters(), **options), 3)
            with case(graph_case, reducer):
                assert_close(graph.gather(model.embedding.weight.grad), alone.embedding.weight.grad)
                assert_close(whole_weights(model, graph), alone.state_dict())


@on_ranks(3)
def test_dropout_on_a_table_is_the_same_on_every_grid(world):
    outputs = []
    for group in (world, LocalCommunicator()):
        graph, model = sharded_model(group, dropout=0.5)
        outputs.append(graph.gather(dgcn.wrap(model, graph.grid)(graph.x, graph.edge_index)))
    assert_close(*outputs)


@on_ranks(1, 3)
def test_a_table_is_updated_once_in_each_step_whenever_the_sums_come(world):
    """With constant gradients of 1 and a rate of 1, the distance moved counts the updates."""
    graph = LocalGraph(dgcn.Grid(world), USUAL.source())
    for with_replica in (True, False):
        for options in ({}, {"double_buffer": True}, {"reducer": "true-topk:k=999", "aggregate_every": 2}):
            embedding, replicas = VertexEmbedding(graph, 2, std=0), torch.nn.ParameterList([torch.zeros(2, 2)])
            model = torch.nn.ModuleList([embedding, replicas] if with_replica else [embedding])
            updater = Updater(model, world, UpdateOptions(optimizer="sgd", lr=1, weight_decay=0, **options), 0)
            with case(with_replica, options):
                for step in range(3):
                    loss = updater.step(embedding().sum() + replicas[0].sum() * with_replica / world.size)
                    assert with_replica or loss == -step * 2 * USUAL.vertices
                    assert (embedding.weight == -1 - step).all()
                updater.drain()
                assert (embedding.weight == -3).all()
                assert_close(replicas[0].data, torch.full((2, 2), -3.0 * with_replica))
                assert updater.statistics()["gradient_bytes"] <= 3 * 16 * with_replica


@on_ranks(2)
def test_a_table_steps_on_all_ranks_or_on_none(world):
    embedding = VertexEmbedding(LocalGraph(dgcn.Grid(world), USUAL.source()), 2)
    aggregator = Aggregator(embedding, make_reducer("dense", world))
    for samples, due in ((0, False), (world.rank, True)):
        aggregator.begin(Header(samples=samples))
        if samples:
            embedding().sum().backward()
        assert aggregator.apply(aggregator.finish()) == due
    assert (embedding.weight.grad == world.rank).all()


@on_ranks(1)
def test_what_would_treat_a_table_as_a_replica_is_refused(world):
    graph, model = sharded_model(world)
    with pytest.raises(UsageError, match="a parameter group of their own"):
        synchronise(model, world, "topk", optimizer=torch.optim.Adam(model.parameters(), **ADAM))
    with pytest.raises(UsageError, match="leave out average="):
        synchronise(model, world, average=True)
    with pytest.raises(UsageError, match="counted too late"):
        Aggregator(model, make_reducer("dense", world), double_buffer=True).begin(Header(samples=1))
    model.embedding = VertexEmbedding(LocalGraph(graph.grid, USUAL.source()), USUAL.features)
    with default_group(world), pytest.raises(UsageError, match=r"embedding\.weight.*use dgcn\.wrap"):
        register_ddp_hook(torch.nn.parallel.DistributedDataParallel(model))
    with pytest.raises(UsageError, match="width of at least 1"):
        VertexEmbedding(graph, 0)
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(UsageError, match="weight was replaced"):
        model.embedding()


@on_ranks(3)
def test_a_saved_table_that_is_too_long_or_cannot_be_read_stops_every_rank(world):
    def unreadable(start, stop):
        if stop:
            raise OSError("the disk has failed")
        return torch.empty(0, 5)

    model = Embedded(VertexEmbedding(LocalGraph(dgcn.Grid(world), USUAL.source()), USUAL.features), pyg_body())
    for saved, kind, symptom in (
        (LazyTensor.of(torch.zeros(62, 5)), DataError, r"saved as \[62, 5\], but is \[61, 5\] here"),
        (LazyTensor(torch.Size([61, 5]), torch.float32, unreadable), DgcnError, "the disk has failed"),
    ):
        with pytest.raises(kind, match=symptom):
            assembly.distributed(world, model, {} if world.rank else {f"best/{TABLE}": saved})


def _train_embedded(world, argv, after):
    """The trainer, with a table in its model. No rank may get more than a chunk of it at once."""
    exchange = assembly.exchange

    def network_on(graph, *_):
        model = Embedded(VertexEmbedding(graph, USUAL.features, seed=3), dgcn.convert(pyg_body(), graph.grid))
        return Network(model, graph)

    def bounded(*args, **options):
        arrived, counts = exchange(*args, **options)
        assert arrived.nbytes <= CHUNK_BYTES
        return arrived, counts

    with (
        mock.patch.multiple(stationary, network_on=network_on, keeps_features=lambda _: True),
        mock.patch.object(tensor_file, "CHUNK_BYTES", CHUNK_BYTES),
        mock.patch.object(assembly, "exchange", bounded),
    ):
        return attempt_here(world, argv, after)


def train(ranks, shape, store, run, *flags, after=None):
    argv = ["--graph", store, "--grid", shape, "--out", run, "--epochs", 6, "--checkpoint-every", 2, "--resume", *flags]
    size = math.prod(map(int, shape.split("x")))
    return common_ending(ranks.run(size, _train_embedded, list(map(str, argv)), after or {}))


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    return {each: save_store(each.build().as_pyg(), folder / str(each.vertices)) for each in (USUAL, TINY)}


@pytest.mark.parametrize(
    ("graph_case", "optimizer", "reducer"),
    [(USUAL, "adam", "dense"), (TINY, "adam", "topk:k=999"), (USUAL, "sgd", "true-topk:k=999,accumulate_error=off")],
)
def test_a_run_resumes_on_another_grid_along_pygs_curve(ranks, stores, tmp_path, graph_case, optimizer, reducer):
    kind, options = (torch.optim.Adam, ADAM) if optimizer == "adam" else (torch.optim.SGD, SGD)
    flags = ["--optimizer", optimizer, "--reducer", reducer, "--eval-every", 0]
    flags += [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert train(ranks, "2x2", stores[graph_case], tmp_path, *flags, after={3: crash}).error == "crash"
    assert "after epoch 2" in train(ranks, "1x3", stores[graph_case], tmp_path, *flags).output

    alone = oracle(graph_case)
    reference = kind(alone.parameters(), **options)
    assert read_losses(tmp_path) == pytest.approx(train_oracle(alone, graph_case, reference, 6), abs=1e-5)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(alone.state_dict()))
    saved = load_file(checkpoint_files(tmp_path)[-1])
    for key, value in reference.state[alone.embedding.weight].items():
        torch.testing.assert_close(saved[f"updater/{optimizer}/{key}/{TABLE}"], value, rtol=1e-3, atol=1e-8)


LOSSY = ["--reducer", "sketch:k=4", "--aggregate-every", 3, "--double-buffer", "--lr", 0.05]


@pytest.fixture(scope="module")
def unbroken(ranks, stores, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert train(ranks, "2x2", stores[USUAL], run, *LOSSY).error is None
    return run


def spoil_the_last_ranks_rows(key, world, state):
    table = state.model.embedding.weight
    if world.rank == world.size - 1:
        (table.data if key is None else state.updater.optimizer.state[table][key])[0, 0] = math.inf


@pytest.mark.parametrize(
    ("mishap", "symptom"),
    [
        (crash, "crash"),
        (partial(spoil_the_last_ranks_rows, "exp_avg_sq"), "the optimiser's state is not finite after epoch 6"),
        (partial(limit_files, 9000), "epoch-000000006.safetensors: File too large"),
    ],
)
def test_a_stopped_run_resumes_bitwise(ranks, stores, unbroken, tmp_path, mishap, symptom):
    assert symptom in train(ranks, "2x2", stores[USUAL], tmp_path, *LOSSY, after={5: mishap}).error
    assert saved_epochs(tmp_path) == [2, 4]
    assert train(ranks, "2x2", stores[USUAL], tmp_path, *LOSSY).error is None
    assert learned(tmp_path) == learned(unbroken)
    assert checkpoint_files(tmp_path)[-1].read_bytes() == checkpoint_files(unbroken)[-1].read_bytes()


def test_rows_that_are_not_finite_on_one_rank_never_reach_the_model_file(ranks, stores, tmp_path):
    after = {6: partial(spoil_the_last_ranks_rows, None)}
    error = train(ranks, "1x3", stores[USUAL], tmp_path, "--eval-every", 0, after=after).error
    assert "the weights are not finite after epoch 6" in error
    assert not (tmp_path / "model.safetensors").exists()


def test_a_new_run_starts_from_the_best_table_on_another_grid(ranks, stores, unbroken, tmp_path):
    assert train(ranks, "1x3", stores[USUAL], tmp_path, "--epochs", 0, "--init-from", unbroken).error is None
    assert_close(load_file(tmp_path / "model.safetensors"), load_file(unbroken / "model.safetensors"), 0)


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda table: table[1:], "embedding.weight is [60, 5] there and [61, 5] here"),
        (lambda table: table.index_fill(0, torch.tensor(60), math.nan), "embedding.weight is not finite"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(ranks, stores, tmp_path, change, symptom):
    weights, file = oracle(USUAL).state_dict(), tmp_path / "weights.safetensors"
    save_file(weights | {TABLE: change(weights[TABLE])}, file)
    assert symptom in train(ranks, "1x3", stores[USUAL], tmp_path / "run", "--init-from", file).error
