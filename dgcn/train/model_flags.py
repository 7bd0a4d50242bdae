"""The flags that say what is learned."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

from dgcn.arguments import at_least


@dataclass(frozen=True)
class ModelOptions:
    model: str = "gcn"
    layers: int = 2
    hidden: int = 256
    dropout: float = 0.5
    input_dropout: float = 0.0
    bias: bool = True
    init: str = "glorot"
    split: int = 0

    def architecture(self) -> dict[str, Any]:
        """The settings that give trained weights their meaning."""
        return {"model": self.model, "layers": self.layers, "hidden": self.hidden, "bias": self.bias}

    def objective(self) -> dict[str, Any]:
        """The settings that give the best score so far its meaning."""
        return {"split": self.split}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    usual = ModelOptions()
    add = parser.add_argument_group("model").add_argument
    add("--model", choices=["gcn"], default=usual.model, help="the architecture (%(default)s)")
    add("--layers", type=at_least(1), default=usual.layers, metavar="N", help="depth (%(default)s)")
    add("--hidden", type=at_least(1), default=usual.hidden, metavar="N", help="hidden width (%(default)s)")
    rate = at_least(0.0, below=1)
    add("--dropout", type=rate, default=usual.dropout, metavar="P", help="between layers (%(default)s)")
    add("--input-dropout", type=rate, default=usual.input_dropout, metavar="P", help="on the features (%(default)s)")
    add("--bias", action=argparse.BooleanOptionalAction, default=usual.bias, help="give each layer a bias (on)")
    add("--init", choices=["glorot", "uniform"], default=usual.init, help="initial weights; uniform is on [0, 1)")
    add("--split", type=at_least(0), default=usual.split, metavar="K", help="which of the graph's splits, from 0")
