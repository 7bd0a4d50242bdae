"""The named reducers, each a choice of parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from dgcn.reducers.compressor import Compressor
from dgcn.reducers.dense import Dense, DenseGather, HalfPrecision
from dgcn.reducers.quantisers import SharedScale


@dataclass(frozen=True)
class Preset:
    name: str
    aliases: tuple[str, ...]
    summary: str
    kind: type[Compressor]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `kind` that make the preset what it is; the others are its options."""
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def options(self) -> dict[str, Any]:
        """Each option's default."""
        fields = dataclasses.fields(self.kind) if dataclasses.is_dataclass(self.kind) else ()
        return {
            option.name: self.defaults.get(option.name, option.default)
            for option in fields
            if option.init and option.name not in self.fixed and option.default_factory is dataclasses.MISSING
        }


PRESETS = (
    Preset("dense", ("NoneAll",), "The exact sum, by all-reduce.", Dense),
    Preset("dense-gather", ("None",), "The exact sum, by all-gather and addition in rank order.", DenseGather),
    Preset("fp16", (), "All-reduce in float16.", HalfPrecision, {"dtype": torch.float16}),
    Preset("qsgd-maxnorm", (), "", SharedScale),
)
