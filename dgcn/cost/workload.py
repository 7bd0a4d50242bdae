"""A model as the products that one training step runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from dgcn.errors import UsageError


@dataclass(frozen=True)
class Workload:
    """The flags of `dgcn.train` that bear on cost, with its defaults."""

    model: str = "gcn"
    layers: int = 2
    hidden: int = 256
    input_dropout: float = 0.0
    bias: bool = True
    split: int = 0
    dtype: str = "float32"
    activation_bits: int = 32
    overlap: bool = True
    eval_every: int = 1

    def __post_init__(self) -> None:
        if self.layers < 1 or self.hidden < 1:
            raise UsageError(f"a model needs a layer and a width, not {self.layers} layers of width {self.hidden}")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Workload:
        return cls(**{field.name: flags[field.name] for field in fields(cls) if field.name in flags})

    @property
    def value_bytes(self) -> int:
        return 2 if self.dtype == "bf16" else 4


@dataclass(frozen=True)
class Aggregation:
    """A sparse product."""

    reach: int
    """It is needed at the vertices within this many hops of a training vertex."""
    width: int
    backward: bool = True
    constant: bool = False
    """Its operand is the features, so it runs once, on the whole graph, during set-up."""


@dataclass(frozen=True)
class Linear:
    reach: int
    inputs: int
    outputs: int
    bias: bool
    backward: bool = True
    """Whether its input needs a gradient."""


Step = Aggregation | Linear


def steps_of(workload: Workload, features: int, classes: int) -> list[Step]:
    widths = [features, *[workload.hidden] * (workload.layers - 1), classes]
    steps: list[Step] = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths)):
        reach, learned = workload.layers - 1 - depth, depth > 0
        constant = not learned and not workload.input_dropout
        if constant or inputs <= outputs:
            steps += [
                Aggregation(reach, inputs, learned, constant),
                Linear(reach, inputs, outputs, workload.bias, learned),
            ]
        else:
            steps += [Linear(reach + 1, inputs, outputs, workload.bias, learned), Aggregation(reach, outputs)]
    return steps


def count_parameters(steps: list[Step]) -> int:
    return sum((step.inputs + step.bias) * step.outputs for step in steps if isinstance(step, Linear))
