"""PyG's layers and models, unchanged, on sharded tensors."""

import importlib.util
import re

import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.transforms as T
from torch_geometric import EdgeIndex
from torch_geometric.data import HeteroData

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.nn.layer import Fused
from tests.nn.support import alone, randomised
from tests.reducers.support import case, on_ranks
from tests.sharded.layers import LAYERS, NAMES, edges, with_mesh
from tests.sharded.support import WIDTH, assemblies, assert_equal, both, make_data, output_and_gradients
from tests.support.docs import PAGES
from tests.support.graphs import Case

HAS_TORCH_SPARSE = importlib.util.find_spec("torch_sparse") is not None
ASSEMBLING = {"GPSConv", "HEATConv", "PANConv", "WLConv"}


def compare(make, call, data, graph):
    """Returns the warnings about assembled operands."""
    torch.manual_seed(0)
    model = randomised(make())
    expected = output_and_gradients(model, call, data)
    with assemblies() as warned:
        actual = output_and_gradients(model, call, graph)
    assert_equal(actual, expected, graph)
    return warned


def compare_layers(world, names):
    data, graph = both(world, "2x3", with_mesh(make_data()))
    for name in names:
        with case(name):
            assert bool(compare(*LAYERS[name], data, graph)) == (name in ASSEMBLING)


@pytest.mark.parametrize("half", [0, 1])
def test_layers_equal_pyg_in_output_and_gradients_on_a_2x3_grid(ranks, half):
    ranks.run(6, compare_layers, [name for name in list(LAYERS)[half::2] if HAS_TORCH_SPARSE or name != "PANConv"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"PANConv"}))
def test_layers_equal_pyg_on_a_gpu(name):
    grid, data = dgcn.Grid(LocalCommunicator(torch.device("cuda", 0))), with_mesh(make_data())
    graph, (make, call) = dgcn.distribute(data, grid), LAYERS[name]
    compare(lambda: make().to(grid.device), call, data.to(grid.device), graph)


def without_edge_features(layer):
    if hasattr(layer, "edge_dim"):
        layer.edge_dim = None
    return layer


def test_the_manual_says_what_becomes_of_each_layer():
    rows = re.findall(
        r"^\| (Fused|Generic|Generic, with assembly|Refused) \| (.*?) \|", PAGES["layers.md"].read_text(), re.M
    )
    listed = {name: kind for kind, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert sorted(listed) == sorted(NAMES) and len(LAYERS) >= 55
    for name, kind in listed.items():
        if name not in LAYERS:
            assert kind == "Refused", name
        elif isinstance(dgcn.convert(without_edge_features(LAYERS[name][0]()), alone()), Fused):
            assert kind == "Fused", name
        else:
            assert kind == "Generic" + ", with assembly" * (name in ASSEMBLING), name


class Own(pyg.MessagePassing):
    """With edge features, messages from both ends, and several aggregations."""

    def __init__(self):
        super().__init__(aggr=["mean", "max", pyg.SoftmaxAggregation(learn=True)])
        self.lin = torch.nn.Linear(2 * WIDTH + 2, 3)

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i, x_j, edge_attr):
        return self.lin(torch.cat([x_i, x_j - x_i, edge_attr], 1))


def autoencoder(model, d):
    z = model.encode(d.x, d.edge_index)
    return model.recon_loss(z, d.edge_index, d.edge_index.flip(0)[:, ::2] // 2)


def infomax():
    def corruption(x, edge_index):
        return x[torch.randperm(x.size(0))], edge_index

    return pyg.DeepGraphInfomax(4, pyg.GCNConv(WIDTH, 4), lambda z, *_, **__: z.mean(0).sigmoid(), corruption)


def corrected(model, d):
    scores = model.correct(d.x[:, :3].detach().softmax(1), d.y[d.train_mask], d.train_mask, d.edge_index)
    return model.smooth(scores, d.y[d.train_mask], d.train_mask, d.edge_index) * d.x[:, :3]


MODELS = [
    (Own, lambda model, d: model(d.x, d.edge_index, d.edge_attr)),
    (lambda: pyg.SAGEConv(WIDTH, 2), lambda layer, d: layer(d.x, EdgeIndex(d.edge_index))),
    (lambda: pyg.GAE(pyg.GCNConv(WIDTH, 4)), autoencoder),
    (infomax, lambda model, d: model.loss(*model(d.x, d.edge_index))),
    (lambda: pyg.LabelPropagation(3, 0.9), lambda model, d: model(d.y, d.edge_index, d.train_mask) * d.x[:, :3]),
    (lambda: pyg.CorrectAndSmooth(2, 0.8, 2, 0.7), corrected),
    (lambda: pyg.CorrectAndSmooth(2, 0.8, 2, 0.7, autoscale=False, scale=2), corrected),
    (lambda: pyg.GAT(WIDTH, 4, 2, 3, heads=2, norm="graph_norm", jk="lstm"), edges),
    (lambda: torch.nn.Sequential(pyg.PairNorm(), pyg.LayerNorm(WIDTH), pyg.InstanceNorm(WIDTH)), lambda m, d: m(d.x)),
]


@on_ranks(3)
def test_models_equal_pyg(world):
    data, graph = both(world)
    for index, (make, call) in enumerate(MODELS):
        with case(index):
            warned = compare(make, call, data, graph)
            assert not warned or index >= 7, warned


@pytest.mark.filterwarnings("ignore:Sparse")
@on_ranks(3)
def test_layers_take_adj_t_in_each_form(world):
    for layout in [torch.sparse_csr, torch.sparse_coo, *[None] * HAS_TORCH_SPARSE]:
        data = Case(features=WIDTH, weighted=True).build().as_pyg()
        data, graph = both(world, data=T.ToSparseTensor(layout=layout)(data))
        makers = [lambda: pyg.GCNConv(WIDTH, 4), lambda: pyg.GINConv(torch.nn.Tanh()), lambda: pyg.GATConv(WIDTH, 2)]
        for make in makers + [lambda: pyg.SAGEConv(WIDTH, 4)] * (layout != torch.sparse_coo):
            with case(layout, make()):
                warned = compare(make, lambda layer, d: layer(d.x, d.adj_t), data, graph)
                assert not warned or make is makers[-1]  # it puts its coefficients into a sparse matrix


@on_ranks(1, 4)
def test_a_typed_graph_runs_to_hetero_and_lazy_layers(world):
    torch.manual_seed(0)
    data = HeteroData(user={"x": torch.randn(13, 3)}, item={"x": torch.randn(20, 5)}, shop={"x": torch.randn(13, 2)})
    for source, destination in (("user", "item"), ("shop", "item"), ("user", "user")):
        ends = [torch.randint(data[name].num_nodes, (40,)) for name in (source, destination)]
        data[source, "to", destination].edge_index = torch.stack(ends)
    data, graph = both(world, data=T.ToUndirected()(data))
    assert isinstance(graph, HeteroData) and graph.metadata() == data.metadata()
    results = []
    for one in (data, graph):
        torch.manual_seed(1)
        model = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 4, 2), one.metadata())
        model = model if one is data else dgcn.wrap(model, graph.grid)
        out = model(one.x_dict, one.edge_index_dict)
        sum(rows.square().mean() for rows in out.values()).backward()
        results.append([out, [parameter.grad for parameter in model.parameters()]])
    assert_equal(results[1], results[0], graph)
    data["user", "item"].edge_index[1, 0] = 20
    with pytest.raises(dgcn.DataError, match="names item 20 of 20"):
        dgcn.distribute(data, graph.grid)


@pytest.mark.skipif(not importlib.util.find_spec("torch_scatter"), reason="needs torch-scatter")
@on_ranks(2)
def test_a_compiled_extension_reads_and_writes_assembled_operands(world):
    from torch_scatter import scatter_max

    def call(_, d):
        out = d.pos[:, :2].clone()
        scatter_max(d.edge_attr.detach(), d.edge_index[1], 0, out)
        return out * scatter_max(d.edge_attr, d.edge_index[0], 0, dim_size=len(out))[0]

    assert compare(torch.nn.Identity, call, *both(world))[0].startswith("scatter_max at")


@on_ranks(1, 4)
def test_propagate_is_the_differentiable_product(world):
    data, graph = both(world)
    layers = {"sum": pyg.SimpleConv(), "mean": pyg.SimpleConv("mean"), "gcn": pyg.APPNP(1, 0)}
    for aggr, layer in layers.items():
        expected = output_and_gradients(layer, lambda layer, d: layer(d.x, d.edge_index, d.edge_weight), data)
        assert_equal(
            output_and_gradients(layer, lambda _, d, aggr=aggr: d.propagate(d.x, aggr), graph), expected, graph
        )
        graph.propagate(graph.x, aggr).zero_()
        assert_equal(graph.propagate(graph.x, aggr), expected[0].detach(), graph)
    with pytest.raises(dgcn.UsageError, match="not 'max'"):
        graph.propagate(graph.x, "max")
