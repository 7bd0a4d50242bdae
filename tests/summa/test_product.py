"""The stationary product against dense algebra, and its bytes against the rows that must travel."""

import pytest
import torch

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.kernels import DropoutMask, Epilogue
from dgcn.layout import GridShape
from tests.summa.oracle import OPERATORS, operator_matrix, random_rows, reaches, rows_needed
from tests.summa.support import propagate
from tests.support.graphs import Case, assemble, assert_matches, cut_finely

CASES = [
    Case(vertices=90, edges=260, weighted=True, train_share=0.1),
    Case(vertices=70, edges=150, directed=False, train_share=0.1, order="natural", seed=1),
    Case(vertices=5, edges=6, seed=2),
]
WIDTH = 133
"""Three passes of at most 64 columns."""


def products(world, shape, overlap):
    grid, results = Grid(world, shape), {}
    with cut_finely():
        for case in CASES:
            graph = LocalGraph(grid, case.source(), overlap=overlap)
            inner, last = graph.prune(graph.train_mask).layers(2, 2, prune_features=True)
            for reach, view in ((None, graph.adj_t), (0, last), (1, inner)):
                for name, operator in OPERATORS.items():
                    x = random_rows(case, WIDTH, 0)[view.flow.input_origins].requires_grad_()
                    before = world.traffic.sent["activations"]
                    out = propagate(view, x, operator)
                    out.backward(random_rows(case, WIDTH, 1)[view.flow.output_origins])
                    results[case, reach, name] = {
                        "out": (view.flow.output_origins, out.detach()),
                        "gradient": (view.flow.input_origins, x.grad),
                        "bytes": world.traffic.sent["activations"] - before,
                        "owned": graph.origins,
                    }
    return results


@pytest.mark.parametrize(
    ("shape", "overlap", "transport"),
    [
        ("1x1", True, "gloo"),
        ("2x2", True, "gloo"),
        ("2x2", False, "gloo"),
        ("1x4", True, "gloo"),
        ("4x1", True, "gloo"),
        ("2x3", True, "gloo"),
        ("2x2", True, "mpi"),
    ],
)
def test_products_equal_dense_algebra_and_send_only_the_rows_needed(ranks, shape, overlap, transport):
    shape = GridShape.parse(shape)
    by_rank = ranks.over(transport).run(shape.size, products, shape, overlap)
    for key in by_rank[0]:
        case, reach, name = key
        parts = [results[key] for results in by_rank]
        everything = torch.ones(case.vertices, dtype=torch.bool)
        outputs, inputs = (everything, everything) if reach is None else reaches(case, reach + 2)[reach:]
        matrix = operator_matrix(case, name)[outputs]
        expected = {
            "out": (outputs, matrix @ random_rows(case, WIDTH, 0).double()),
            "gradient": (inputs, (matrix.T @ random_rows(case, WIDTH, 1).double()[outputs])[inputs]),
        }
        for what, (rows, reference) in expected.items():
            actual = assemble([part[what] for part in parts], case.vertices)
            assert actual[~rows].isnan().all(), f"{key}: computed rows of {what} that nothing needs"
            assert_matches(actual[rows], reference, f"{key} {what}")
        owners = {vertex: rank for rank, part in enumerate(parts) for vertex in part["owned"].tolist()}
        needed = rows_needed(case, owners, shape.columns, outputs)
        assert sum(part["bytes"] for part in parts) == 2 * needed * WIDTH * 4, key


def with_epilogue(world, shape, overlap):
    case = CASES[0]
    with cut_finely():
        graph = LocalGraph(Grid(world, shape), case.source(), overlap=overlap)
        origins = graph.origins
        mask = DropoutMask(0.5, torch.tensor(7), origins)
        earlier, addend = (random_rows(case, WIDTH, seed)[origins] for seed in (3, 4))
        epilogue = Epilogue(random_rows(case, WIDTH, 2)[0], True, mask, earlier, 3.0, addend)
        x = random_rows(case, WIDTH, 0)[origins]
        out = graph.adj_t.flow.multiply(x, OPERATORS["symmetric"], epilogue)
    survivors = torch.ones_like(out)
    graph.kernel.activate(survivors, survivors, Epilogue(dropout=mask))
    return (origins, out), (origins, survivors)


@pytest.mark.parametrize(("shape", "overlap"), [("4x1", True), ("4x1", False), ("2x2", True)])
def test_the_epilogue_applies_once_to_the_whole_sum(ranks, shape, overlap):
    case = CASES[0]
    outs, survivors = zip(*ranks.run(4, with_epilogue, shape, overlap), strict=True)
    summed = operator_matrix(case, "symmetric") @ random_rows(case, WIDTH, 0).double()
    summed = summed * (random_rows(case, WIDTH, 3) > 0) * 3 + random_rows(case, WIDTH, 2)[0]
    expected = (summed + random_rows(case, WIDTH, 4)).relu() * assemble(survivors, case.vertices)
    assert_matches(assemble(outs, case.vertices), expected, shape)


class Watched:
    """Notes the start and the end of a collective."""

    def __init__(self, work, name, events):
        self._work, self._name, self._events = work, name, events
        events.append(("start", name))

    def wait(self):
        self._work.wait()
        self._events.append(("end", self._name))


def events_of_a_product(world, overlap):
    grid, case, events = Grid(world, "2x3"), CASES[1], []
    with cut_finely():
        graph = LocalGraph(grid, case.source(), overlap=overlap)
        view, x = graph.adj_t, random_rows(case, 8, 0)[graph.origins]
        propagate(view, x, OPERATORS["sum"])
        for name, group in (("row", grid.row_group), ("column", grid.column_group)):
            send = group.all_to_all
            group.all_to_all = lambda *args, send=send, name=name, **kw: Watched(send(*args, **kw), name, events)
        propagate(view, x, OPERATORS["sum"])
    return events


@pytest.mark.parametrize("overlap", [True, False])
def test_ranks_start_collectives_in_one_order_and_never_in_two_groups_at_once(ranks, overlap):
    """NCCL can deadlock otherwise."""
    events, *others = ranks.run(6, events_of_a_product, overlap)
    assert all(other == events for other in others)
    in_flight, most = [], 0
    for event, group in events:
        (in_flight.append if event == "start" else in_flight.remove)(group)
        assert len(set(in_flight)) <= 1
        most = max(most, len(in_flight))
    assert not in_flight
    assert (most > 1) == overlap
