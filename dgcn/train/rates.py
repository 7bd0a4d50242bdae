"""Learning-rate schedules. Each is a function of the epoch alone, so a resumed run needs no state for it."""

from __future__ import annotations

import math

from dgcn.config.run import LoopOptions


def rate_factor(options: LoopOptions, epoch: int) -> float:
    """What multiplies --lr in an epoch, counted from 1."""
    if epoch <= options.lr_warmup:
        return epoch / options.lr_warmup
    done = (epoch - 1 - options.lr_warmup) / (options.epochs - options.lr_warmup)
    return {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "step": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    }[options.lr_schedule]
