"""Which launcher started this process, and as which rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from dgcn.errors import UsageError
from dgcn.launch.mpi_runtime import start_mpi

Launcher = Literal["python", "nproc", "process group", "torchrun", "mpirun", "srun"]
MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Placement:
    launcher: Launcher = "python"
    rank: int = 0
    size: int = 1
    one_host: bool = True
    """Whether the launcher promises that all ranks are on this host."""


def discover(environment: Mapping[str, str] = os.environ) -> Placement:
    """Launchers nest (torchrun in srun, mpirun in sbatch), so the innermost is tried first."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        placement = _read(environment, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        on_loopback = environment.get("MASTER_ADDR") in LOOPBACK_NAMES
        one_host = placement.one_host or (on_loopback and "LOCAL_WORLD_SIZE" not in environment)
        return Placement("torchrun", placement.rank, placement.size, one_host)
    if "OMPI_COMM_WORLD_RANK" in environment:
        prefix = "OMPI_COMM_WORLD"
        return _read(environment, "mpirun", f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_SIZE")
    # sbatch sets SLURM_PROCID as well, for a process that is alone; srun --mpi=pmi2 sets PMI_RANK as well.
    if "SLURM_STEP_NUM_TASKS" in environment and "MPI_LOCALRANKID" not in environment:
        if "SLURM_PTY_PORT" in environment and _was_typed():
            return Placement()
        placement = _read(environment, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        return Placement("srun", placement.rank, placement.size, environment.get("SLURM_STEP_NUM_NODES") == "1")
    if "PMI_RANK" in environment and "PMI_SIZE" in environment:
        return _read(environment, "mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if any(name in environment for name in MPI_RANK_VARIABLES):
        world = start_mpi(one_host=False)
        return Placement("mpirun", world.Get_rank(), world.Get_size(), one_host=False)
    return Placement()


def discover_in_script() -> Placement:
    """As `discover`, but a process group that the script has already made comes first."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return discover()
    rank, size, outer = dist.get_rank(), dist.get_world_size(), discover()
    on_loopback = os.environ.get("MASTER_ADDR") in LOOPBACK_NAMES
    return Placement("process group", rank, size, outer.one_host if outer.size == size else on_loopback)


def _was_typed() -> bool:
    """Whether this process comes from an interactive shell, which gives each command a process group of its own.

    The shell of `srun -n 4 --pty bash` has the variables of a task, though the other three have ended. Those of
    `srun --pty python`, and of an srun started from that shell, are the same, and they do have company.
    """
    import psutil

    for process in (psutil.Process(), *psutil.Process().parents()):
        with suppress(psutil.Error, OSError):
            if process.terminal() and os.getpgid(process.pid) != os.getsid(process.pid):
                return True
    return False


def _read(environment: Mapping[str, str], launcher: Launcher, rank: str, size: str, local_size: str = "") -> Placement:
    values = environment.get(rank, ""), environment.get(size, "")
    if not all(value.isdecimal() for value in values) or int(values[0]) >= int(values[1]):
        raise UsageError(f"{rank}={values[0]!r} and {size}={values[1]!r} do not describe a rank; unset or correct them")
    return Placement(launcher, int(values[0]), int(values[1]), environment.get(local_size) == values[1])
