"""Every model of `dgcn train` in plain PyG, so that trained weights can be used without dgcn.

model = load_run("runs/my-run")
outputs = model(data.x, data.edge_index)

For links, the outputs z are the vertices' vectors, and a pair's score is (z[u] * z[v]).sum(-1), or for `--decoder mlp`
model.decoder(z[u] * z[v]). An embedding's rows are the vertices in the order of their ids.
"""

import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch_geometric import nn as pyg

NORMS = {"none": (None, {}), "batch": ("batch_norm", {}), "layer": ("layer_norm", {"mode": "node"})}
ATTENTION = {"gat": pyg.GATConv, "gatv2": pyg.GATv2Conv, "transformer": pyg.TransformerConv}


def load_run(run):
    config = json.loads(Path(run, "config.json").read_text())
    graph = json.loads(Path(run, "summary.json").read_text())["graph"]
    weights = load_file(Path(run, "model.safetensors"))
    features, width = graph["num_features"], config.get("embedding_dim", 0)
    are_random = json.loads(Path(run, "run.json").read_text())["schema"]["features"]["random_seed"] is not None
    features *= not (config["model"] == "lightgcn" or (width and are_random))
    model = make_pyg_model(config, features + width, graph["num_classes"] or config["hidden"])
    if width:
        model.embedding = nn.Embedding(graph["num_vertices"], width)
        model.register_forward_pre_hook(partial(with_embedding, features > 0))
    if config.get("decoder") == "mlp":
        hidden, inputs = weights["decoder.lins.0.weight"].shape
        model.decoder = pyg.MLP([inputs, hidden, 1], norm=None)
    scaling = {name: weights.pop(name) for name in list(weights) if name.startswith("scaling.")}
    model.load_state_dict(weights)
    return (Rescaled(model, scaling) if scaling else model).eval()


def with_embedding(reads_features, model, arguments):
    x, *edges = arguments
    return torch.cat([x, model.embedding.weight], 1) if reads_features else model.embedding.weight, *edges


class Rescaled(nn.Module):
    """Takes features, and gives targets, in the units of the user's tables."""

    def __init__(self, model, scaling):
        super().__init__()
        self.model = model
        for name, neutral in (("feature_mean", 0), ("feature_scale", 1), ("target_mean", 0), ("target_scale", 1)):
            self.register_buffer(name, torch.as_tensor(scaling.get(f"scaling.{name}", neutral)))

    def forward(self, x, *edges, **options):
        outputs = self.model((x - self.feature_mean) / self.feature_scale, *edges, **options)
        return outputs * self.target_scale + self.target_mean


def make_pyg_model(config, features, outputs):
    """`config` maps the names of flags to their values. The caller applies any dropout on the features or the edges."""
    if config["model"] == "lightgcn":
        return LightGCN(config)
    if config["model"] in ("appnp", "gcn2"):
        return (APPNPNet if config["model"] == "appnp" else GCNII)(config, features, outputs)
    if config["residual"]:
        return Residual(config, features, outputs)
    return make_stack(config, features, outputs)


def make_stack(config, features, outputs):
    kind, options = {
        "gcn": (pyg.GCN, {"bias": config["bias"], "normalize": config["normalize_adjacency"]}),
        "sage": (pyg.GraphSAGE, {"bias": config["bias"], "aggr": config.get("aggr", "mean")}),
        "gin": (pyg.GIN, {}),
    }.get(config["model"], (pyg.GAT, {}))
    norm, norm_kwargs = NORMS[config["norm"]]
    act = "relu" if config["activation"] == "relu" else None
    sizes = features, config["hidden"], config["layers"], outputs
    model = kind(*sizes, dropout=config["dropout"], act=act, norm=norm, norm_kwargs=norm_kwargs, **options)
    if config["model"] in ATTENTION:
        model.convs = nn.ModuleList(make_attention(config, conv, conv is model.convs[-1]) for conv in model.convs)
    return model


def make_attention(config, like, is_last):
    """The output layer has one head, where PyG's own GAT averages several."""
    heads = 1 if is_last and not config["residual"] else config["heads"]
    sizes = like.in_channels, like.out_channels // heads, heads
    return ATTENTION[config["model"]](*sizes, dropout=config["attention_dropout"], bias=config["bias"])


def make_norms(config, count):
    kind = {"none": nn.Identity, "batch": pyg.BatchNorm, "layer": nn.LayerNorm}[config["norm"]]
    return nn.ModuleList(kind(config["hidden"]) for _ in range(count))


class Residual(nn.Module):
    def __init__(self, config, features, outputs):
        super().__init__()
        self.lin_in = nn.Linear(features, config["hidden"])
        self.convs = make_stack(config, config["hidden"], config["hidden"]).convs
        self.norms = make_norms(config, config["layers"] + 1)
        self.lin_out = nn.Linear(config["hidden"], outputs)
        act = nn.ReLU() if config["activation"] == "relu" else nn.Identity()
        self.activate = nn.Sequential(act, nn.Dropout(config["dropout"]))

    def forward(self, x, edge_index, edge_weight=None):
        weights = () if edge_weight is None else (edge_weight,)
        x = self.lin_in(x)
        for conv, norm in zip(self.convs, self.norms[:-1], strict=True):
            x = x + conv(self.activate(norm(x)), edge_index, *weights)
        return self.lin_out(self.activate(self.norms[-1](x)))


class APPNPNet(nn.Module):
    def __init__(self, config, features, outputs):
        super().__init__()
        norm, norm_kwargs = NORMS[config["norm"]]
        widths = [features, *[config["hidden"]] * (config["layers"] - 1), outputs]
        self.mlp = pyg.MLP(widths, dropout=float(config["dropout"]), norm=norm, norm_kwargs=norm_kwargs)
        self.prop = pyg.APPNP(config["hops"], config["alpha"])

    def forward(self, x, edge_index, edge_weight=None):
        return self.prop(self.mlp(x), edge_index, edge_weight)


class LightGCN(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.convs = nn.ModuleList(pyg.LGConv() for _ in range(config["layers"]))

    def forward(self, x, edge_index, edge_weight=None):
        layers = [x]
        for conv in self.convs:
            layers.append(conv(layers[-1], edge_index, edge_weight))
        return torch.stack(layers).mean(0)


class GCNII(nn.Module):
    def __init__(self, config, features, outputs):
        super().__init__()
        width, depths = config["hidden"], range(1, config["layers"] + 1)
        self.lin_in = nn.Linear(features, width)
        self.convs = nn.ModuleList(pyg.GCN2Conv(width, config["alpha"], config["theta"], depth) for depth in depths)
        self.norms = make_norms(config, config["layers"])
        self.lin_out = nn.Linear(width, outputs)
        self.dropout = nn.Dropout(config["dropout"])

    def forward(self, x, edge_index, edge_weight=None):
        x = x_0 = self.lin_in(x).relu()
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(self.dropout(x), x_0, edge_index, edge_weight)).relu()
        return self.lin_out(self.dropout(x))
