"""The flags for the optimiser and the reduction of gradients."""

from __future__ import annotations

from dataclasses import dataclass

from dgcn._util.arguments import COUNT, ON_OFF, POSITIVE, Value, at_least, one_of
from dgcn._util.flags import Settings, Tag, flag
from dgcn.errors import UsageError


@dataclass(frozen=True)
class UpdateOptions(Settings):
    optimizer: str = flag("adam", "the update rule", one_of("adam", "sgd"), Tag.IDENTITY, group="optimiser")
    lr: float = flag(0.01, "learning rate", at_least(0.0, "RATE"))
    momentum: float = flag(0.0, "SGD's momentum", at_least(0.0, "MU", below=1))
    weight_decay: float = flag(0.0, "L2 penalty on all parameters", at_least(0.0, "LAMBDA"))

    reducer: str = flag(
        "dense",
        "NAME or NAME:key=value,...; your own as module.Class or file.py:Class",
        Value("SPEC"),
        Tag.IDENTITY,
        group="gradient reduction",
    )
    dense_warmup: int = flag(0, "sum the first N steps exactly", COUNT)
    pack_kib: float = flag(0.0, "send tensors up to this size together, uncompressed", at_least(0.0, "KIB"))
    bucket_mib: float = flag(25.0, "most gradients in one bucket; 0 sends each tensor alone", at_least(0.0, "MIB"))
    buckets_in_flight: int = flag(4, "most buckets being reduced at once", POSITIVE)
    backward_overlap: bool = flag(True, "start reducing complete buckets during backward", ON_OFF)
    double_buffer: bool = flag(False, "apply each step's gradients one step later")
    aggregate_every: int = flag(1, "momentum-corrected reducers: communicate and update every N steps", POSITIVE)
    flush_every: int = flag(0, "momentum-corrected reducers: send the whole memory every N steps; 0 is never", COUNT)
    check_replicas_every: int = flag(32, "compare the ranks' weights every N steps, and at each save", COUNT, Tag.FREE)
    time_reduction_every: int = flag(0, "record each bucket's time every N steps; 0 is never", COUNT, Tag.FREE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum and self.optimizer != "sgd":
            raise UsageError("--momentum needs --optimizer sgd; Adam has its own")
        if self.flush_every % self.aggregate_every:
            raise UsageError("--flush-every must be a multiple of --aggregate-every, since a flush communicates")
