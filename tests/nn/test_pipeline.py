"""Dense steps that run panel by panel, between the messages of the product after them."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.layout import GridShape, Layout
from dgcn.nn import GCN, GraphSAGE
from dgcn.nn.objective import SliceObjective
from tests.support.graphs import Case, assemble, assert_matches, cut_finely

CASES = [Case(vertices=90, edges=900, features=70), Case(vertices=90, edges=900, features=70, directed=False, seed=1)]
# (hidden, layers, frozen): a width of 66 takes two passes, and two dense steps feed the last product.
SIZES = [(66, 3, ()), (8, 2, ("convs.0",)), (8, 3, ("convs.1", "convs.2.lin")), (8, 2, ("convs.0", "convs.1.lin"))]
MODELS = [
    *((GCN, *sizes) for sizes in SIZES),
    (GraphSAGE, 66, 3, ()),
    (GraphSAGE, 8, 3, ("convs.0", "convs.2.lin_l")),
    (partial(GraphSAGE, residual=True, norm="layer"), 66, 2, ("lin_in", "norms.0")),
]


def learn(world, shape, overlap, dtype):
    grid, results = Grid(world, shape), []
    with cut_finely():
        for case in CASES:
            graph = LocalGraph(grid, case.source(), overlap=overlap, dtype=dtype)
            assert graph.adj_t.flow.travels_in_panels == overlap
            objective, training = SliceObjective(graph, graph.train_mask), graph.prune(graph.train_mask)
            for make, hidden, layers, frozen in MODELS:
                torch.manual_seed(0)
                model = make(case.features, hidden, layers, case.classes, 0.5, input_dropout=0.2 * (hidden > 8))
                for name, parameter in model.named_parameters():
                    parameter.requires_grad_(not name.startswith(frozen))
                graph.begin_epoch(1)
                objective.loss_share(model(graph.x, training)).backward()
                with torch.no_grad():
                    out = model.eval()(graph.x, graph).float()
                results.append(((graph.origins, out), {name: p.grad for name, p in model.named_parameters()}))
    return results


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [("2x1", torch.float32, 1e-5), ("1x2", torch.float32, 1e-5), ("2x2", torch.bfloat16, 0.05)],
)
def test_dropout_frozen_layers_and_wide_passes_give_what_whole_steps_give(ranks, shape, dtype, tolerance):
    size = GridShape.parse(shape).size
    whole, panels = (zip(*ranks.run(size, learn, shape, overlap, dtype), strict=True) for overlap in (False, True))
    for index, (expected, actual) in enumerate(zip(whole, panels, strict=True)):
        outs = [assemble([out for out, _ in parts], 90) for parts in (actual, expected)]
        assert_matches(*outs, f"model {index}", tolerance)
        for name, gradient in expected[0][1].items():
            if gradient is None:
                assert actual[0][1][name] is None
                continue
            sums = [sum(gradients[name] for _, gradients in parts) for parts in (actual, expected)]
            assert_matches(*sums, f"model {index}: {name}", tolerance)


def events_of_a_step(world):
    case, events = CASES[0], []
    grid = Grid(world, "2x1")

    def noting(owner, method, letter):
        call = getattr(owner, method)
        return patch.object(owner, method, lambda *args, **options: events.append(letter) or call(*args, **options))

    with cut_finely():
        graph = LocalGraph(grid, case.source())
        model = GCN(case.features, 8, 2, case.classes)
        model(graph.x, graph).sum().backward()
        with noting(grid.column_group, "all_to_all", "s"), noting(graph.kernel, "linear", "d"):
            out = model(graph.x, graph)
        events.append(" ")
        with noting(graph.kernel, "add_rows", "r"), noting(graph.kernel, "linear_gradients", "g"):
            out.sum().backward()
    return "".join(events)


def test_a_panel_leaves_before_the_next_is_computed_and_is_used_before_the_next_is_awaited(ranks):
    for events in ranks.run(2, events_of_a_step):
        forward, backward = events.split()
        assert forward.count("s") > 1
        assert forward == "dds" * forward.count("s")
        assert backward == "rrg" * forward.count("s")


@pytest.mark.parametrize(
    ("shape", "vertices", "edges", "panels"),
    [
        ("2x1", 23_000, 11_000_000, 3),
        ("2x2", 23_000, 11_000_000, 1),  # too little work for each message
        ("2x2", 230_000, 110_000_000, 2),
        ("2x1", 2_400_000, 120_000_000, 1),  # rows too short for more tiles
        ("1x1", 230_000, 110_000_000, 1),
    ],
)
def test_only_blocks_with_enough_work_are_cut_into_panels(shape, vertices, edges, panels):
    grid = GridShape.parse(shape)
    bounds = tuple(vertices * rank // grid.size for rank in range(grid.size + 1))
    assert Layout(grid, bounds, edges).panels(grid.rows) == panels
