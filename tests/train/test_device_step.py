"""A whole training step as a GPU needs it, shown on the CPU: it never waits for the device, and it can be replayed."""

import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

import dgcn
from dgcn.graph import Graph
from dgcn.grid import Grid
from dgcn.nn import GCN
from dgcn.train.config import parse_config
from dgcn.train.loop import rehearse, train_step
from dgcn.train.schedules import make_learner
from dgcn.train.updates import Updater
from tests.support.graphs import Case, cut_finely

CASE = Case(vertices=90, edges=300, weighted=True, train_share=0.1)
RECIPES = [
    "--dropout 0.5 --input-dropout 0.2 --layers 3",
    "--dropout 0.5 --model sage --norm batch --optimizer sgd --momentum 0.9",
    "--dropout 0.5 --model gcn2 --layers 4 --recompute",
]
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Capture(TorchDispatchMode):
    """What a CUDA graph does: it notes each operation with its tensors, and any other argument stays fixed for good."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_number = operation is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype != torch.bool for i in args[1]
        )
        assert by_number or not set(_WAITS) & set(operation.tags), f"{operation} waits for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a value of the host is copied to the device"
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, (args, kwargs or {}), result))
        return result

    @torch.no_grad()
    def replay(self):
        fresh = {}
        for operation, arguments, result in self.operations:
            args, kwargs = tree_map(lambda value: fresh.get(id(value), value), arguments)
            for old, new in zip(tree_flatten(result)[0], tree_flatten(operation(*args, **kwargs))[0], strict=True):
                if isinstance(old, torch.Tensor):
                    fresh[id(old)] = new


def captured(step):
    """Runs `step` down the branches that a GPU takes."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.Tensor, "is_cpu", False))
        for name in ("tolist", "numpy"):
            stack.enter_context(patch.object(torch.Tensor, name, side_effect=AssertionError(f"{name} waits")))
        capture = stack.enter_context(Capture())
        step()
    return capture


def trainer(world, flags):
    """The model, the host's part of a step, and the device's; after one step, as a capture needs."""
    config, grid = parse_config(f"--graph given --kernel torch --hidden 8 {flags}".split()), Grid(world)
    learner = make_learner(grid, CASE.source(), config)
    rehearse(learner, grid)
    updater = Updater(learner.model, world, config.updates, 0)

    def on_host(epoch):
        learner.begin_epoch(epoch)
        updater.set_rate(0.02 / epoch)

    def on_device():
        updater.device_step(learner.loss())

    on_host(1)
    on_device()
    return learner.model, on_host, on_device


def replayed_and_plain(world, flags):
    weights = []
    for replaying in (True, False):
        model, on_host, on_device = trainer(world, flags)
        on_host(2)
        capture = captured(on_device)
        for epoch in (3, 4):
            on_host(epoch)
            capture.replay() if replaying else captured(on_device)
        weights.append(model.state_dict())
    return weights


@pytest.mark.parametrize("flags", RECIPES)
def test_a_replayed_step_has_fresh_dropout_and_the_current_rate(ranks, flags):
    ((replayed, plain),) = ranks.run(1, replayed_and_plain, flags)
    assert all(torch.equal(replayed[name], plain[name]) for name in plain)


def operations_of_a_step(world):
    with cut_finely():
        _, on_host, on_device = trainer(world, f"{RECIPES[0]} --activation-bits 4")
        on_host(2)
        return len(captured(on_device).operations)


def test_a_pipelined_and_quantised_step_on_a_grid_never_waits(ranks):
    assert min(ranks.run(4, operations_of_a_step)) > 100


@pytest.mark.parametrize("fault", [float, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x.new_tensor(1)])
def test_the_capture_notices_a_wait(fault):
    x = torch.ones(1)
    with pytest.raises(AssertionError, match=r"wait|host"):
        captured(lambda: fault(x))


def plan_with_another_default_device(world):
    grid, source, model = Grid(world), CASE.source(), GCN(CASE.features, 8, 3, CASE.classes, 0.5)
    results = []
    for default in ("cpu", "meta"):
        with cut_finely():
            graph = Graph(grid, source, kernel="torch")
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
