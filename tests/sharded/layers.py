"""How each of PyG's layers is built and called. docs/layers.md must list the same ones."""

import torch
import torch_geometric.nn as pyg
from torch import nn

from tests.sharded.support import VERTICES
from tests.sharded.support import WIDTH as F

NAMES = [name for name in pyg.conv.__all__ if name != "MessagePassing"]
RELATIONS = [("v", "to", "v"), ("v", "from", "v")]


def mlp(inputs, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def edges(layer, d):
    return layer(d.x, d.edge_index)


def weights(layer, d):
    return layer(d.x, d.edge_index, d.edge_weight)


def features(layer, d):
    return layer(d.x, d.edge_index, d.edge_attr)


def types(layer, d):
    return layer(d.x, d.edge_index, d.edge_type)


def start(layer, d):
    return layer(d.x, d.x.cos(), d.edge_index)


def positions(layer, d):
    return layer(d.x, d.pos, d.edge_index)


def typed(layer, d):
    return layer({"v": d.x}, dict(zip(RELATIONS, (d.edge_index, d.edge_index.flip(0)), strict=True)))["v"]


LAYERS = {
    "AGNNConv": (pyg.AGNNConv, edges),
    "APPNP": (lambda: pyg.APPNP(2, 0.2), weights),
    "ARMAConv": (lambda: pyg.ARMAConv(F, 4, 2, 2), weights),
    "AntiSymmetricConv": (lambda: pyg.AntiSymmetricConv(F, num_iters=2), edges),
    "CGConv": (lambda: pyg.CGConv(F, 2, batch_norm=True), features),
    "ChebConv": (lambda: pyg.ChebConv(F, 4, 3), weights),
    "ClusterGCNConv": (lambda: pyg.ClusterGCNConv(F, 4, 0.5), edges),
    "DNAConv": (lambda: pyg.DNAConv(F, 2, 2), lambda m, d: m(torch.stack([d.x, d.x.sin()], 1), d.edge_index)),
    "DirGNNConv": (lambda: pyg.DirGNNConv(pyg.GCNConv(F, 4), 0.3), edges),
    "EGConv": (lambda: pyg.EGConv(F, 4, ["symnorm", "max", "std"], 2, 2), edges),
    "EdgeConv": (lambda: pyg.EdgeConv(mlp(2 * F)), edges),
    "FAConv": (lambda: pyg.FAConv(F), start),
    "FastRGCNConv": (lambda: pyg.FastRGCNConv(F, 4, 3, num_bases=2), types),
    "FeaStConv": (lambda: pyg.FeaStConv(F, 4, 2), edges),
    "FiLMConv": (lambda: pyg.FiLMConv(F, 4, 3), types),
    "GATConv": (lambda: pyg.GATConv(F, 4, 2, edge_dim=2), features),
    "GATv2Conv": (lambda: pyg.GATv2Conv(F, 4, 2, concat=False), edges),
    "GCN2Conv": (lambda: pyg.GCN2Conv(F, 0.2, 0.5, 2), start),
    "GCNConv": (lambda: pyg.GCNConv(F, 4), weights),
    "GENConv": (lambda: pyg.GENConv(F, 4, learn_t=True, msg_norm=True, edge_dim=2), features),
    "GINConv": (lambda: pyg.GINConv(pyg.MLP([F, 5, 4]), train_eps=True), edges),
    "GINEConv": (lambda: pyg.GINEConv(mlp(F), edge_dim=2), features),
    "GMMConv": (lambda: pyg.GMMConv(F, 4, 2, 3), features),
    "GPSConv": (lambda: pyg.GPSConv(F, pyg.GCNConv(F, F), heads=2), edges),
    "GatedGraphConv": (lambda: pyg.GatedGraphConv(8, 2), weights),
    "GeneralConv": (lambda: pyg.GeneralConv(F, 4, 2, directed_msg=False, heads=2, attention=True), features),
    "GraphConv": (lambda: pyg.GraphConv(F, 4), weights),
    "HANConv": (lambda: pyg.HANConv(F, 4, (["v"], RELATIONS), heads=2), typed),
    "HEATConv": (
        lambda: pyg.HEATConv(F, 4, 2, 3, 2, 2, 2, heads=2),
        lambda m, d: m(d.x, d.edge_index, d.node_type, d.edge_type, d.edge_attr),
    ),
    "HGTConv": (lambda: pyg.HGTConv(F, F, (["v"], RELATIONS), heads=2), typed),
    "HeteroConv": (lambda: pyg.HeteroConv({name: pyg.SAGEConv(F, 4) for name in RELATIONS}), typed),
    "HypergraphConv": (lambda: pyg.HypergraphConv(F, 4), edges),
    "LEConv": (lambda: pyg.LEConv(F, 4), weights),
    "LGConv": (pyg.LGConv, weights),
    "MFConv": (lambda: pyg.MFConv(F, 4, 3), edges),
    "MeshCNNConv": (lambda: pyg.MeshCNNConv(F, 4), lambda m, d: m(d.x, d.mesh_index)),
    "MixHopConv": (lambda: pyg.MixHopConv(F, 2, [0, 2]), weights),
    "NNConv": (lambda: pyg.NNConv(F, 4, mlp(2, F * 4)), features),
    "PANConv": (lambda: pyg.PANConv(F, 4, 2), lambda m, d: m(d.x, d.edge_index)[0]),
    "PDNConv": (lambda: pyg.PDNConv(F, 4, 2, 5), features),
    "PNAConv": (
        lambda: pyg.PNAConv(F, 4, ["mean", "min", "max", "std"], ["identity", "amplification"], torch.ones(9), 2, 2),
        features,
    ),
    "PPFConv": (lambda: pyg.PPFConv(mlp(F + 4)), lambda m, d: m(d.x, d.pos, d.pos.cos(), d.edge_index)),
    "PointGNNConv": (lambda: pyg.PointGNNConv(mlp(F, 3), mlp(F + 3), mlp(4, F)), positions),
    "PointNetConv": (lambda: pyg.PointNetConv(mlp(F + 3)), positions),
    "PointTransformerConv": (lambda: pyg.PointTransformerConv(F, 4), positions),
    "RGATConv": (lambda: pyg.RGATConv(F, 4, 3, heads=2), types),
    "RGCNConv": (lambda: pyg.RGCNConv(F, 4, 3), types),
    "ResGatedGraphConv": (lambda: pyg.ResGatedGraphConv(F, 4, edge_dim=2), features),
    "SAGEConv": (lambda: pyg.SAGEConv(F, 4), edges),
    "SGConv": (lambda: pyg.SGConv(F, 4, 2), weights),
    "SSGConv": (lambda: pyg.SSGConv(F, 4, 0.2, 2), weights),
    "SignedConv": (lambda: pyg.SignedConv(F, 4, True), lambda m, d: m(d.x, d.edge_index[:, :90], d.edge_index[:, 90:])),
    "SimpleConv": (lambda: pyg.SimpleConv(combine_root="self_loop"), weights),
    "SuperGATConv": (lambda: pyg.SuperGATConv(F, 4, 2).eval(), edges),
    "TAGConv": (lambda: pyg.TAGConv(F, 4, 2), weights),
    "TransformerConv": (lambda: pyg.TransformerConv(F, 4, 2, beta=True, edge_dim=2), features),
    "WLConv": (pyg.WLConv, lambda m, d: m(d.y, d.edge_index)[:, None] * d.x),
    "WLConvContinuous": (pyg.WLConvContinuous, weights),
}


def with_mesh(data):
    """MeshCNN wants four neighbours for each row, in order."""
    rows = torch.arange(VERTICES).repeat_interleave(4)
    data.mesh_index = torch.stack([(rows + torch.arange(1, 5).repeat(VERTICES)) % VERTICES, rows])
    return data
