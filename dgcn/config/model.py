"""The flags that say what is learned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dgcn._util.arguments import COUNT, ON_OFF, POSITIVE, Value, at_least, one_of
from dgcn._util.choices import LINK_LOSSES
from dgcn._util.flags import Settings, Tag, declared, flag, spelled
from dgcn._util.metric_names import METRICS, chosen_metric, is_among
from dgcn._util.named_code import NamedClass
from dgcn.errors import UsageError

ATTENTION = ("gat", "gatv2", "transformer")
_STACKS = ("gcn", "sage", "gin", *ATTENTION, "mlp")
LABEL_MODELS = (*_STACKS, "appnp", "gcn2")
MODELS = (*LABEL_MODELS, "lightgcn")


def _is_model(text: str) -> bool:
    return text in MODELS or _is_object(text) or NamedClass.parse(text) is not None


def _is_object(model: str) -> bool:
    """A run that trained an object of the class Net records it as Net()."""
    return model.endswith("()") and model[:-2].isidentifier()


_MODEL = Value("NAME", f"one of {', '.join(MODELS)}, or your own as file.py:Class or module.Class", accepts=_is_model)
_NORM = one_of("none", "layer", "batch")
_METRIC = Value("NAME", f"one of auto, {', '.join(METRICS)}", accepts=lambda name: name == "auto" or is_among(name))
_FOR_LINKS = ("decoder", "loss", "negatives", "batch_size")
_FOR_LABELS = ("class_weights", "positive_class")
_FOR_OURS = ("embedding_dim", "input_dropout", "edge_dropout", "norm", "recompute", "init", "decoder")
_SHARE = at_least(0.0, "P", below=1)
_CLASS_WEIGHTS = Value(
    "W,...",
    "none, balanced, or a weight of at least 0 for each class, such as 1,3.5",
    lambda text: text if text in ("none", "balanced") else ",".join(str(at_least(0.0)(w)) for w in text.split(",")),
)


@dataclass(frozen=True)
class ModelOptions(Settings):
    model: str = flag("gcn", _MODEL.wanted, _MODEL, Tag.ARCHITECTURE | Tag.STATIONARY, group="model")
    layers: int = flag(2, "depth", POSITIVE, Tag.ARCHITECTURE)
    hidden: int = flag(256, "hidden width, of all heads together", POSITIVE, Tag.ARCHITECTURE)
    embedding_dim: int = flag(
        0, "learn a vector for each vertex, beside any real features", COUNT, Tag.ARCHITECTURE | Tag.STATIONARY
    )
    dropout: float = flag(0.5, "between layers", _SHARE)
    input_dropout: float = flag(0.0, "on the features", _SHARE)
    edge_dropout: float = flag(0.0, "on the edges, the same ones in all layers", _SHARE, Tag.STATIONARY)
    attention_dropout: float = flag(0.0, "on the attention weights", _SHARE, Tag.TRAINING, models=ATTENTION)
    norm: str = flag(
        "none", "before each ReLU; batch statistics cover all ranks", _NORM, Tag.ARCHITECTURE | Tag.STATIONARY
    )
    residual: bool = flag(False, "residual blocks between two linear layers", ON_OFF, Tag.STATIONARY, models=_STACKS)
    recompute: bool = flag(False, "save memory in deep models by computing activations twice", ON_OFF, Tag.STATIONARY)
    heads: int = flag(4, "of each hidden layer; the output layer has one", POSITIVE, models=ATTENTION)
    aggr: str = flag("mean", "of the neighbours", one_of("mean", "sum", "max", "min"), models=("sage",))
    hops: int = flag(10, "propagation steps", POSITIVE, models=("appnp",))
    alpha: float = flag(0.1, "the share of the initial state in each step", _SHARE, models=("appnp", "gcn2"))
    theta: float = flag(0.5, "the strength of the weights against the identity", at_least(0.0, "T"), models=("gcn2",))
    activation: str = flag("relu", "between layers", one_of("relu", "none"), models=_STACKS)
    normalize_adjacency: bool = flag(True, "add self-loops and scale by the degrees", ON_OFF, models=("gcn",))
    bias: bool = flag(True, "give each layer a bias", ON_OFF, models=("gcn", "sage", *ATTENTION, "mlp"))
    init: str = flag("glorot", "initial weights: uniform is on [0, 1), glorot as in PyG", one_of("glorot", "uniform"))

    split: int = flag(0, "which of the graph's splits, from 0", at_least(0, "K"), Tag.IDENTITY, group="task")
    metric: str = flag(
        "auto", f"chooses the best weights and governs --patience: {', '.join(METRICS)}", _METRIC, Tag.IDENTITY
    )
    class_weights: str = flag("none", "balanced, or a weight for each class", _CLASS_WEIGHTS, Tag.IDENTITY)
    positive_class: str | None = flag(None, "of two, for average precision (the rarer)", Value("NAME"), Tag.IDENTITY)
    rescale: bool = flag(
        True, "learn on standardised targets and table columns; scores keep their units", ON_OFF, Tag.IDENTITY
    )

    decoder: str = flag(
        "dot", "scores a pair; mlp has a hidden layer", one_of("dot", "mlp"), Tag.ARCHITECTURE, group="for --task link"
    )
    loss: str = flag("bce", "binary cross-entropy, BPR or sampled softmax", one_of(*LINK_LOSSES), Tag.IDENTITY)
    negatives: int = flag(1, "drawn for each edge in each step", POSITIVE)
    batch_size: int = flag(0, "about N edges in each step, each step on the whole graph; 0 is all", COUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, each in declared(type(self)).items():
            if each.models and self.model not in each.models and (value := getattr(self, name)) != each.default:
                given = spelled(f"no_{name}" if value is False else name)
                raise UsageError(f"{given} applies to --model {' or '.join(each.models)}, not to {self.model}")
        if self.is_users:
            self._refuse(_FOR_OURS, "that is for dgcn's own models")
        if _is_object(self.model):
            self._refuse(("hidden", "layers", "dropout"), "the model has been built already")
        if self.model == "mlp":
            self._refuse(("edge_dropout",), "--model mlp reads no edges")
        if self.model == "lightgcn":
            if not self.embedding_dim:
                raise UsageError("--model lightgcn learns only a vector for each vertex; give its --embedding-dim")
            of_decoder = ("hidden", "dropout", "init") if self.decoder == "dot" else ()
            self._refuse(("norm", "recompute", *of_decoder), "--model lightgcn has no hidden layers")
        if self.model in ATTENTION and self.hidden % self.heads and (self.layers > 1 or self.residual):
            nearest = " or ".join(
                str(n * self.heads) for n in (self.hidden // self.heads, self.hidden // self.heads + 1) if n
            )
            raise UsageError(
                f"--heads {self.heads} does not divide --hidden {self.hidden}, the width of all heads together; take "
                f"--hidden {nearest}"
            )

    def check_task(self, task: str, classes: int) -> None:
        """Refuses the flags that the graph's task has no use for."""
        if task == "link":
            self._refuse(_FOR_LABELS, "--task link has no classes")
        else:
            self._refuse(_FOR_LINKS, "that is for --task link")
        if self.model == "lightgcn" and task != "link":
            raise UsageError(f"--model {self.model} has no output layer, so it is for --task link")
        if chosen_metric(self.metric, task, classes) == "loss" and self.loss != "bce":
            raise UsageError(
                f"held-out edges have no negatives of their own for --loss {self.loss}; take another --metric"
            )

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != declared(type(self))[name].default:
                raise UsageError(f"{spelled(name)} would change nothing: {reason}")

    @property
    def is_users(self) -> bool:
        return self.model not in MODELS

    @property
    def users_class(self) -> NamedClass | None:
        """None for dgcn's own models, and for an object."""
        return NamedClass.parse(self.model)

    @property
    def weighs_edges(self) -> bool:
        return self.model not in ("sage", "gin", *ATTENTION, "mlp")

    @property
    def parsed_class_weights(self) -> list[float] | Literal["balanced"] | None:
        if self.class_weights in ("none", "balanced"):
            return None if self.class_weights == "none" else "balanced"
        return [float(weight) for weight in self.class_weights.split(",")]

    def architecture(self) -> dict[str, Any]:
        """The settings that give trained weights their meaning."""
        flags = declared(type(self))
        names = [name for name, each in flags.items() if Tag.ARCHITECTURE in each.tags or self.model in each.models]
        settings = {name: getattr(self, name) for name in names if Tag.TRAINING not in flags[name].tags}
        if named := self.users_class:  # Its file may move with the project.
            settings["model"] = f"{named.name}:{named.options}".removesuffix(":")
        return settings
