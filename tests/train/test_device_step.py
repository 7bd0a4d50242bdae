"""A whole training step as a GPU needs it, shown on the CPU: it never waits for the device, and uses no atomics."""

import sys
from pathlib import Path

import pytest
import torch

import dgcn
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.nn import GCN
from dgcn.train.config import parse_config
from dgcn.train.loop import rehearse, train_step
from dgcn.train.schedules import make_learner
from dgcn.train.updates import Updater
from tests.support.graphs import Case, cut_finely
from tests.support.step_graph import CpuGraph, Strict

CASE = Case(vertices=90, edges=300, weighted=True, train_share=0.1)


def operations_of_a_step(world, flags):
    with cut_finely():
        config, grid = parse_config(f"--graph given --kernel torch --hidden 8 {flags}".split()), Grid(world)
        learner = make_learner(grid, CASE.source(), config)
        rehearse(learner, grid)
        updater = Updater(learner.model, world, config.updates, 0)
        train_step(learner, updater, grid.timer, 1, 0.01)
        learner.begin_epoch(2)
        strict = Strict()
        strict.run(lambda: updater.device_step(learner.loss()))
        return strict.count


@pytest.mark.parametrize(
    "flags",
    [
        "--input-dropout 0.2 --layers 3 --activation-bits 4",
        "--model sage --residual",
        "--model sage --aggr min",
        "--model gat --attention-dropout 0.2 --activation-bits 4",
        "--model gatv2",
    ],
)
def test_a_pipelined_step_on_a_grid_never_waits_and_uses_no_atomics(ranks, flags):
    assert min(ranks.run(4, operations_of_a_step, flags)) > 100


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (float, "waits"),
        (lambda x: x.tolist(), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.new_tensor(1), "host"),
        (lambda x: x.index_add(0, x.long() - 1, x), "atomics"),
        (lambda x: x.cumsum(0), "atomics"),
    ],
)
def test_the_stand_in_notices_a_fault(fault, cause):
    x = torch.ones(1)
    with pytest.raises(AssertionError, match=cause):
        Strict().run(lambda: fault(x))


def test_the_stand_in_records_addresses_and_runs_nothing():
    graph, tensors = CpuGraph(), [torch.ones(1)]
    result = graph.capture(lambda: tensors[0].add_(1) * 10)
    assert tensors[0] == 1 and result.isnan()
    graph.replay()
    assert tensors[0] == 2 and result == 20
    tensors[0] = torch.ones(1)
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


def plan_with_another_default_device(world):
    grid, source, model = Grid(world), CASE.source(), GCN(CASE.features, 8, 3, CASE.classes, 0.5)
    results = []
    for default in ("cpu", "meta"):
        with cut_finely():
            graph = LocalGraph(grid, source, kernel="torch")
            with torch.device(default):
                graph.begin_epoch(1)
                out = model(graph.x, graph.prune(graph.train_mask))
                (gradient,) = torch.autograd.grad(out.sum(), model.convs[0].bias)
                ends = graph.adj_t.entries().origins
                results.append([out.detach(), gradient, ends, graph.adj_t.lookup(ends[0]).gather(graph.x)])
    return all(map(torch.equal, *results))


def test_planning_allocates_on_the_kernels_device_and_not_on_the_default_one(ranks):
    assert all(ranks.run(4, plan_with_another_default_device))


def files_of_a_step(world):
    config, grid, files = parse_config(["--graph", "given"]), Grid(world), set()
    with cut_finely():
        learner = make_learner(grid, Case(vertices=200, edges=900).source(), config)
        rehearse(learner, grid)
    updater = Updater(learner.model, world, config.updates, 0)
    train_step(learner, updater, grid.timer, 1, 0.01)
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        train_step(learner, updater, grid.timer, 2, 0.01)
    finally:
        sys.setprofile(None)
    return sorted(str(file) for file in files if file.is_relative_to(Path(dgcn.__file__).parent))


def test_a_reader_can_follow_the_default_step_through_25_files(ranks):
    for files in ranks.run(4, files_of_a_step):
        assert 10 < len(files) <= 25, " ".join(Path(file).name for file in files)
