"""The flags that say what is learned."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any, Literal

from dgcn._util.arguments import at_least
from dgcn._util.metric_names import METRICS
from dgcn.errors import UsageError

MODELS = ("gcn", "sage", "gin", "appnp", "gcn2")

_ONLY_FOR = {
    "residual": ("gcn", "sage", "gin"),
    "activation": ("gcn", "sage", "gin"),
    "bias": ("gcn", "sage"),
    "normalize_adjacency": ("gcn",),
    "hops": ("appnp",),
    "alpha": ("appnp", "gcn2"),
    "theta": ("gcn2",),
}


@dataclass(frozen=True)
class ModelOptions:
    model: str = "gcn"
    layers: int = 2
    hidden: int = 256
    dropout: float = 0.5
    input_dropout: float = 0.0
    norm: str = "none"
    residual: bool = False
    recompute: bool = False
    hops: int = 10
    alpha: float = 0.1
    theta: float = 0.5
    activation: str = "relu"
    normalize_adjacency: bool = True
    bias: bool = True
    init: str = "glorot"
    split: int = 0
    metric: str = "auto"
    class_weights: str = "none"
    positive_class: str | None = None
    rescale: bool = True

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise UsageError(f"--model is one of {', '.join(MODELS)}, not {self.model!r}")
        for name, models in _ONLY_FOR.items():
            value = getattr(self, name)
            if self.model not in models and value != getattr(ModelOptions, name):
                flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
                raise UsageError(f"{flag} applies to --model {' or '.join(models)}, not to {self.model}")

    @property
    def weighs_edges(self) -> bool:
        return self.model not in ("sage", "gin")

    @property
    def parsed_class_weights(self) -> list[float] | Literal["balanced"] | None:
        if self.class_weights in ("none", "balanced"):
            return None if self.class_weights == "none" else "balanced"
        return [float(weight) for weight in self.class_weights.split(",")]

    def architecture(self) -> dict[str, Any]:
        """The settings that give trained weights their meaning."""
        particular = [name for name, models in _ONLY_FOR.items() if self.model in models]
        return {name: getattr(self, name) for name in ("model", "layers", "hidden", "norm", *particular)}

    def objective(self) -> dict[str, Any]:
        """The settings that give the best score so far its meaning."""
        return {name: getattr(self, name) for name in ("split", "metric", "class_weights", "positive_class", "rescale")}


def _class_weights(text: str) -> str:
    if text in ("none", "balanced"):
        return text
    try:
        return ",".join(str(at_least(0.0)(weight)) for weight in text.split(","))
    except argparse.ArgumentTypeError:
        wanted = "none, balanced, or a weight of at least 0 for each class, such as 1,3.5"
        raise argparse.ArgumentTypeError(f"takes {wanted}, not {text!r}") from None


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, flag: str, text: str, **options: Any) -> None:
        default = getattr(ModelOptions, flag[2:].replace("-", "_"))
        if isinstance(default, bool):
            options["action"] = argparse.BooleanOptionalAction
        shown = ("on" if default else "off") if isinstance(default, bool) else default
        group.add_argument(flag, default=default, help=f"{text} ({shown})", **options)

    count: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
    share: dict[str, Any] = {"type": at_least(0.0, below=1), "metavar": "P"}
    group = parser.add_argument_group("model")
    add(group, "--model", "the architecture", choices=MODELS)
    add(group, "--layers", "depth", **count)
    add(group, "--hidden", "hidden width", **count)
    add(group, "--dropout", "between layers", **share)
    add(group, "--input-dropout", "on the features", **share)
    add(group, "--norm", "before each ReLU; batch statistics cover all ranks", choices=["none", "layer", "batch"])
    add(group, "--residual", "residual blocks between two linear layers")
    add(group, "--recompute", "save memory in deep models by computing activations twice")
    add(group, "--hops", "appnp: propagation steps", **count)
    add(group, "--alpha", "appnp and gcn2: the share of the initial state in each step", **share)
    add(group, "--theta", "gcn2: the strength of the weights against the identity", type=at_least(0.0), metavar="T")
    add(group, "--activation", "between layers", choices=["relu", "none"])
    add(group, "--normalize-adjacency", "gcn: add self-loops and scale by the degrees")
    add(group, "--bias", "give each graph layer a bias")
    add(group, "--init", "initial weights: glorot is as in PyG, uniform is on [0, 1)", choices=["glorot", "uniform"])

    group = parser.add_argument_group("task")
    add(group, "--split", "which of the graph's splits, from 0", type=at_least(0), metavar="K")
    metrics = f"chooses the best weights and governs --patience: {', '.join(METRICS)}"
    add(group, "--metric", metrics, choices=["auto", *METRICS], metavar="NAME")
    add(group, "--class-weights", "balanced, or a weight for each class", type=_class_weights, metavar="W,...")
    group.add_argument("--positive-class", metavar="NAME", help="of two, for the average precision (the rarer)")
    add(group, "--rescale", "learn on standardised targets and table columns; scores keep their units")
