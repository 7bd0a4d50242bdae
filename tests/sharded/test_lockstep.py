"""Ranks that part ways get an error, and never each other's bytes."""

import re
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg

import dgcn
from tests.reducers.support import case, on_ranks
from tests.sharded.support import WIDTH, both
from tests.support.ranks import mpirun


def fused(graph):
    return dgcn.nn.GCNConv(WIDTH, 2)(graph.x.sin(), graph)


def backward(graph):
    dgcn.wrap(pyg.GCNConv(WIDTH, 2), graph.grid)(graph.x, graph).sum().backward()


FORKS = [
    (lambda graph: graph.x.sum(), lambda graph: graph.x.max()),
    (lambda graph: graph.train_mask.sum(), lambda graph: graph.val_mask.sum()),
    (lambda graph: graph.x[:, 0].sum(), lambda graph: graph.x[:, 1].sum()),
    (lambda graph: graph.x[graph.edge_index[0]], lambda graph: graph.x[graph.edge_index[1]]),
    (lambda graph: print(graph.x), fused),
    (lambda graph: dgcn.score(graph.x[:, :3], graph), backward),
    (lambda graph: graph.gather(graph.x), lambda graph: dgcn.distribute("synthetic", graph.grid)),
]


@pytest.mark.filterwarnings("ignore::dgcn.AssemblyWarning")
@on_ranks(3, mpi=True)
def test_different_lines_are_an_error_on_every_rank(world):
    graph = both(world)[1]
    for index, (first, others) in enumerate(FORKS):
        with (
            case(index),
            pytest.raises(dgcn.UsageError, match=r"parted ways: .*lockstep.py:\d+ on rank 0, but .* 1, 2"),
        ):
            (others if world.rank else first)(graph)


@on_ranks(2)
def test_plain_tensors_that_differ_are_an_error(world):
    graph = both(world)[1]
    torch.manual_seed(world.rank)
    lines = [
        lambda: (graph.x * torch.rand(WIDTH)).sum(),
        lambda: graph.x[torch.randperm(41)[:5]].sum(),
        lambda: torch.nn.Linear(WIDTH, 1)(torch.nn.Linear(WIDTH, WIDTH)(graph.x).mean(0)).backward(),
    ]
    for index, line in enumerate(lines):
        with case(index), pytest.raises(dgcn.UsageError, match="different values of a plain tensor"):
            line()


@on_ranks(2)
def test_one_rank_alone_may_use_results(world):
    graph = both(world)[1]
    loss, row = fused(graph).square().mean(), graph.x[3]
    if world.rank == 0:
        assert f"{loss:.3f} {loss} {row} {graph} {graph.x.shape} {(2 * loss).item()} {row.numpy}"
    loss.backward()


LEAVES_EARLY = """
import dgcn
from dgcn.partition import from_arrays
grid = dgcn.start(backend="mpi")
graph = dgcn.distribute(from_arrays(4, [0], [1]), grid)
if grid.rank == 0:
    print(graph.origins.sum())
"""


@pytest.mark.cluster
def test_over_mpi_a_rank_that_waits_for_one_that_has_ended_fails_at_once():
    done = subprocess.run([*mpirun(2), sys.executable, "-c", LEAVES_EARLY], capture_output=True, text=True, timeout=200)
    assert done.returncode and re.search(r"parted ways: sum at <string>:7 on rank 0, but the end", done.stderr)
