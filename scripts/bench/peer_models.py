"""The models as each peer would write them. All take the normalised adjacency, with its loops, outside the timing."""

import re
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

Layer = dict[str, Tensor]
"""The first weights, under PyG's keys."""
Model = tuple[Callable[[float], Tensor], list[nn.Parameter]]
"""The forward pass over the whole graph at a rate of dropout, and what it learns."""


def torch_csr(matrix: sp.csr_matrix, index_type: torch.dtype, device: torch.device) -> Tensor:
    offsets, columns = (torch.from_numpy(array).to(index_type) for array in (matrix.indptr, matrix.indices))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.sparse_csr_tensor(offsets, columns, torch.from_numpy(matrix.data), matrix.shape).to(device)


def pyg_on_csr(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    return _pyg(torch_csr(matrix, torch.int64, x.device), x, layers)


def pyg_on_torch_sparse(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    from torch_sparse import SparseTensor

    return _pyg(SparseTensor.from_scipy(matrix).to(x.device), x, layers)


def _pyg(adjacency: object, x: Tensor, layers: list[Layer]) -> Model:
    from torch_geometric.nn import GCNConv

    convs = [GCNConv(*reversed(layer["lin.weight"].shape), normalize=False) for layer in layers]
    return _loaded(convs, layers, x, lambda conv, h: conv(h, adjacency))


def pyg_attention(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    from torch_geometric.nn import GATConv, GATv2Conv

    edges = torch.from_numpy(np.stack(matrix.nonzero()[::-1])).long().to(x.device)
    convs = [(GATv2Conv if "att" in layer else GATConv)(*_sizes(layer), add_self_loops=False) for layer in layers]
    return _loaded(convs, layers, x, lambda conv, h: conv(h, edges))


def _sizes(layer: Layer) -> tuple[int, int, int]:
    """Of an attention layer: its inputs, the width of a head, and its heads."""
    weight, vector = (
        (layer["lin_l.weight"], layer["att"]) if "att" in layer else (layer["lin.weight"], layer["att_src"])
    )
    return weight.shape[1], vector.shape[2], vector.shape[1]


def _loaded(convs: list[nn.Module], states: list[Layer], x: Tensor, call: Callable[..., Tensor]) -> Model:
    for conv, state in zip(convs, states, strict=True):
        conv.load_state_dict(state)
    modules = nn.ModuleList(convs).to(x.device)
    return _stack(x, [partial(call, conv) for conv in modules]), list(modules.parameters())


def _dgl_graph(matrix: sp.csr_matrix, device: torch.device) -> object:
    import dgl

    offsets, sources = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
    # Edge ids are optional, but attention reads them anyway, and so does LIBXSMM's path on a large operand.
    arrays = offsets, sources, torch.arange(matrix.nnz, dtype=torch.int32)
    graph = dgl.graph(("csc", arrays), num_nodes=matrix.shape[0], idtype=torch.int32)
    return graph.to(device)


def dgl_graph_conv(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    from dgl.nn import GraphConv

    # GraphConv scales by the degrees itself, and its fastest kernels take no edge values.
    graph = _dgl_graph(matrix, x.device).formats(["csr", "csc"])
    graph.create_formats_()
    states = [{"weight": layer["lin.weight"].t(), "bias": layer["bias"]} for layer in layers]
    convs = [GraphConv(*state["weight"].shape, allow_zero_in_degree=True) for state in states]
    return _loaded(convs, states, x, lambda conv, h: conv(graph, h))


def dgl_attention(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    from dgl.nn import GATConv, GATv2Conv

    graph, is_v2 = _dgl_graph(matrix, x.device), "att" in layers[0]
    graph.create_formats_()
    names = {"lin": "fc", "att_src": "attn_l", "att_dst": "attn_r", "lin_l": "fc_src", "lin_r": "fc_dst", "att": "attn"}
    names["bias"] = "shift" if is_v2 else "bias"
    states = [{re.sub(r"^\w+", lambda name: names[name[0]], key): layer[key] for key in layer} for layer in layers]
    convs = [(GATv2Conv if is_v2 else GATConv)(*_sizes(layer), allow_zero_in_degree=True) for layer in layers]
    if not is_v2:
        return _loaded(convs, states, x, lambda conv, h: conv(graph, h).flatten(1))
    for conv, state in zip(convs, states, strict=True):  # DGL's GATv2Conv has no bias on its output.
        conv.shift = nn.Parameter(torch.empty_like(state["shift"]))
    return _loaded(convs, states, x, lambda conv, h: conv(graph, h).flatten(1) + conv.shift)


class _SymmetricProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, adjacency: Tensor, x: Tensor) -> Tensor:
        ctx.adjacency = adjacency
        return adjacency @ x

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.adjacency @ gradient


def hand_tuned_torch(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    """int32 CSR, the first product computed once, the narrow side aggregated, and no transposition in backward."""
    adjacency = torch_csr(matrix, torch.int32, x.device)
    learned = [tuple(nn.Parameter(layer[key].to(x.device)) for key in ("lin.weight", "bias")) for layer in layers]

    def convolve(h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight.shape[1] <= len(weight):
            return nn.functional.linear(_SymmetricProduct.apply(adjacency, h), weight, bias)
        return _SymmetricProduct.apply(adjacency, h @ weight.t()) + bias

    steps = [lambda h: nn.functional.linear(h, *learned[0])]
    steps += [lambda h, layer=layer: convolve(h, *layer) for layer in learned[1:]]
    return _stack(adjacency @ x, steps), [parameter for layer in learned for parameter in layer]


def _stack(x: Tensor, steps: list[Callable[[Tensor], Tensor]]) -> Callable[[float], Tensor]:
    def forward(dropout: float) -> Tensor:
        h = steps[0](x)
        for step in steps[1:]:
            h = step(nn.functional.dropout(h.relu_(), dropout))
        return h

    return forward


PEERS = {
    "PyG, torch CSR": {"gcn": pyg_on_csr},
    "PyG, torch-sparse": {"gcn": pyg_on_torch_sparse},
    "PyG, edge_index": {"gat": pyg_attention, "gatv2": pyg_attention},
    "DGL": {"gcn": dgl_graph_conv, "gat": dgl_attention, "gatv2": dgl_attention},
    "Hand-tuned torch": {"gcn": hand_tuned_torch},
}
