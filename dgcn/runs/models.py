"""The model that the flags describe."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dgcn.config.model import ModelOptions
from dgcn.nn import GCN, GCNII, GIN, APPNPNet, GraphSAGE

AnyModel = GCN | GraphSAGE | GIN | APPNPNet | GCNII

_CLASSES: dict[str, type[AnyModel]] = {"gcn": GCN, "sage": GraphSAGE, "gin": GIN, "appnp": APPNPNet, "gcn2": GCNII}
_KEYWORDS = {"activation": "act", "hops": "K", "normalize_adjacency": "normalize"}
"""Each flag of the architecture is passed to the class. These go by PyG's names there, and the others by their own."""


def make_model(options: ModelOptions, features: int, outputs: int, seed: int) -> AnyModel:
    """On the CPU, with initial weights that depend on the seed alone."""
    given = {_KEYWORDS.get(name, name): value for name, value in options.architecture().items()}
    kind, hidden, layers = _CLASSES[given.pop("model")], given.pop("hidden"), given.pop("layers")
    keywords: dict[str, Any] = {"input_dropout": options.input_dropout, "recompute": options.recompute}
    keywords |= {name: None if value == "none" else value for name, value in given.items()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = kind(features, hidden, layers, outputs, options.dropout, **keywords)
        if options.init == "uniform":
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    nn.init.uniform_(parameter)
    return model


def keeps_features(options: ModelOptions) -> bool:
    """False if the model reads the features only through its first product, which may then overwrite them."""
    return options.model != "gcn" or options.residual or options.input_dropout > 0
