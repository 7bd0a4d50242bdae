"""The flags that say how a run is laid out, how long it lasts and what it keeps."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass

from dgcn._util.arguments import at_least, grid_or_auto
from dgcn._util.choices import ACTIVATION_BITS, EXACT_BITS, KERNELS
from dgcn.errors import UsageError


@dataclass(frozen=True)
class ProductOptions:
    grid: str = "auto"
    schedule: str = "stationary"
    kernel: str = "auto"
    dtype: str = "float32"
    activation_bits: int = EXACT_BITS
    overlap: bool = True


@dataclass(frozen=True)
class LoopOptions:
    epochs: int = 200
    seed: int = 0
    eval_every: int = 1
    patience: int = 0
    lr_schedule: str = "constant"
    lr_warmup: int = 0
    timing: bool = False
    runs: int = 1


@dataclass(frozen=True)
class OutputOptions:
    out: str | None = None
    overwrite: bool = False
    resume: bool = False
    init_from: str | None = None
    checkpoint_every: int | None = None
    tensorboard: bool = False
    quiet: bool = False


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    product, loop = ProductOptions(), LoopOptions()

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=at_least(0), default=loop.epochs, metavar="N", help="how many in all (%(default)s)")
    add("--seed", type=at_least(0, below=2**63), default=loop.seed, metavar="N", help="weights and dropout (0)")
    add("--eval-every", type=at_least(0), default=loop.eval_every, metavar="N", help="0 turns evaluation off (1)")
    add("--patience", type=at_least(0), default=0, metavar="N", help="stop N epochs after the best validation score")
    add(
        "--lr-schedule",
        choices=["constant", "cosine", "linear", "step"],
        default=loop.lr_schedule,
        help="decay over --epochs; step divides by 10 at a half and at three quarters (%(default)s)",
    )
    add("--lr-warmup", type=at_least(0), default=0, metavar="N", help="raise the rate linearly over N epochs")

    add = parser.add_argument_group("products").add_argument
    add("--grid", type=grid_or_auto, default=product.grid, metavar="RxC", help="the process grid (%(default)s)")
    add("--schedule", choices=["stationary", "classic"], default=product.schedule, help="which SUMMA (%(default)s)")
    add("--kernel", choices=KERNELS, default=product.kernel, help="the local products (%(default)s)")
    add_exchange_arguments(add)

    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="RUN", help="the run's folder (a fresh name under runs/)")
    add("--overwrite", action="store_true", help="replace the run that is in RUN")
    add("--checkpoint-every", type=at_least(0), metavar="N", help="in epochs; 0 is never (every three minutes)")
    add("--resume", action="store_true", help="continue the run in RUN, or start it if there is none")
    add("--init-from", metavar="RUN", help="start from another run's trained weights")
    add("--timing", action=switch, default=False, help="print time and bytes by phase")
    add("--runs", type=at_least(1), default=loop.runs, metavar="N", help="repeat the run, and report the median time")
    add("--tensorboard", action=switch, default=False, help="also log to RUN/tensorboard")
    add("--quiet", action="store_true", help="print only warnings and errors")


def add_exchange_arguments(add: Callable[..., object]) -> None:
    """How rows travel, which `dgcn plan` needs to know too."""
    product, bits = ProductOptions(), "quantise the rows that training steps exchange (32, exact)"
    add("--dtype", choices=["float32", "bf16"], default=product.dtype, help="of activations; sums are float32")
    add("--activation-bits", type=int, choices=ACTIVATION_BITS, default=product.activation_bits, help=bits)
    add("--overlap", action=argparse.BooleanOptionalAction, default=True, help="compute while rows travel (on)")


def check_run_options(loop: LoopOptions, output: OutputOptions) -> None:
    if output.resume and output.out is None:
        raise UsageError("--resume needs --out RUN, to know which run to continue")
    if output.resume and output.overwrite:
        raise UsageError("--resume continues a run and --overwrite replaces it; choose one")
    if output.resume and loop.runs > 1:
        raise UsageError("--runs repeats a run from its start, so it cannot be combined with --resume")
    if loop.patience and not loop.eval_every:
        raise UsageError("--patience needs validation scores, which --eval-every 0 turns off")
