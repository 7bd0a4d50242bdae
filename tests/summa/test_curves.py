"""Whole runs, pipelined as on a large graph: overlap and the transport leave the loss curve alone."""

from unittest.mock import patch

import pytest
import torch

from dgcn.summa.plan import Plan
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import read_losses
from tests.support.graphs import Case, cut_finely


def train_in_panels(world, argv):
    """Returns the transport, and whether dense steps ran between the panels of a product, forward and backward."""
    with cut_finely(), patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as spy:
        summary = train(world, parse_config(argv)).summary
    calls = [call.args for call in spy.call_args_list if len(call.args[0].sources.panels) > 1]
    return summary["transport"], any(produce for *_, produce, _ in calls), any(consume for *_, consume in calls)


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    graph = tmp_path_factory.mktemp("graph") / "graph.pt"
    torch.save(Case(vertices=150, edges=700, classes=5).build().as_pyg(), graph)

    def run(*flags, transport="gloo"):
        out, pipelined = tmp_path_factory.mktemp("run"), "--no-overlap" not in flags
        model = ["--layers", 3, "--hidden", 12, "--epochs", 10, "--eval-every", 0]
        argv = list(map(str, ["--graph", graph, "--grid", "2x2", "--out", out, "--quiet", *model, *flags]))
        assert ranks.over(transport).run(4, train_in_panels, argv) == [(transport, pipelined, pipelined)] * 4
        return read_losses(out)

    return run


@pytest.fixture(scope="module")
def curve(run):
    return run()


def test_the_curve_is_the_same_without_overlap(run, curve):
    assert run("--no-overlap") == pytest.approx(curve, abs=1e-6)


def test_the_curve_is_the_same_over_mpi(run, curve):
    assert run(transport="mpi") == pytest.approx(curve, abs=1e-6)


def test_eight_bits_stay_near_the_curve(run, curve):
    quantised = run("--activation-bits", 8)
    assert quantised != curve
    assert quantised == pytest.approx(curve, abs=0.01)
