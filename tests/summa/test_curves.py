"""Whole runs: overlap and the transport leave the loss curve alone."""

import pytest
import torch

from tests.support.commands import read_losses, train_on
from tests.support.graphs import Case


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    graph = tmp_path_factory.mktemp("graph") / "graph.pt"
    torch.save(Case(vertices=150, edges=700, classes=5).build().as_pyg(), graph)

    def run(*flags, transport="gloo"):
        out = tmp_path_factory.mktemp("run")
        model = ["--layers", 3, "--hidden", 12, "--epochs", 10, "--eval-every", 0]
        summary = train_on(ranks.over(transport), 4, out, "--graph", graph, "--grid", "2x2", *model, *flags)
        assert summary["transport"] == transport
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
