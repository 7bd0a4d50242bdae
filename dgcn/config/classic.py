"""What the classic schedule cannot do, as far as the flags tell."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dgcn._util.flags import Tag, spelled
from dgcn.config.settings import training_flags
from dgcn.errors import UsageError
from dgcn.layout import GridShape


def check_classic(flags: Mapping[str, Any]) -> None:
    for name, each in training_flags(Tag.STATIONARY).items():
        if (value := flags[name]) != each.default:
            raise beyond_classic(f"does not support {spelled(name)}{'' if value is True else f' {value}'}")
    if flags["grid"] != "auto" and (shape := GridShape.parse(flags["grid"])).rows != shape.columns:
        raise beyond_classic(f"needs a square grid, not {shape}")
    square_grid(flags["nproc"] or 1)


def square_grid(ranks: int) -> GridShape:
    side = math.isqrt(ranks)
    if side * side != ranks:
        raise beyond_classic(f"needs a square number of ranks, such as {side**2} or {(side + 1) ** 2}, not {ranks}")
    return GridShape(side, side)


def beyond_classic(reason: str) -> UsageError:
    return UsageError(f"the classic schedule {reason}; use --schedule stationary")
