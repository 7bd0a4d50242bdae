"""The model that the flags describe."""

from __future__ import annotations

import torch
from torch import nn

from dgcn.nn import GCN
from dgcn.train.model_flags import ModelOptions


def make_model(options: ModelOptions, features: int, outputs: int, seed: int) -> nn.Module:
    """On the CPU, with initial weights that depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = GCN(
            features,
            options.hidden,
            options.layers,
            outputs,
            options.dropout,
            input_dropout=options.input_dropout,
            bias=options.bias,
        )
        if options.init == "uniform":
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    nn.init.uniform_(parameter)
    return model
