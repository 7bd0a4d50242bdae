"""`Links` on real ranks against PyG, scikit-learn and dense algebra in one process."""

import copy
from unittest import mock

import pytest
import torch
from sklearn import metrics
from torch.nn import functional
from torch_geometric import metrics as pyg_metrics
from torch_geometric.data import Data
from torch_geometric.nn import GAE, GCN, LightGCN
from torch_geometric.nn.models.lightgcn import BPRLoss
from torch_geometric.utils import to_undirected

import dgcn
from dgcn.errors import UsageError
from dgcn.nn import Links, PerceptronDecoder
from dgcn.summa import decoders
from tests.nn.support import agreed, alone
from tests.support.graphs import assert_matches

SIZE, SOURCES, WIDTH = 60, 25, 6
SPREAD = 50
"""An untrained decoder scores all pairs alike, which leaves a ranking loss's gradient mostly rounding."""
KINDS = ("undirected", "directed", "bipartite")
GRIDS = ("1x1", "2x2", "1x3", "3x1")


def graph_of(kind):
    """The `Data`, its adjacency as [source, target], and the targets that each vertex may have."""
    generator = torch.Generator().manual_seed(KINDS.index(kind))
    allowed = ~torch.eye(SIZE, dtype=torch.bool)
    if kind == "bipartite":
        allowed[SOURCES:], allowed[:, :SOURCES] = False, False
    edges = (allowed & (torch.rand(SIZE, SIZE, generator=generator) < 0.1)).nonzero().t()
    edges = edges if kind == "directed" else to_undirected(edges)
    adjacency = torch.zeros_like(allowed).index_put_(tuple(edges), torch.tensor(True))
    return Data(torch.randn(SIZE, 5, generator=generator), edges), adjacency, allowed


def links_on(world, grid, kind, decoder=None, **options):
    graph = dgcn.distribute(graph_of(kind)[0], dgcn.Grid(world, grid), seed=0)
    return graph, Links(graph, decoder, num_sources=SOURCES * (kind == "bipartite"), **options)


def modules(scale=1):
    torch.manual_seed(0)
    model, decoder = GCN(5, 8, 2, WIDTH), PerceptronDecoder(WIDTH, 7)
    decoder.lins[0].weight.data *= scale
    return model, decoder


def gradients_of(loss, *modules):
    return [loss.detach(), *torch.autograd.grad(loss, [p for module in modules if module for p in module.parameters()])]


CASES = [
    (kind, loss, (place + number) % 2 == 1)
    for place, kind in enumerate(KINDS)
    for number, loss in enumerate(("bce", "bpr", "softmax"))
]


def _losses(world, grid):
    found = []
    for kind, loss, perceives in CASES:
        model, decoder = modules(SPREAD)
        graph, links = links_on(world, grid, kind, decoder if perceives else None, loss=loss, negatives=3)
        model, data = dgcn.convert(model, graph.grid), graph_of(kind)[0]
        edges = data.edge_index[:, data.edge_index[0] < SOURCES]
        negatives = links.negatives(edges)
        # Small chunks, of which backward computes most again.
        with mock.patch.multiple(decoders, _CPU_CHUNK_FLOATS=200, KEPT_DECODER_BYTES=1000):
            value = links.loss(model(graph.x, graph.edge_index), edges, negatives)
            results = gradients_of(value, model, decoder if perceives else None)
        found.append([graph.gather(each) for each in (negatives, *results)])
    return found


def pygs_loss(loss, z, decoder, edges, negatives, adjacency):
    def score(pairs):
        return decoder(z[pairs[0]], z[pairs[1]]) if decoder else (z[pairs[0]] * z[pairs[1]]).sum(-1)

    kept = ~adjacency[negatives[0], negatives[1]]
    assert 0.5 < kept.float().mean() < 1
    if loss == "bce":
        gae = GAE(torch.nn.Identity())
        if decoder:
            gae.decoder.forward = lambda z, pairs, sigmoid: score(pairs).sigmoid()
        return gae.recon_loss(z, edges, negatives[:, kept])
    if loss == "bpr":
        return BPRLoss()(score(edges)[:, None].expand_as(kept)[kept], score(negatives)[kept])
    logits = torch.cat([score(edges)[:, None], score(negatives).masked_fill(~kept, -torch.inf)], 1)
    return functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


@pytest.fixture(scope="module")
def lone_negatives():
    return [negatives for negatives, *_ in _losses(alone().world, "1x1")]


def size_of(grid):
    return int(grid[0]) * int(grid[2])


@pytest.mark.parametrize("grid", GRIDS)
def test_loss_and_gradients_are_pygs_for_the_same_negatives(ranks, grid, lone_negatives):
    found = agreed(ranks.run(size_of(grid), _losses, grid))
    for (kind, loss, perceives), (negatives, *results), lone in zip(CASES, found, lone_negatives, strict=True):
        (data, adjacency, allowed), (model, decoder) = graph_of(kind), modules(SPREAD)
        edges, decoder = data.edge_index[:, data.edge_index[0] < SOURCES], decoder if perceives else None
        assert negatives.equal(lone) and allowed[negatives[0], negatives[1]].all()
        assert negatives[0].equal(edges[0, :, None].expand(-1, 3)) == (loss != "bce")
        value = pygs_loss(loss, model(data.x, data.edge_index), decoder, edges, negatives, adjacency)
        expected = gradients_of(value, model, decoder)
        assert results[0].item() == pytest.approx(value.item(), rel=1e-5)
        flat = [torch.cat([each.flatten() for each in side[1:]]) for side in (results, expected)]
        assert_matches(*flat, f"{kind} {loss}", 2e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "share"),
    [("undirected", "bce", 2), ("undirected", "bpr", 1), ("bipartite", "bpr", 2), ("directed", "bce", 1)],
)
def test_by_default_every_edge_trains_and_batches_deal_them_all(kind, loss, share):
    own, adjacency = links_on(alone().world, "1x1", kind, loss=loss)[1]._own, graph_of(kind)[1]
    trained = torch.zeros_like(adjacency).index_put_(tuple(own.edges.long()), torch.tensor(True))
    assert own.num_edges * share == adjacency.sum() and (trained | trained.t() if share > 1 else trained).equal(
        adjacency
    )
    first, second = own.batches(3), own.batches(3)
    assert sorted(torch.cat(first, 1).t().tolist()) == sorted(own.edges.t().tolist()) and not first[0].equal(second[0])
    assert all(0.2 < batch.shape[1] / own.num_edges < 0.5 for batch in first)


def held_out(kind):
    """Vectors of small integers, whose scores tie often; then edges, negatives and known edges outside the graph."""
    generator, (_, adjacency, allowed) = torch.Generator().manual_seed(5), graph_of(kind)
    free = (allowed & ~adjacency if kind == "directed" else allowed.triu() & ~adjacency).nonzero()
    free = free[torch.randperm(len(free), generator=generator)].t()
    return torch.randint(-2, 3, (SIZE, WIDTH), generator=generator).float(), *free[:, :230].split([80, 110, 40], 1)


NAMES = ["roc_auc", "average_precision", "hits@10", "hits@500", "mrr", "recall@5", "ndcg@8", "loss"]


def _rankings(world, grid):
    found = {}
    for kind in KINDS:
        (graph, links), (z, edges, negatives, known) = links_on(world, grid, kind), held_out(kind)
        found[kind] = {"scores": links.scores(z, edges, graph.shard(negatives.t()).t(), NAMES, known=known)}
        found[kind]["top"] = list(map(graph.gather, links.top_k(graph.shard(z), SIZE - 2, known=known)))
    decoder, z = modules()[1], torch.randn(SIZE, WIDTH, requires_grad=True)
    graph, links = links_on(world, grid, "directed", decoder)
    scores = links.score(z, edges)
    found["perceptron"] = [graph.gather(each) for each in (z, scores, *gradients_of(scores.sin().sum(), decoder))]
    found["perceptron"] += map(graph.gather, links.top_k(z, 3))
    return found


@pytest.mark.parametrize("grid", GRIDS)
def test_metrics_and_suggestions_are_exact(ranks, grid):
    found = agreed(ranks.run(size_of(grid), _rankings, grid))
    for kind in KINDS:
        (_, adjacency, allowed), (z, edges, negatives, known) = graph_of(kind), held_out(kind)
        table = z @ z.t()
        good, bad = table[tuple(edges)], table[tuple(negatives)]
        edges, known = (to_undirected(pairs) if kind == "undirected" else pairs for pairs in (edges, known))
        excluded = (adjacency | ~allowed).index_put_(tuple(known), torch.tensor(True))
        best, order = table.masked_fill(excluded, -torch.inf).sort(stable=True, descending=True)
        assert found[kind]["top"][0].equal(best[:, :-2])
        assert found[kind]["top"][1].equal(order.masked_fill(best.isinf(), -1)[:, :-2])

        truth, both = [1] * len(good) + [0] * len(bad), torch.cat([good, bad])
        by_source = {"recall@5": pyg_metrics.LinkPredRecall(5), "ndcg@8": pyg_metrics.LinkPredNDCG(8)}
        for metric in by_source.values():
            metric.update(order[:, : metric.k], edges)
        ranks_of_ogb = ((bad > good[:, None]).sum(1) + (bad >= good[:, None]).sum(1)) / 2 + 1
        expected = {
            "roc_auc": metrics.roc_auc_score(truth, both),
            "average_precision": metrics.average_precision_score(truth, both),
            "hits@10": (good > bad.topk(10).values[-1]).float().mean(),
            "hits@500": 1,
            "mrr": (1 / ranks_of_ogb).mean(),
            "loss": -functional.logsigmoid(good).mean() - functional.logsigmoid(-bad).mean(),
        } | {name: metric.compute() for name, metric in by_source.items()}
        assert found[kind]["scores"] == pytest.approx(
            {name: float(value) for name, value in expected.items()}, rel=1e-5
        )

    (z, scores, *gradients, best, chosen), decoder, edges = found["perceptron"], modules()[1], held_out("bipartite")[1]
    expected = decoder(z[edges[0]], z[edges[1]])
    torch.testing.assert_close([scores, *gradients], [expected, *gradients_of(expected.sin().sum(), decoder)])
    _, adjacency, allowed = graph_of("directed")
    table = decoder(z[:, None], z[None]).masked_fill(adjacency | ~allowed, -torch.inf)
    torch.testing.assert_close([best, best], [table.topk(3).values, table.gather(1, chosen)])


def test_the_decoders_dropout_has_its_rate_and_backward_repeats_it():
    decoder = PerceptronDecoder(WIDTH, 400, 0.25)
    for parameter, value in zip(decoder.parameters(), (0, 1, 1, 0), strict=True):
        parameter.data.fill_(value)
    links, edges = links_on(alone().world, "1x1", "directed", decoder)[1], held_out("directed")[1]
    with mock.patch.object(decoders, "KEPT_DECODER_BYTES", 0):
        scores = links.score(torch.ones(SIZE, WIDTH), edges)
        scores.sum().backward()
    assert scores.mean().item() == pytest.approx(400, rel=0.02) and scores.std().item() == pytest.approx(11.5, rel=0.3)
    assert decoder.lins[0].bias.grad.sum().item() == pytest.approx(scores.sum().item(), rel=1e-5)


def _light_gcn(world, table):
    graph = links_on(world, "2x1", "bipartite")[0]
    return graph.gather(dgcn.nn.LightGCN(WIDTH, 3)(graph.shard(table), graph))


def test_light_gcn_is_pygs(ranks):
    pygs = LightGCN(SIZE, WIDTH, 3).requires_grad_(False)
    found = agreed(ranks.run(2, _light_gcn, pygs.embedding.weight.data))
    assert_matches(found, pygs.get_embedding(graph_of("bipartite")[0].edge_index), "embeddings")


def _refusals(world):
    (graph, links), (z, edges, negatives, _) = links_on(world, "2x1", "directed", loss="bpr"), held_out("directed")
    stray = copy.deepcopy(edges)
    stray[1, -1] = SIZE
    for call, cause in (
        (lambda: links.score(z, stray), "name vertex 60"),
        (lambda: links.score(z, edges.t()), r"shape \[2, count\]"),
        (lambda: links.loss(z[1:]), "a row for each of the 60"),
        (lambda: links.loss(z, edges, negatives), "its own negatives"),
        (lambda: links.scores(z, edges), "need negatives"),
        (lambda: links.scores(z, edges, negatives, ["accuracy"]), "does not fit a link task"),
        (lambda: links.top_k(z, 0), "k lies between"),
        (lambda: Links(graph, loss="hinge"), "not 'hinge'"),
        (lambda: Links(graph, torch.nn.Linear(1, 1)), "PerceptronDecoder or None"),
    ):
        with pytest.raises(UsageError, match=cause):
            call()
    diverged = links.scores(z.index_fill(0, torch.tensor(3), torch.nan), edges, negatives, NAMES)
    return links.loss(z).item(), [name for name, value in diverged.items() if value == value]


def test_bad_input_is_refused_on_every_rank_and_the_job_goes_on(ranks):
    loss, defined = agreed([[loss, len(names)] for loss, names in ranks.run(2, _refusals)])
    assert loss > 0 and not defined
