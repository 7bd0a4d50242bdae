"""The settings that every distributed command shares."""

from __future__ import annotations

from dataclasses import dataclass

from dgcn._util.arguments import POSITIVE, Value, at_least, one_of
from dgcn._util.flags import Settings, Tag, flag
from dgcn.errors import UsageError

_DEVICE, _BACKEND = one_of("auto", "cpu", "cuda"), one_of("auto", "gloo", "nccl", "mpi")
# Sockets count milliseconds in 31 bits.
_SECONDS = Value("SECONDS", "a number above 0 and at most 2000000", float, lambda seconds: 0 < seconds <= 2_000_000)


@dataclass(frozen=True)
class LaunchOptions(Settings):
    """They describe one job, so a resumed run inherits none of them."""

    nproc: int | None = flag(
        None,
        "start N ranks on this host (not needed under mpirun, srun or torchrun)",
        POSITIVE,
        Tag.NO_VARIANT,
        group="processes and devices",
    )
    device: str = flag("auto", "where to compute (cuda where there is a GPU, otherwise cpu)", _DEVICE, Tag.PER_RANK)
    backend: str = flag("auto", "the transport (gloo on CPUs, nccl on GPUs)", _BACKEND)
    threads: int | None = flag(None, "threads per rank (the rank's share of its cores)", at_least(1, "T"), Tag.PER_RANK)
    timeout: float = flag(600.0, "end the job when a rank waits this long for another", _SECONDS, Tag.NO_VARIANT)
    gpus_per_node: int | None = flag(None, "use at most N GPUs of each host (all)", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device == "cpu" and self.backend == "nccl":
            raise UsageError("--backend nccl needs GPUs; with --device cpu, use gloo or mpi")

    @property
    def startup_timeout(self) -> float:
        """Ranks load their libraries at very different speeds, which a short --timeout must not punish."""
        return max(self.timeout, 60.0)
