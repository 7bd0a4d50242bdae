"""The models as each peer would write them. All take the normalised adjacency, with its loops, outside the timing."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = dict[str, Tensor]
"""The first weights, under PyG's keys."""
Step = Callable[[Tensor], Tensor]
Layers = tuple[list[Step], list[nn.Parameter]]
"""The graph layers, and what they learn."""


def torch_csr(matrix: sp.csr_matrix, index_type: torch.dtype, device: torch.device) -> Tensor:
    offsets, columns = (torch.from_numpy(array).to(index_type) for array in (matrix.indptr, matrix.indices))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.sparse_csr_tensor(offsets, columns, torch.from_numpy(matrix.data), matrix.shape).to(device)


def _is_sage(layers: list[Layer]) -> bool:
    return "lin_r.weight" in layers[0]


def _edges_for(matrix: sp.csr_matrix, layers: list[Layer]) -> sp.csr_matrix:
    """SAGE takes ones, and no loops. This changes the matrix."""
    if _is_sage(layers):
        matrix.data[:] = 1
        matrix.setdiag(0)
        matrix.eliminate_zeros()
    return matrix


def pyg_on_csr(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
    return _pyg(torch_csr(_edges_for(matrix, layers), torch.int64, x.device), x, layers)


def pyg_on_torch_sparse(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
    from torch_sparse import SparseTensor

    return _pyg(SparseTensor.from_scipy(_edges_for(matrix, layers), not _is_sage(layers)).to(x.device), x, layers)


def _pyg(adjacency: object, x: Tensor, layers: list[Layer]) -> Layers:
    from torch_geometric.nn import GCNConv, SAGEConv

    make, key = (SAGEConv, "lin_l.weight") if _is_sage(layers) else (partial(GCNConv, normalize=False), "lin.weight")
    convs = [make(*reversed(layer[key].shape)) for layer in layers]
    return _loaded(convs, layers, x, lambda conv, h: conv(h, adjacency))


def pyg_attention(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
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


def _loaded(convs: list[nn.Module], states: list[Layer], x: Tensor, call: Callable[..., Tensor]) -> Layers:
    for conv, state in zip(convs, states, strict=True):
        conv.load_state_dict(state)
    modules = nn.ModuleList(convs).to(x.device)
    return [partial(call, conv) for conv in modules], list(modules.parameters())


def _dgl_graph(matrix: sp.csr_matrix, device: torch.device) -> object:
    import dgl

    offsets, sources = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
    # Edge ids are optional, but attention reads them anyway, and so does LIBXSMM's path on a large operand.
    arrays = offsets, sources, torch.arange(matrix.nnz, dtype=torch.int32)
    graph = dgl.graph(("csc", arrays), num_nodes=matrix.shape[0], idtype=torch.int32)
    return graph.to(device)


def dgl_graph_conv(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
    from dgl.nn import GraphConv

    # GraphConv scales by the degrees itself, and its fastest kernels take no edge values.
    graph = _dgl_graph(matrix, x.device).formats(["csr", "csc"])
    graph.create_formats_()
    states = [{"weight": layer["lin.weight"].t(), "bias": layer["bias"]} for layer in layers]
    convs = [GraphConv(*state["weight"].shape, allow_zero_in_degree=True) for state in states]
    return _loaded(convs, states, x, lambda conv, h: conv(graph, h))


def dgl_sage(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
    from dgl.nn import SAGEConv

    graph = _dgl_graph(_edges_for(matrix, layers), x.device).formats(["csr", "csc"])
    graph.create_formats_()
    names = {"lin_l.weight": "fc_neigh.weight", "lin_r.weight": "fc_self.weight", "lin_l.bias": "fc_self.bias"}
    convs = [SAGEConv(*reversed(layer["lin_l.weight"].shape), "mean") for layer in layers]
    states = [{names[key]: tensor for key, tensor in layer.items()} for layer in layers]
    return _loaded(convs, states, x, lambda conv, h: conv(graph, h))


def dgl_attention(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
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


def hand_tuned_torch(matrix: sp.csr_matrix, x: Tensor, layers: list[Layer]) -> Layers:
    """int32 CSR, the first product computed once, the narrow side aggregated, and no transposition in backward."""
    adjacency = torch_csr(_edges_for(matrix, layers), torch.int32, x.device)
    shares = 1 / adjacency.crow_indices().diff().clamp(min=1)[:, None] if _is_sage(layers) else None
    keys = ("lin_l.weight", "lin_l.bias", "lin_r.weight") if _is_sage(layers) else ("lin.weight", "bias")
    learned = [[nn.Parameter(layer[key].to(x.device)) for key in keys] for layer in layers]
    constant: list[Tensor] = []

    def aggregate(h: Tensor) -> Tensor:
        out = _SymmetricProduct.apply(adjacency, h)
        return out if shares is None else out.mul_(shares)

    def convolve(weight: Tensor, bias: Tensor, root: Tensor | None, h: Tensor) -> Tensor:
        if not h.requires_grad:  # the features, whose memory the product takes unless the root reads them
            constant[:] = constant or [aggregate(h) if root is not None else h.set_(aggregate(h))]
            out = functional.linear(constant[0], weight, bias)
        elif weight.shape[1] <= len(weight):
            out = functional.linear(aggregate(h), weight, bias)
        else:
            out = aggregate(h @ weight.t()).add_(bias)
        return out if root is None else out.addmm_(h, root.t())

    steps: list[Step] = [partial(convolve, *[*layer, None][:3]) for layer in learned]
    return steps, [parameter for layer in learned for parameter in layer]


def stack(
    layers_of: Callable[[Tensor, list[Layer]], Layers], x: Tensor, state: dict[str, Tensor]
) -> tuple[Callable[[float], Tensor], list[nn.Parameter]]:
    """A peer's layers among torch's norms, as the keys of `state` say: the forward pass at a rate of dropout, and what
    it learns."""
    parts: dict[str, Layer] = defaultdict(dict)
    for name, tensor in state.items():
        owner, key = re.fullmatch(r"(\w+(?:\.\d+)?)\.(?:module\.)?(.+)", name).groups()
        parts[owner][key] = tensor
    count = sum(owner.startswith("convs") for owner in parts)
    steps, parameters = layers_of(x, [parts.pop(f"convs.{depth}") for depth in range(count)])
    modules: dict[str, Step] = defaultdict(nn.Identity)
    for owner, weights in parts.items():
        kind = nn.Linear if owner.startswith("lin") else nn.BatchNorm1d if "running_var" in weights else nn.LayerNorm
        modules[owner] = module = kind(*reversed(weights["weight"].shape), device=x.device)
        module.load_state_dict(weights)
        parameters += module.parameters()

    def forward(dropout: float) -> Tensor:
        def activate(depth: int, h: Tensor) -> Tensor:
            return functional.dropout(modules[f"norms.{depth}"](h).relu_(), dropout)

        if "lin_in" not in modules:
            h = steps[0](x)
            for depth, step in enumerate(steps[1:]):
                h = step(activate(depth, h))
            return h
        h = modules["lin_in"](x)
        for depth, step in enumerate(steps):
            h = step(activate(depth, h)).add_(h)
        return modules["lin_out"](activate(count, h))

    return forward, parameters


PEERS = {
    "PyG, torch CSR": {"gcn": pyg_on_csr, "sage": pyg_on_csr},
    "PyG, torch-sparse": {"gcn": pyg_on_torch_sparse, "sage": pyg_on_torch_sparse},
    "PyG, edge_index": {"gat": pyg_attention, "gatv2": pyg_attention},
    "DGL": {"gcn": dgl_graph_conv, "sage": dgl_sage, "gat": dgl_attention, "gatv2": dgl_attention},
    "Hand-tuned torch": {"gcn": hand_tuned_torch, "sage": hand_tuned_torch},
}
