"""Every model of `dgcn train` in plain PyG, under the same keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg

Config = Mapping[str, Any]
"""The values of dgcn's flags, by name."""

NORMS: dict[str, tuple[str | None, dict[str, str]]] = {
    "none": (None, {}),
    "batch": ("batch_norm", {}),
    "layer": ("layer_norm", {"mode": "node"}),
}
ATTENTION = {"gat": pyg.GATConv, "gatv2": pyg.GATv2Conv, "transformer": pyg.TransformerConv}


def make_pyg_model(config: Config, features: int, outputs: int) -> nn.Module:
    """The caller applies any dropout on the features or the edges."""
    if config["model"] == "lightgcn":
        return LightGCN(config)
    if config["model"] in ("appnp", "gcn2"):
        return (APPNPNet if config["model"] == "appnp" else GCNII)(config, features, outputs)
    if config["residual"]:
        return Residual(config, features, outputs)
    return make_stack(config, features, outputs)


def make_stack(config: Config, features: int, outputs: int) -> Any:
    kind, options = {
        "gcn": (pyg.GCN, {"bias": config["bias"], "normalize": config["normalize_adjacency"]}),
        "sage": (pyg.GraphSAGE, {"bias": config["bias"], "aggr": config["aggr"]}),
        "gin": (pyg.GIN, {}),
        "mlp": (pyg.GCN, {}),
    }.get(config["model"], (pyg.GAT, {}))
    norm, norm_kwargs = NORMS[config["norm"]]
    act = "relu" if config["activation"] == "relu" else None
    sizes = features, config["hidden"], config["layers"], outputs
    model = kind(*sizes, dropout=config["dropout"], act=act, norm=norm, norm_kwargs=norm_kwargs, **options)
    if config["model"] in ATTENTION:
        model.convs = nn.ModuleList(make_attention(config, conv, conv is model.convs[-1]) for conv in model.convs)
    if config["model"] == "mlp":
        model.convs = nn.ModuleList(Linear(conv.in_channels, conv.out_channels, config["bias"]) for conv in model.convs)
    return model


class Linear(nn.Linear):
    """Stands where a graph layer would, and ignores the edges."""

    def forward(self, input: Tensor, *edges: Any, **weights: Any) -> Tensor:
        return super().forward(input)


def make_attention(config: Config, like: Any, is_last: bool) -> nn.Module:
    """The output layer has one head, where PyG's own GAT averages several."""
    heads = 1 if is_last and not config["residual"] else config["heads"]
    sizes = like.in_channels, like.out_channels // heads, heads
    return ATTENTION[config["model"]](*sizes, dropout=config["attention_dropout"], bias=config["bias"])


def make_norms(config: Config, count: int) -> nn.ModuleList:
    kind = {"none": nn.Identity, "batch": pyg.BatchNorm, "layer": nn.LayerNorm}[config["norm"]]
    return nn.ModuleList(kind(config["hidden"]) for _ in range(count))


class Residual(nn.Module):
    def __init__(self, config: Config, features: int, outputs: int) -> None:
        super().__init__()
        self.lin_in = nn.Linear(features, config["hidden"])
        self.convs = make_stack(config, config["hidden"], config["hidden"]).convs
        self.norms = make_norms(config, config["layers"] + 1)
        self.lin_out = nn.Linear(config["hidden"], outputs)
        act = nn.ReLU() if config["activation"] == "relu" else nn.Identity()
        self.activate = nn.Sequential(act, nn.Dropout(config["dropout"]))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        weights = () if edge_weight is None else (edge_weight,)
        x = self.lin_in(x)
        for conv, norm in zip(self.convs, self.norms[:-1], strict=True):
            x = x + conv(self.activate(norm(x)), edge_index, *weights)
        return self.lin_out(self.activate(self.norms[-1](x)))


class APPNPNet(nn.Module):
    def __init__(self, config: Config, features: int, outputs: int) -> None:
        super().__init__()
        norm, norm_kwargs = NORMS[config["norm"]]
        widths = [features, *[config["hidden"]] * (config["layers"] - 1), outputs]
        self.mlp = pyg.MLP(widths, dropout=float(config["dropout"]), norm=norm, norm_kwargs=norm_kwargs)
        self.prop = pyg.APPNP(config["hops"], config["alpha"])

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        return self.prop(self.mlp(x), edge_index, edge_weight)


class LightGCN(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.convs = nn.ModuleList(pyg.LGConv() for _ in range(config["layers"]))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        layers = [x]
        for conv in self.convs:
            layers.append(conv(layers[-1], edge_index, edge_weight))
        return torch.stack(layers).mean(0)


class GCNII(nn.Module):
    def __init__(self, config: Config, features: int, outputs: int) -> None:
        super().__init__()
        width, depths = config["hidden"], range(1, config["layers"] + 1)
        self.lin_in = nn.Linear(features, width)
        self.convs = nn.ModuleList(pyg.GCN2Conv(width, config["alpha"], config["theta"], depth) for depth in depths)
        self.norms = make_norms(config, config["layers"])
        self.lin_out = nn.Linear(width, outputs)
        self.dropout = nn.Dropout(config["dropout"])

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x = x_0 = self.lin_in(x).relu()
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(self.dropout(x), x_0, edge_index, edge_weight)).relu()
        return self.lin_out(self.dropout(x))
