"""The flags for the optimiser and the reduction of gradients. Importing this does not import torch."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass
from typing import Any

from dgcn._util.stdout import say
from dgcn.errors import UsageError


@dataclass(frozen=True)
class UpdateOptions:
    optimizer: str = "adam"
    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    reducer: str = "dense"
    dense_warmup: int = 0
    pack_kib: float = 0.0
    bucket_mib: float = 25.0
    buckets_in_flight: int = 4
    backward_overlap: bool = True
    double_buffer: bool = False
    aggregate_every: int = 1
    flush_every: int = 0
    check_replicas_every: int = 32
    time_reduction_every: int = 0

    def __post_init__(self) -> None:
        counts = ("dense_warmup", "flush_every", "check_replicas_every", "time_reduction_every")
        least = dict.fromkeys(("lr", "momentum", "weight_decay", "pack_kib", "bucket_mib", *counts), 0)
        for name, bound in {**least, "buckets_in_flight": 1, "aggregate_every": 1}.items():
            value = getattr(self, name)
            if not bound <= value < math.inf:
                raise UsageError(f"--{name.replace('_', '-')} must be a finite number of at least {bound}, not {value}")
        if self.optimizer not in ("adam", "sgd"):
            raise UsageError(f"--optimizer must be adam or sgd, not {self.optimizer!r}")
        if self.momentum >= 1:
            raise UsageError(f"--momentum must be below 1, not {self.momentum}")
        if self.momentum and self.optimizer != "sgd":
            raise UsageError("--momentum needs --optimizer sgd; Adam has its own")
        if self.flush_every % self.aggregate_every:
            raise UsageError("--flush-every must be a multiple of --aggregate-every, since a flush communicates")


class _ListReducers(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from dgcn.reducers.spec import describe_reducers

        say(describe_reducers())
        parser.exit()


def add_update_arguments(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, flag: str, metavar: str, text: str) -> None:
        default = getattr(UpdateOptions, flag[2:].replace("-", "_"))
        group.add_argument(flag, type=type(default), default=default, metavar=metavar, help=f"{text} (%(default)s)")

    group = parser.add_argument_group("optimiser")
    group.add_argument("--optimizer", choices=("adam", "sgd"), default=UpdateOptions.optimizer, help="(%(default)s)")
    add(group, "--lr", "RATE", "learning rate")
    add(group, "--momentum", "MU", "SGD's momentum")
    add(group, "--weight-decay", "LAMBDA", "L2 penalty on all parameters")

    group = parser.add_argument_group("gradient reduction")
    add(group, "--reducer", "SPEC", "NAME or NAME:key=value,...; your own as module.Class or file.py:Class")
    group.add_argument(
        "--list-reducers",
        action=_ListReducers,
        nargs=0,
        default=argparse.SUPPRESS,
        help="print every reducer with its options, and exit",
    )
    add(group, "--dense-warmup", "N", "sum the first N steps exactly")
    add(group, "--pack-kib", "KIB", "send tensors up to this size together, uncompressed")
    add(group, "--bucket-mib", "MIB", "most gradients in one bucket; 0 sends each tensor alone")
    add(group, "--buckets-in-flight", "N", "most buckets being reduced at once")
    group.add_argument(
        "--backward-overlap",
        action=argparse.BooleanOptionalAction,
        default=UpdateOptions.backward_overlap,
        help="start reducing complete buckets during backward (on)",
    )
    group.add_argument("--double-buffer", action="store_true", help="apply each step's gradients one step later")
    add(group, "--aggregate-every", "N", "momentum-corrected reducers: communicate and update every N steps")
    add(group, "--flush-every", "N", "momentum-corrected reducers: send the whole memory every N steps; 0 is never")
    add(group, "--check-replicas-every", "N", "compare the ranks' weights every N steps, and whenever they are saved")
    add(group, "--time-reduction-every", "N", "record each bucket's time every N steps; 0 is never")
