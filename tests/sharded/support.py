"""Each rank runs the same lines on a PyG `Data` and on its distributed form, and compares them itself."""

import copy
import warnings
from contextlib import contextmanager

import torch

import dgcn
from dgcn.sharded import ShardedTensor
from tests.support.graphs import Case

VERTICES, WIDTH, CLASSES = 41, 6, 3


def make_data(vertices=VERTICES, edges=160, seed=0):
    """Directed, with self-loops, repeated edges and isolated vertices."""
    data = Case(vertices, edges, WIDTH, CLASSES, seed=seed).build().as_pyg()
    generator = torch.Generator().manual_seed(seed)
    edges = torch.cat([data.edge_index, data.edge_index[:, ::9], torch.tensor([[1, 2], [1, 2]])], 1)
    data.edge_index = edges[:, torch.randperm(edges.shape[1], generator=generator)]
    data.edge_weight = torch.rand(data.num_edges, generator=generator) + 0.1
    data.edge_attr = torch.rand(data.num_edges, 2, generator=generator)
    data.edge_type = torch.randint(3, (data.num_edges,), generator=generator)
    data.node_type = torch.randint(2, (vertices,), generator=generator)
    data.pos = torch.randn(vertices, 3, generator=generator)
    return data


def both(world, shape=None, data=None, **options):
    data = make_data() if data is None else data
    return data, dgcn.distribute(data, dgcn.Grid(world, shape), **options)


@contextmanager
def assemblies():
    """The list of the warnings about assembled operands, complete when the block ends."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(one.message) for one in caught if one.category is dgcn.AssemblyWarning]


def plain(value, graph):
    if isinstance(value, dict):
        return {key: plain(member, graph) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member, graph) for member in value]
    return graph.gather(value.detach()) if isinstance(value, ShardedTensor) else value


def assert_equal(actual, expected, graph, what="", tolerance=1e-4):
    """To `tolerance` of the largest expected value, or of one."""
    actual, expected = plain(actual, graph), plain(expected, graph)
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(expected) if torch.is_tensor(leaf) and leaf.numel()]
    scale = max([1, *(leaf.detach().double().nan_to_num(0, 0, 0).abs().max().item() for leaf in leaves)])
    exact = not any(leaf.is_floating_point() for leaf in leaves) and leaves
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0 if exact else tolerance * scale, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


def probe(out):
    """A scalar that weighs every element differently."""
    return (out * torch.arange(out.numel(), device=out.device).view(out.shape).sin()).sum()


def output_and_gradients(model, call, data):
    """Of a copy of the model, and of the features and edge features."""
    model, data = copy.deepcopy(model), copy.copy(data)
    inputs = {name: data[name].clone().requires_grad_() for name in ("x", "edge_attr") if name in data}
    data.update(inputs)
    torch.manual_seed(1)
    out = call(model, data)
    probe(out).backward()
    gradients = {name: tensor.grad for name, tensor in (*model.named_parameters(), *inputs.items())}
    return out, {name: gradient for name, gradient in gradients.items() if gradient is not None}
