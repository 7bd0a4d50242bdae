"""The model that the flags describe."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.nn import (
    GAT,
    GCN,
    GCNII,
    GIN,
    APPNPNet,
    GraphSAGE,
    GraphTransformer,
    LightGCN,
    PerceptronDecoder,
)
from dgcn.nn.baseline import Perceptron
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
    "mlp": Perceptron,
}
_KEYWORDS = {"activation": "act", "hops": "K", "normalize_adjacency": "normalize"}
"""Each flag of the architecture is passed to the class. These go by PyG's names there, and the others by their own."""


def make_model(options: ModelOptions, features: int, classes: int, seed: int) -> Model:
    """On the CPU, with initial weights that depend on the seed alone. It lacks the embedding, which needs a graph.

    With no `classes` it is for links: it gives a vector for each vertex, and holds any perceptron as its `decoder`.
    """
    given = {_KEYWORDS.get(name, name): value for name, value in options.architecture().items()}
    name, hidden, layers, decoder = map(given.pop, ("model", "hidden", "layers", "decoder"))
    width = features + given.pop("embedding_dim")
    keywords: dict[str, Any] = {name: getattr(options, name) for name in ("input_dropout", "edge_dropout")}
    if options.model in ATTENTION:
        keywords |= {"attention_dropout": options.attention_dropout, "output_heads": 1}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "lightgcn":
            model: Model = LightGCN(width, layers, **keywords)
        else:
            keywords |= {name: None if value == "none" else value for name, value in given.items()}
            model = _CLASSES[name](
                width, hidden, layers, classes or hidden, options.dropout, recompute=options.recompute, **keywords
            )
        if decoder == "mlp":
            model.decoder = PerceptronDecoder(model.out_channels, hidden, options.dropout)
        if options.init == "uniform":
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    nn.init.uniform_(parameter)
    return model


def reads_features(options: ModelOptions, schema: Mapping[str, Any]) -> bool:
    """Random features only tell vertices apart, which an embedding does better."""
    are_random = schema["features"]["random_seed"] is not None
    return options.model != "lightgcn" and not (options.embedding_dim and are_random)


def keeps_features(options: ModelOptions) -> bool:
    """False if the model reads the features only through its first product, which may then overwrite them."""
    changes = options.input_dropout or options.edge_dropout or options.embedding_dim
    return options.model != "gcn" or options.residual or bool(changes)


def rehearses_narrowly(options: ModelOptions, classes: int, device: str) -> bool:
    """Whether the model plans with a twin whose hidden layers have one column. That needs the same plans and constant
    products, and takes a fraction of the time. A GPU must compile the real widths, and links have no such twin."""
    is_plain = not (options.is_users or options.embedding_dim or options.model in ATTENTION)
    return is_plain and bool(classes) and device != "cuda"
