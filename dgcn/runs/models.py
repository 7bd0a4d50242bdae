"""The model that the flags describe."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dgcn.config.model import ModelOptions
from dgcn.nn import GCN, GCNII, GIN, APPNPNet, GraphSAGE

AnyModel = GCN | GraphSAGE | GIN | APPNPNet | GCNII


def make_model(options: ModelOptions, features: int, outputs: int, seed: int) -> AnyModel:
    """On the CPU, with initial weights that depend on the seed alone."""
    stack = {"residual": options.residual, "act": None if options.activation == "none" else "relu"}
    recipes: dict[str, tuple[type[AnyModel], dict[str, Any]]] = {
        "gcn": (GCN, {**stack, "bias": options.bias, "normalize": options.normalize_adjacency}),
        "sage": (GraphSAGE, {**stack, "bias": options.bias}),
        "gin": (GIN, stack),
        "appnp": (APPNPNet, {"K": options.hops, "alpha": options.alpha}),
        "gcn2": (GCNII, {"alpha": options.alpha, "theta": options.theta}),
    }
    kind, particular = recipes[options.model]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = kind(
            features,
            options.hidden,
            options.layers,
            outputs,
            options.dropout,
            norm=None if options.norm == "none" else options.norm,
            input_dropout=options.input_dropout,
            recompute=options.recompute,
            **particular,
        )
        if options.init == "uniform":
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    nn.init.uniform_(parameter)
    return model


def keeps_features(options: ModelOptions) -> bool:
    """False if the model reads the features only through its first product, which may then overwrite them."""
    return options.model != "gcn" or options.residual or options.input_dropout > 0
