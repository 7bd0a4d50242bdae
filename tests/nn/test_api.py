import copy
import io
import subprocess
import sys

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.nn.models import GCN

import dgcn
from dgcn.partition import GraphRequest, ensure_store
from tests.nn.support import alone
from tests.support.graphs import Case, assert_matches

EDGES = torch.tensor([[0, 1], [1, 2]])


def test_importing_the_package_imports_no_torch():
    code = "import sys, dgcn; dgcn.UsageError, dir(dgcn); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
    assert all(hasattr(dgcn, name) for name in dgcn.__all__)
    assert not hasattr(dgcn, "with_total")


def awkward_data(vertices):
    """Overlapping masks, two splits, and labels in a column, as OGB has them."""
    data = Case(vertices=vertices, edges=9).build().as_pyg()
    data.train_mask = torch.stack([data.train_mask, ~data.val_mask], 1)
    data.y, data.edge_index = data.y[:, None].int(), EdgeIndex(data.edge_index.contiguous())
    return data


def spread_and_gather(world, vertices):
    graph = dgcn.distribute(awkward_data(vertices), dgcn.Grid(world), split=1)
    gathered = {name: graph.gather(getattr(graph, name)) for name in ("x", "y", "train_mask", "test_mask")}
    return gathered, graph.gather(graph.origins, to=1)


@pytest.mark.parametrize("vertices", [3, 40])
def test_gather_restores_the_data(ranks, vertices):
    data = awkward_data(vertices)
    expected = {"x": data.x, "y": data.y, "train_mask": data.train_mask[:, 1], "test_mask": data.test_mask}
    for rank, (gathered, origins) in enumerate(ranks.run(4, spread_and_gather, vertices)):
        torch.testing.assert_close(gathered, expected, rtol=0, atol=0)
        assert origins.tolist() == list(range(vertices)) if rank == 1 else origins is None


def disagree(world, store):
    grid, data = dgcn.Grid(world), Case().build().as_pyg()
    graph = dgcn.distribute(store, grid)
    calls = [
        lambda: dgcn.distribute(Case(seed=world.rank).build().as_pyg(), grid),
        lambda: dgcn.distribute(data.update({"val_mask": data.val_mask.roll(world.rank)}), grid),
        lambda: dgcn.distribute(store / "missing" if world.rank else store, grid),
        lambda: dgcn.distribute(data.update({"val_mask": None, "extra": torch.ones(2) * world.rank}), grid),
        lambda: graph.gather(graph.x[:, world.rank :]),
    ]
    messages = []
    for call in calls:
        with pytest.raises(dgcn.DgcnError) as caught:
            call()
        messages.append(str(caught.value))
    return messages, len(graph.x)


def test_one_ranks_mistake_is_an_error_on_all(ranks):
    store = ensure_store(GraphRequest(graph="synthetic"))
    (first, rows), (second, more_rows) = ranks.run(2, disagree, store.path)
    assert first == second and rows == more_rows == store.facts.num_vertices
    for message, words in zip(
        first, ["different graphs", "val_mask", "missing", "data.extra", "parted ways"], strict=True
    ):
        assert words in message


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (KarateClub(), {}, r"dataset\[0\]"),
        (Data(torch.ones(3, 2)), {}, "neither edge_index nor adj_t"),
        (Data(torch.ones(3, 2), torch.eye(3)), {}, r"dense \[3, 3\]"),
        (Data(torch.ones(2, 2), EDGES), {}, "vertex 2"),
        (Data(torch.ones(2, 2), adj_t=torch.eye(3).to_sparse()), {}, "has 2 vertices"),
        (Data(torch.ones(3, 2), EDGES), {"split": 1}, "no split 1"),
        ("store", {"split": None}, "one split"),
        ("store", {"task": "regression"}, "fixed when it is written"),
    ],
)
def test_bad_data_is_named(data, options, message):
    with pytest.raises(dgcn.DgcnError, match=message):
        dgcn.distribute(data, alone(), **options)


@pytest.mark.parametrize("recompute", [False, True])
def test_giving_up_the_features_changes_neither_results_nor_the_users_data(recompute):
    data, results = Case().build().as_pyg(), []
    for keep in (True, False):
        graph = dgcn.distribute(data, alone(), keep_features=keep, seed=0)
        torch.manual_seed(0)
        model = dgcn.nn.GCN(5, 4, 4, 3, dropout=0.5, recompute=recompute)
        for edges in (graph.prune(graph.train_mask), graph):
            dgcn.loss(model(graph.x, edges), graph, graph.train_mask).backward()
        results.append(torch.cat([model.convs[0].lin.weight.grad.flatten(), model.eval()(graph.x, graph).flatten()]))
        assert graph.x.isnan().all() != keep
    assert_matches(*results, "gradients and outputs")
    assert torch.equal(data.x, Case().build().x)


def reset_after_wrapping(world):
    grid = dgcn.Grid(world)
    graph = dgcn.distribute(Case().build().as_pyg(), grid)
    model = dgcn.wrap(GCN(5, 4, 2, 3, norm="batch_norm"), grid)

    def passes(count):
        for _ in range(count):
            dgcn.loss(model(graph.x, graph), graph, graph.train_mask).backward()

    torch.manual_seed(world.rank)
    passes(1)
    for _ in range(2):
        model.convs[1].reset_parameters()
        with pytest.raises(dgcn.UsageError, match=r"different values of .* dgcn\.wrap"):
            passes(1)
        model = dgcn.wrap(model, grid)
        with torch.no_grad():
            model.convs[0].lin.weight.mul_(1 + 1e-6 * world.rank)  # as rounding on another kind of host
        passes(1)
    return model.convs[1].lin.weight.detach()


def test_weights_that_are_reset_apart_are_an_error_until_wrapped_again(ranks):
    assert torch.equal(*ranks.run(2, reset_after_wrapping))


def test_a_twin_can_be_copied_and_saved():
    graph = dgcn.distribute(Case().build().as_pyg(), alone())
    model = dgcn.wrap(GCN(5, 4, 2, 3, norm="batch_norm"), graph.grid)
    best = copy.deepcopy(model)
    assert torch.equal(best(graph.x, graph), model(graph.x, graph))
    assert best.norms[0].module.num_batches_tracked == model.norms[0].module.num_batches_tracked == 1
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(graph.x, graph), model(graph.x, graph))
