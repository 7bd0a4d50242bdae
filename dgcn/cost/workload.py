"""What is trained."""

from __future__ import annotations

from dataclasses import dataclass

from dgcn.errors import UsageError


@dataclass(frozen=True)
class Workload:
    """The flags of `dgcn.train` that bear on cost, with its defaults."""

    model: str = "gcn"
    layers: int = 2
    hidden: int = 256
    input_dropout: float = 0.0
    norm: str = "none"
    residual: bool = False
    recompute: bool = False
    hops: int = 10
    bias: bool = True
    split: int = 0
    dtype: str = "float32"
    activation_bits: int = 32
    overlap: bool = True
    eval_every: int = 1

    def __post_init__(self) -> None:
        for name in ("layers", "hidden", "hops"):
            if getattr(self, name) < 1:
                raise UsageError(f"a model needs {name} of at least 1, not {getattr(self, name)}")

    @property
    def value_bytes(self) -> int:
        return 2 if self.dtype == "bf16" else 4
