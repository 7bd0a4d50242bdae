"""One GCN as each peer would write it. All take the normalised adjacency ready-made, outside the timing."""

import warnings
from collections.abc import Callable

import scipy.sparse as sp
import torch
from torch import Tensor, nn

Layer = tuple[Tensor, Tensor]
"""A weight [outputs, inputs] and a bias."""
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

    convs = nn.ModuleList(GCNConv(weight.shape[1], len(weight), normalize=False) for weight, _ in layers)
    for conv, (weight, bias) in zip(convs, layers, strict=True):
        conv.load_state_dict({"lin.weight": weight, "bias": bias})
    convs.to(x.device)
    return _stack(x, [lambda h, conv=conv: conv(h, adjacency) for conv in convs]), list(convs.parameters())


def dgl_graph_conv(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Model:
    import dgl
    from dgl.nn import GraphConv

    # GraphConv scales by the degrees itself, and its fastest kernels take no edge values.
    offsets, sources = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
    # Edge ids are optional, but LIBXSMM's path reads them anyway once the operand outgrows the last-level cache.
    arrays = offsets, sources, torch.arange(matrix.nnz, dtype=torch.int32)
    graph = dgl.graph(("csc", arrays), num_nodes=len(x), idtype=torch.int32).formats(["csr", "csc"]).to(x.device)
    graph.create_formats_()
    convs = nn.ModuleList(GraphConv(weight.shape[1], len(weight), allow_zero_in_degree=True) for weight, _ in layers)
    for conv, (weight, bias) in zip(convs, layers, strict=True):
        conv.load_state_dict({"weight": weight.t(), "bias": bias})
    convs.to(x.device)
    return _stack(x, [lambda h, conv=conv: conv(graph, h) for conv in convs]), list(convs.parameters())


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
    learned = [tuple(nn.Parameter(tensor.to(x.device)) for tensor in layer) for layer in layers]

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
    "PyG, torch CSR": pyg_on_csr,
    "PyG, torch-sparse": pyg_on_torch_sparse,
    "DGL": dgl_graph_conv,
    "Hand-tuned torch": hand_tuned_torch,
}
