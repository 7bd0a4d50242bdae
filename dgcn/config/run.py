"""The flags that say how a run is laid out, how long it lasts and what it keeps."""

from __future__ import annotations

from dataclasses import dataclass

from dgcn._util.arguments import COUNT, GRID, ON_OFF, POSITIVE, Value, at_least, one_of
from dgcn._util.choices import ACTIVATION_BITS, EXACT_BITS, KERNELS
from dgcn._util.flags import Settings, Tag, flag
from dgcn.errors import UsageError

_RUN = Value("RUN")
_BITS, _DECAY = one_of(*ACTIVATION_BITS), one_of("constant", "cosine", "linear", "step")
_MEASURES = Tag.FREE | Tag.NO_VARIANT
_EXCHANGE = Tag.STATIONARY | Tag.COST


@dataclass(frozen=True)
class ProductOptions(Settings):
    grid: str = flag("auto", "the process grid", GRID, Tag.FREE | Tag.NO_VARIANT, group="products")
    schedule: str = flag("stationary", "which SUMMA", one_of("stationary", "classic"), Tag.FREE)
    kernel: str = flag("auto", "the local products", one_of(*KERNELS), Tag.FREE)
    dtype: str = flag("float32", "of activations; sums are float32", one_of("float32", "bf16"), _EXCHANGE)
    activation_bits: int = flag(EXACT_BITS, "quantise the rows that training exchanges (32, exact)", _BITS, _EXCHANGE)
    overlap: bool = flag(True, "compute while rows travel", ON_OFF, Tag.FREE | Tag.COST)
    cuda_graph: bool = flag(True, "on one GPU, record the step and replay it", ON_OFF, Tag.FREE)


@dataclass(frozen=True)
class LoopOptions(Settings):
    epochs: int = flag(200, "how many in all", COUNT, group="training")
    seed: int = flag(0, "weights and dropout", at_least(0, below=2**63), Tag.IDENTITY | Tag.NO_VARIANT)
    eval_every: int = flag(1, "0 turns evaluation off, and saves its memory", COUNT, Tag.COST)
    patience: int = flag(0, "stop N epochs after the best validation score; 0 is never", COUNT)
    lr_schedule: str = flag("constant", "decay over --epochs; step divides by 10 at a half and three quarters", _DECAY)
    lr_warmup: int = flag(0, "raise the rate linearly over N epochs", COUNT)
    timing: bool = flag(False, "print time and bytes by phase", ON_OFF, _MEASURES, group="output")
    runs: int = flag(1, "repeat the run, and report the median time", POSITIVE, _MEASURES | Tag.PER_JOB)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patience and not self.eval_every:
            raise UsageError("--patience needs validation scores, which --eval-every 0 turns off")


@dataclass(frozen=True)
class OutputOptions(Settings):
    out: str | None = flag(None, "the run's folder (a fresh name under runs/)", _RUN, Tag.ONE_OFF, group="output")
    overwrite: bool = flag(False, "replace the run that is in RUN", tags=Tag.ONE_OFF)
    resume: bool = flag(False, "continue the run in RUN, or start it if there is none", tags=Tag.ONE_OFF)
    init_from: str | None = flag(None, "start from another run's trained weights", _RUN)
    checkpoint_every: int | None = flag(None, "in epochs; 0 is never (every three minutes)", COUNT, Tag.NO_VARIANT)
    tensorboard: bool = flag(False, "also log to RUN/tensorboard", ON_OFF, Tag.NO_VARIANT)
    quiet: bool = flag(False, "print only warnings and errors", tags=Tag.ONE_OFF | Tag.PER_RANK)

    def check_resume(self, runs: int) -> None:
        if self.resume and self.out is None:
            raise UsageError("--resume needs --out RUN, to know which run to continue")
        if self.resume and self.overwrite:
            raise UsageError("--resume continues a run and --overwrite replaces it; choose one")
        if self.resume and runs > 1:
            raise UsageError("--runs repeats a run from its start, so it cannot be combined with --resume")
