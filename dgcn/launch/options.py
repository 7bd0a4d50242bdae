"""The settings that every distributed command shares."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

from dgcn.errors import UsageError

DEVICES = ("auto", "cpu", "cuda")
BACKENDS = ("auto", "gloo", "nccl", "mpi")
LONGEST_TIMEOUT = 2_000_000
"""Seconds. Sockets count milliseconds in 31 bits."""


@dataclass(frozen=True)
class LaunchOptions:
    nproc: int | None = None
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    timeout: float = 600.0
    gpus_per_node: int | None = None

    def __post_init__(self) -> None:
        counts = {"--nproc": self.nproc, "--threads": self.threads, "--gpus-per-node": self.gpus_per_node}
        for flag, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise UsageError(f"{flag} must be a whole number of at least 1, not {count!r}")
        if not 0 < self.timeout <= LONGEST_TIMEOUT:
            raise UsageError(f"--timeout must be above 0 and at most {LONGEST_TIMEOUT} seconds, not {self.timeout:g}")
        for flag, value, choices in (("--device", self.device, DEVICES), ("--backend", self.backend, BACKENDS)):
            if value not in choices:
                raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
        if self.device == "cpu" and self.backend == "nccl":
            raise UsageError("--backend nccl needs GPUs; with --device cpu, use gloo or mpi")

    @property
    def startup_timeout(self) -> float:
        """Ranks load their libraries at very different speeds, which a short --timeout must not punish."""
        return max(self.timeout, 60.0)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = LaunchOptions()
    add = parser.add_argument_group("processes and devices").add_argument
    add("--nproc", type=int, metavar="N", help="start N ranks on this host (not needed under mpirun, srun or torchrun)")
    add("--threads", type=int, metavar="T", help="threads per rank (default: the rank's share of its cores)")
    add("--device", choices=DEVICES, default=defaults.device, help="default: cuda where there is a GPU, otherwise cpu")
    add("--backend", choices=BACKENDS, default=defaults.backend, help="default: gloo on CPUs, nccl on GPUs")
    add("--gpus-per-node", type=int, metavar="N", help="use at most N GPUs of each host (default: all)")
    add(
        "--timeout",
        type=float,
        default=defaults.timeout,
        metavar="SECONDS",
        help=f"end the job when a rank waits this long for another (default: {defaults.timeout:g})",
    )
