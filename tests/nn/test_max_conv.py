"""The primitives are enough for a new kind of layer."""

import pytest
import torch
from torch_geometric.nn import SAGEConv

from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.layout import GridShape
from dgcn.partition import from_arrays
from tests.nn.max_conv import MaxConv
from tests.nn.support import assert_same, joined, observe, randomised
from tests.support.graphs import cut_finely

VERTICES, WIDTH = 60, 70


def tied_graph():
    """Features of five values, so most maxima tie, some at zero. It has loops, repeats, a hub and isolated vertices."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(6, VERTICES, (2, 200), generator=generator)
    hub = torch.stack([torch.arange(6, VERTICES), torch.full((VERTICES - 6,), 7)])
    loops = torch.arange(5, 20).expand(2, -1)
    edges = torch.cat([edges, edges[:, :60], hub, loops, loops[:, :5]], 1)
    return edges, torch.randint(-2, 3, (VERTICES, WIDTH), generator=generator).float()


def reference_layer():
    torch.manual_seed(0)
    return randomised(SAGEConv(WIDTH, 4, aggr="max"))


def on_grid(world, shape):
    grid, (edges, x), layer, results = Grid(world, shape), tied_graph(), MaxConv(WIDTH, 4), []
    layer.load_state_dict(reference_layer().state_dict())
    with cut_finely():
        for merged in (False, True):
            source = from_arrays(VERTICES, *edges.numpy(), features=x.numpy(), merge_duplicates=merged)
            graph = LocalGraph(grid, source, activation_bits=2)  # which must not touch a maximum
            assert (graph.adj_t.entries().multiplicities is not None) == merged
            results.append(
                observe(layer, lambda x, graph=graph: layer(x, graph), graph.x.requires_grad_(), graph.origins)
            )
    return results


@pytest.mark.parametrize("shape", ["1x1", "2x3"])
def test_max_aggregation_equals_pyg_in_output_and_gradients_with_ties(ranks, shape):
    (edges, x), layer = tied_graph(), reference_layer()
    largest = layer.propagate(edges, x=(x, x))
    ties = torch.zeros_like(x).index_add_(0, edges[1], (x[edges[0]] == largest[edges[1]]).float())
    assert (ties > 2).any() and ((ties > 0) & (largest == 0)).any() and (largest < 0).any() and (ties == 0).any()

    expected = observe(layer, lambda x: layer(x, edges), x.requires_grad_(), torch.arange(VERTICES))
    for merged, actual in enumerate(joined(ranks.run(GridShape.parse(shape).size, on_grid, shape))):
        assert_same(actual, expected, f"merged={merged}")
