"""What a GPU needs of the products, shown on the CPU: sums in a fixed order, and keys to order by."""

from unittest.mock import patch

import pytest
import torch

import dgcn
from dgcn.graph import LocalGraph, local_graph
from dgcn.grid import Grid
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.nn import GCN
from tests.summa.oracle import random_rows
from tests.support.graphs import Case, cut_finely
from tests.support.step_graph import Strict

CASE = Case(vertices=90, edges=300, train_share=0.1)


def sums_on_both_paths(world):
    graph = LocalGraph(Grid(world), CASE.source(), kernel="torch")
    entries, x = graph.adj_t.entries(), random_rows(CASE, 5, 0)[graph.origins].requires_grad_()

    def there_and_back():
        out = entries.destinations.reduce(entries.sources.gather(x), "sum")
        return out.detach(), *torch.autograd.grad(out.square().sum(), x)

    return all(map(torch.equal, Strict().run(there_and_back), there_and_back()))


def test_a_gpu_adds_up_entries_without_atomics_and_in_the_cpus_order(ranks):
    assert all(ranks.run(4, sums_on_both_paths))


def cliques():
    """Six cliques of ten scattered vertices, and no edge between them."""
    members = torch.randperm(60, generator=torch.Generator().manual_seed(0)).view(6, 10)
    data = Case(vertices=60).build().as_pyg()
    data.edge_index = torch.cat([torch.cartesian_prod(clique, clique) for clique in members]).t()
    return data


def keys_of_entries(world):
    prepare, keys = TorchKernel.prepare, []

    def noting(kernel, block, row_keys, column_keys):
        assert (len(row_keys), len(column_keys)) == (block.num_rows, block.num_columns)
        keys.append(torch.stack([row_keys[block.entry_rows()], column_keys[block.columns]]))
        return prepare(kernel, block)

    with patch.object(TorchKernel, "prepare", noting), cut_finely():
        graph = local_graph(dgcn.distribute(cliques(), Grid(world), kernel="torch"))
        graph.x = cliques().x[graph.origins]
        model = GCN(graph.x.shape[1], 7, 3, 3)
        for edges in (graph, graph.prune(graph.origins < 2)):
            model(graph.x, edges).sum().backward()
    return torch.cat(keys, 1)


@pytest.mark.parametrize("size", [1, 4])
def test_every_plan_of_a_pyg_graph_gives_the_kernel_its_communities(ranks, size):
    rows, columns = torch.cat(ranks.run(size, keys_of_entries), 1)
    assert torch.equal(rows, columns) and len(rows.unique()) == 6
