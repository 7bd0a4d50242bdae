"""Predictions and `--grid auto` against the byte counter of real runs."""

from unittest import mock

import pytest
import torch

import dgcn
from dgcn.cost.choice import best_grid
from dgcn.cost.prediction import predict
from dgcn.cost.sampling import SampledGraph
from dgcn.cost.trace import trace_model
from dgcn.cost.workload import Workload
from dgcn.errors import DataError
from dgcn.graph import LocalGraph
from dgcn.layout import GridShape
from dgcn.partition import ensure_store
from dgcn.runs.workload import workload_of
from dgcn.train.config import parse_config
from dgcn.train.grid_choice import choose_grid, memory_limits
from tests.plan.models import HandWritten, Untraceable
from tests.support.commands import train_on
from tests.support.graphs import Case

CASE = Case(vertices=400, edges=1500, features=20, classes=5, train_share=0.05)
BRIEFLY = ["--hidden", 8, "--epochs", 1, "--eval-every", 0]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "graph.pt"
    torch.save(CASE.build().as_pyg(), path)
    return path


@pytest.mark.parametrize(
    "flags",
    [
        "--grid 2x2",
        "--grid 1x4 --layers 4 --activation-bits 4 --no-bias",
        "--grid 3x1 --input-dropout 0.5 --order natural",
        "--grid 2x2 --input-dropout 0.5 --hidden 32 --dtype bf16",
        "--grid 2x1 --layers 3 --activation none",
        "--grid 1x2 --model gin --activation none --hidden 20",
        "--grid 2x1 --layers 6 --norm batch --recompute",
        "--grid 1x2 --model sage --layers 3 --norm layer",
        "--grid 2x1 --model sage --layers 5 --residual --recompute",
        "--grid 1x2 --model gin --input-dropout 0.5",
        "--grid 2x1 --model gin --norm batch --residual",
        "--grid 1x2 --model appnp --hops 5",
        "--grid 2x1 --model gcn2 --layers 4 --recompute",
        "--grid 2x2 --model gat --heads 2 --activation-bits 4 --attention-dropout 0.5",
        "--grid 2x2 --model gatv2 --residual --layers 3 --dtype bf16",
        "--grid 2x2 --model transformer --recompute --layers 3 --edge-dropout 0.3",
        "--grid 2x2 --model sage --aggr max --layers 3 --activation-bits 4",
        "--grid 2x2 --edge-dropout 0.3 --activation-bits 8",
    ],
)
def test_predicted_bytes_are_the_counted_ones(ranks, graph, tmp_path, flags):
    flags = [*map(str, ["--graph", graph, *BRIEFLY]), *flags.split()]
    config = parse_config(flags)
    shape = GridShape.parse(config.product.grid)
    summary = train_on(ranks, shape.size, tmp_path, *flags)
    workload = workload_of(config.flags(), CASE.features, CASE.classes)
    prediction = predict(SampledGraph(ensure_store(config.data), workload), shape)
    assert prediction.activation_bytes == summary["epoch_bytes"]["activations"]
    assert prediction.gradient_bytes == pytest.approx(summary["epoch_bytes"]["gradients"], rel=0.05)
    assert prediction.setup_bytes == pytest.approx(sum(summary["setup_bytes"].values()), rel=0.05)


def bytes_of_second_step(world, shape):
    grid = dgcn.Grid(world, shape)
    graph, model = LocalGraph(grid, CASE.source()), HandWritten(CASE.features, 6, CASE.classes)
    pruned = graph.prune(graph.train_mask)
    for _ in range(2):
        before = world.traffic.sent["activations"]
        model(graph.x, pruned).sum().backward()
    return world.traffic.sent["activations"] - before


def test_a_model_that_the_cost_model_never_heard_of_is_predicted_exactly(ranks):
    workload = Workload(trace_model(HandWritten(CASE.features, 6, CASE.classes), CASE.features))
    prediction = predict(SampledGraph(CASE.source(), workload), GridShape(2, 2))
    assert prediction.activation_bytes == sum(ranks.run(4, bytes_of_second_step, "2x2"))


def test_auto_takes_the_grid_that_sends_least(ranks, graph, tmp_path):
    summaries = {
        grid: train_on(ranks, 4, tmp_path / grid, "--graph", graph, *BRIEFLY, "--grid", grid)
        for grid in ("auto", "1x4", "2x2", "4x1")
    }
    chosen = summaries.pop("auto")["grid"]
    assert chosen == min(summaries, key=lambda grid: summaries[grid]["epoch_bytes"]["activations"])
    assert chosen != "2x2"


class Watched:
    """A source that notes which rows of edges are read, and may fail on one."""

    def __init__(self, source, damaged=None):
        self._source, self._damaged, self.rows = source, damaged, set()

    def __getattr__(self, name):
        return getattr(self._source, name)

    def read_edges(self, start, stop):
        if self._damaged in range(start, stop):
            raise DataError("a damaged row")
        self.rows.update(range(start, stop))
        return self._source.read_edges(start, stop)


def choose_for(world, case, *flags, damaged=None):
    source = Watched(case.source(), damaged)
    try:
        return choose_grid(world, source, parse_config(["--graph", "synthetic", *flags])), len(source.rows)
    except DataError as error:
        return str(error)


@pytest.mark.parametrize("directed", [True, False])
def test_ranks_share_the_reading_and_reach_the_verdict_of_one_process(ranks, directed):
    case = Case(vertices=600, edges=1500, directed=directed, train_share=0.05)
    best, reason = best_grid(SampledGraph(case.source(), workload_of({"layers": 3}, case.features, case.classes)), 4)
    assert ranks.run(4, choose_for, case, "--layers", "3") == [((best.shape, reason), 150)] * 4


def choose_for_untraceable(world):
    with mock.patch("dgcn.runs.workload.make_model", lambda *args, **kwargs: Untraceable()):
        return choose_for(world, CASE)


def test_a_model_that_cannot_be_traced_gets_the_squarest_grid(ranks):
    reason = "the nearest to a square, since the model cannot be traced (ValueError('too small a graph'))"
    assert ranks.run(4, choose_for_untraceable) == [((GridShape(2, 2), reason), 0)] * 4


def test_a_read_that_fails_on_one_rank_fails_on_all(ranks):
    assert ranks.run(4, choose_for, CASE, damaged=399) == ["a damaged row"] * 4


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("5:cpu,cpuacct:/job\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_a_control_group_limits_the_memory(tmp_path, membership, files):
    files = {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    group, host = sorted(memory_limits(torch.device("cpu"), tmp_path).values())
    assert group == 4096 < host
