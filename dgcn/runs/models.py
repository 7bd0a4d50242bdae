"""The model that the flags describe."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.nn import GAT, GCN, GCNII, GIN, APPNPNet, GraphSAGE, GraphTransformer
from dgcn.nn.models import Model

_CLASSES: dict[str, Callable[..., Model]] = {
    "gcn": GCN,
    "sage": GraphSAGE,
    "gin": GIN,
    "gat": GAT,
    "gatv2": partial(GAT, v2=True),
    "transformer": GraphTransformer,
    "appnp": APPNPNet,
    "gcn2": GCNII,
}
_KEYWORDS = {"activation": "act", "hops": "K", "normalize_adjacency": "normalize"}
"""Each flag of the architecture is passed to the class. These go by PyG's names there, and the others by their own."""


def make_model(options: ModelOptions, features: int, outputs: int, seed: int) -> Model:
    """On the CPU, with initial weights that depend on the seed alone."""
    given = {_KEYWORDS.get(name, name): value for name, value in options.architecture().items()}
    kind, hidden, layers = _CLASSES[given.pop("model")], given.pop("hidden"), given.pop("layers")
    keywords: dict[str, Any] = {name: getattr(options, name) for name in ("input_dropout", "edge_dropout", "recompute")}
    if options.model in ATTENTION:
        keywords |= {"attention_dropout": options.attention_dropout, "output_heads": 1}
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
    return options.model != "gcn" or options.residual or options.input_dropout > 0 or options.edge_dropout > 0
