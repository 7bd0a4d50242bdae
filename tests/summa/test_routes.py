"""`gather` and `reduce`, along a block's entries and to any vertices, against indexing of whole matrices."""

import pytest
import torch
from torch_geometric.data import Data

import dgcn
from dgcn.graph import LocalGraph, local_graph
from dgcn.grid import Grid
from dgcn.layout import GridShape
from tests.summa.oracle import adjacency, random_rows, rows_needed
from tests.support.graphs import Case, assemble, assert_matches, cut_finely

CASES = [Case(vertices=90, edges=260, weighted=True, train_share=0.1), Case(vertices=5, edges=6, seed=2)]
WIDTH = 133
"""Three passes of at most 64 columns."""


def on(ranks, shape, function, *arguments):
    return ranks.run(GridShape.parse(shape).size, function, shape, *arguments)


def sums_over_entries(world, shape):
    grid, results = Grid(world, shape), {}
    with cut_finely():
        for case in CASES:
            graph = LocalGraph(grid, case.source())
            for pruned, view in enumerate((graph.adj_t, *graph.prune(graph.train_mask).layers(1, 1, True))):
                entries, flow = view.entries(), view.flow
                x = random_rows(case, WIDTH, 0)[flow.input_origins].requires_grad_()
                before = world.traffic.sent["activations"]
                messages = entries.sources.gather(x)
                assert torch.equal(messages, random_rows(case, WIDTH, 0)[entries.origins[0]])
                out = entries.destinations.reduce(messages, "sum", entries.multiplicities)
                out.backward(random_rows(case, WIDTH, 1)[flow.output_origins])
                results[case, pruned] = {
                    "out": (flow.output_origins, out.detach()),
                    "gradient": (flow.input_origins, x.grad),
                    "bytes": world.traffic.sent["activations"] - before,
                    "owned": graph.origins,
                }
    return results


@pytest.mark.parametrize("shape", ["1x1", "1x4", "4x1", "2x3"])
def test_gathering_and_reducing_entries_is_the_sparse_product_with_its_bytes(ranks, shape):
    by_rank = on(ranks, shape, sums_over_entries)
    for key in by_rank[0]:
        (case, pruned), parts = key, [results[key] for results in by_rank]
        outputs = (case.build().splits == 1) | (not pruned)
        matrix = adjacency(case, weighted=False)[outputs]
        out, gradient = (assemble([part[what] for part in parts], case.vertices) for what in ("out", "gradient"))
        assert_matches(out[outputs], matrix @ random_rows(case, WIDTH, 0).double(), f"{key} out")
        assert_matches(
            gradient.nan_to_num(), matrix.T @ random_rows(case, WIDTH, 1).double()[outputs], f"{key} gradient"
        )
        owners = {vertex: rank for rank, part in enumerate(parts) for vertex in part["owned"].tolist()}
        needed = rows_needed(case, owners, GridShape.parse(shape).columns, outputs)
        assert sum(part["bytes"] for part in parts) == 2 * needed * WIDTH * 4, key


def multigraph(weighted):
    generator = torch.Generator().manual_seed(1)
    edges = torch.randint(12, (2, 400), generator=generator)
    weights = torch.randint(1, 4, (400,), generator=generator).float() if weighted else None
    return Data(torch.ones(12, 1), edges, edge_weight=weights)


def identities(world, shape, weighted):
    data = multigraph(weighted)
    return local_graph(dgcn.distribute(data, Grid(world, shape))).adj_t.entries().origins


@pytest.mark.parametrize("weighted", [False, True])
def test_each_column_of_an_edge_index_is_one_entry_on_one_rank(ranks, weighted):
    origins = torch.cat(on(ranks, "2x2", identities, weighted), 1)
    assert sorted(origins.t().tolist()) == sorted(multigraph(weighted).edge_index.t().tolist())


def wanted_by(rank, case):
    """With repeats; rank 1 wants none."""
    return torch.randint(case.vertices, (40 * (rank != 1),), generator=torch.Generator().manual_seed(rank))


def look_up(world, shape, case):
    with cut_finely():
        graph = LocalGraph(Grid(world, shape), case.source())
        wanted = wanted_by(world.rank, case)
        route = graph.adj_t.lookup(wanted)
    x, before = random_rows(case, WIDTH, 0)[graph.origins].requires_grad_(), world.traffic.sent["activations"]
    sizes, send = [], world.all_to_all
    world.all_to_all = lambda *args, **options: sizes.append(args[0].shape[1]) or send(*args, **options)
    try:
        rows = route.gather(x)
    finally:
        del world.all_to_all
    sent = world.traffic.sent["activations"] - before
    rows.backward(random_rows(case, WIDTH, 1)[wanted])
    assert torch.equal(rows, random_rows(case, WIDTH, 0)[wanted])
    assert sizes == ([64, 64, 5] if world.size > 1 else [])
    for other in (case.build().y, case.build().splits == 1, case.build().x.bfloat16().view(-1, 1, case.features)):
        assert torch.equal(route.gather(other[graph.origins]), other[wanted])
    foreign = int((~torch.isin(wanted.unique(), graph.origins)).sum())
    return (graph.origins, x.grad), sent, foreign


@pytest.mark.parametrize("case", CASES, ids=["90 vertices", "5 vertices"])
@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_a_look_up_indexes_the_whole_matrix_and_sends_each_row_once(ranks, shape, case):
    gradients, sent, foreign = zip(*on(ranks, shape, look_up, case), strict=True)
    wanted = torch.cat([wanted_by(rank, case) for rank in range(len(sent))])
    expected = random_rows(case, WIDTH, 1) * wanted.bincount(minlength=case.vertices)[:, None]
    assert_matches(assemble(gradients, case.vertices), expected, "gradient")
    assert sum(sent) == sum(foreign) * WIDTH * 4


def quantised_look_up(world, shape):
    case = CASES[0]
    graph = LocalGraph(Grid(world, shape), case.source(), activation_bits=8)
    route, whole = graph.adj_t.lookup(torch.arange(case.vertices)), random_rows(case, 12, 0)
    x, before = whole[graph.origins].requires_grad_(), world.traffic.sent["activations"]
    rows = route.gather(x, training=True)
    rows.backward(whole)
    sent = world.traffic.sent["activations"] - before
    with torch.no_grad():
        assert torch.equal(route.gather(x, training=True), whole)
    return (rows - whole).abs().max().item(), (x.grad / world.size - x).abs().max().item(), sent


def test_a_route_quantises_both_directions_in_training_only(ranks):
    forward, backward, sent = zip(*on(ranks, "2x2", quantised_look_up), strict=True)
    assert all(0 < error < 8 / 255 for error in forward + backward)
    assert sum(sent) == 2 * 3 * CASES[0].vertices * (4 + 12)


def refused(world, shape, vertices):
    view = LocalGraph(Grid(world, shape), CASES[0].source()).adj_t
    with pytest.raises(dgcn.UsageError) as error:
        view.lookup(vertices if world.rank == 2 else torch.tensor([0]))
    return str(error.value)


@pytest.mark.parametrize(
    ("vertices", "cause"),
    [(torch.tensor([3, 90]), "no vertex 90"), (torch.tensor([-1]), "no vertex -1"), (torch.ones(2), "integers")],
)
def test_one_ranks_bad_look_up_is_an_error_on_all(ranks, vertices, cause):
    assert all(cause in message for message in on(ranks, "2x2", refused, vertices))
