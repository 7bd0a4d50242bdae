from contextlib import nullcontext

import pytest
import torch
from torch_geometric.nn.models import GCN as PygGCN

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.layout import GridShape
from dgcn.nn import GCN
from dgcn.nn.objective import SliceObjective
from tests.support.graphs import GRIDS, Case, assemble, assert_matches, cut_finely

# (graph, hidden width, layers): the widths put the sparse product on either side of the dense one.
CASES = [
    (Case(directed=False), 8, 2),
    (Case(directed=False, weighted=True, train_share=1.0, seed=1), 4, 3),
    (Case(seed=2, train_share=0.05, classes=7, order="natural"), 6, 3),
    (Case(weighted=True, seed=3, features=20), 17, 2),
    (Case(vertices=4, edges=5, classes=2, seed=4), 3, 2),
    (Case(vertices=12, edges=0, seed=5), 4, 1),
]


def reference_model(case, hidden, layers):
    torch.manual_seed(case.seed)
    model = PygGCN(case.features, hidden, layers, case.classes)
    for conv in model.convs:
        torch.nn.init.normal_(conv.bias, std=0.1)
    return model


def differentiate(world, shape, states, kernel, in_panels):
    with cut_finely() if in_panels else nullcontext():
        return differentiate_on(Grid(world, shape), states, kernel)


def differentiate_on(grid, states, kernel):
    results = []
    for (case, hidden, layers), state in zip(CASES, states, strict=True):
        graph = LocalGraph(grid, case.source(), kernel=kernel)
        model = GCN(case.features, hidden, layers, case.classes)
        model.load_state_dict(state)
        objective = SliceObjective(graph, graph.train_mask)
        variants = {}
        for variant in ("whole", "pruned", "learned features"):
            x = graph.x.clone().requires_grad_() if variant == "learned features" else graph.x
            model.zero_grad()
            out = model(x, graph if variant == "whole" else graph.prune(graph.train_mask))
            loss = objective.loss_share(out)
            loss.backward()
            variants[variant] = {
                "out": (graph.origins if variant == "whole" else graph.origins[graph.train_mask], out.detach()),
                "loss": loss.detach(),
                "x": (graph.origins, x.grad),
                **{name: parameter.grad for name, parameter in model.named_parameters()},
            }
        results.append(variants)
    return results


@pytest.mark.parametrize(
    ("shape", "kernel", "in_panels"),
    [
        *((shape, "auto", False) for shape in GRIDS),
        *((shape, "auto", True) for shape in ("1x2", "2x1", "2x3")),
        *(("2x2", "torch", in_panels) for in_panels in (False, True)),
    ],
)
def test_outputs_loss_and_gradients_equal_pyg(ranks, shape, kernel, in_panels):
    models = [reference_model(*case) for case in CASES]
    states = [model.state_dict() for model in models]
    by_rank = ranks.run(GridShape.parse(shape).size, differentiate, shape, states, kernel, in_panels)
    for index, ((case, _, _), model) in enumerate(zip(CASES, models, strict=True)):
        whole = case.build()
        train = whole.splits == 1
        x = whole.x.requires_grad_()
        out = model(x, whole.edge_index, edge_weight=whole.edge_weight)
        loss = torch.nn.functional.cross_entropy(out[train], whole.y[train])
        loss.backward()
        for variant in by_rank[0][index]:
            parts = [results[index][variant] for results in by_rank]
            what = f"{case} {variant}"
            rows = slice(None) if variant == "whole" else train
            assert_matches(assemble([part["out"] for part in parts], case.vertices)[rows], out[rows], what)
            assert_matches(sum(part["loss"] for part in parts), loss, what)
            for name, parameter in model.named_parameters():
                assert_matches(sum(part[name] for part in parts), parameter.grad, f"{what} {name}")
            if variant == "learned features":
                assert_matches(assemble([part["x"] for part in parts], case.vertices), x.grad, what)
