"""The flags that the commands on a trained run share. Quick to import."""

from __future__ import annotations

from dataclasses import MISSING, dataclass
from pathlib import Path

from dgcn._util.arguments import GRID, Value, one_of
from dgcn._util.choices import KERNELS
from dgcn._util.flags import Settings, flag
from dgcn._util.named_code import NamedClass

THRESHOLD = Value(
    "P", "validation, or a probability", accepts=lambda text: text == "validation" or 0 <= float(text) <= 1
)
_CLASS = Value("CLASS", "file.py:Class or module.Class", accepts=lambda text: NamedClass.parse(text) is not None)


@dataclass(frozen=True)
class RunOptions(Settings):
    run: str = flag(MISSING, "the folder of a training run", Value("RUN"), group="the run")
    model: str | None = flag(None, "for a model of your own, its class, whose file is then run", _CLASS)
    quiet: bool = flag(False, "print only warnings and errors")

    @property
    def folder(self) -> Path:
        return Path(self.run).expanduser()


@dataclass(frozen=True)
class InferenceOptions(RunOptions):
    grid: str = flag("auto", "the process grid (nearest to a square)", GRID, group="products")
    kernel: str = flag("auto", "the local products", one_of(*KERNELS))
