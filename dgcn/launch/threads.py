"""How many threads a rank gets: its share of the cores that it may really use."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dgcn._util.cgroups import cgroup_folders
from dgcn.launch.discovery import Placement

POOL_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class CpuBudget:
    cores: list[int]
    """Physical cores; a second hardware thread adds nothing to these products."""
    quotas: dict[str, float]
    """CPUs' worth of time, by the identity of each control group or allocation that limits the rank."""
    requested: int | None = None


def cpu_budget(placement: Placement, threads: int | None) -> CpuBudget:
    quotas = cgroup_quotas()
    # Not every Slurm confines a job to its CPUs. Under mpirun the variable describes only MPI's daemon.
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal() and placement.launcher != "mpirun":
        quotas["slurm"] = int(allocated)
    return CpuBudget(usable_cores(), quotas, threads or requested_threads(placement, os.environ))


def share_threads(budgets: Sequence[CpuBudget]) -> list[int]:
    """The thread counts of the ranks on one host. A core or a quota is split evenly among the ranks that have it."""
    core_users = Counter(core for budget in budgets for core in budget.cores)
    quota_users = Counter(group for budget in budgets for group in budget.quotas)

    def share(budget: CpuBudget) -> int:
        cores = sum(1 / core_users[core] for core in budget.cores)
        limits = [quota / quota_users[group] for group, quota in budget.quotas.items()]
        return max(1, math.floor(min([cores, *limits]) + 1e-6))

    return [budget.requested or share(budget) for budget in budgets]


def requested_threads(placement: Placement, environment: Mapping[str, str]) -> int | None:
    text = environment.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    torchrun_default = text == "1" and "TORCHELASTIC_RUN_ID" in environment and placement.size > 1
    if text.isdecimal() and int(text) > 0 and not torchrun_default:
        return int(text)
    return None


def usable_cores(root: Path = Path("/")) -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return list(range(psutil.cpu_count(logical=False) or os.cpu_count() or 1))
    return sorted({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})


def cgroup_quotas(root: Path = Path("/")) -> dict[str, float]:
    quotas = {}
    for folder in cgroup_folders("cpu", root):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            if (folder / "cpu.max").exists():
                quota, period = map(int, (folder / "cpu.max").read_text().split())
            else:
                quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
            if quota > 0:
                quotas[str(folder.stat().st_ino)] = quota / period  # each container calls its own group "/"
    return quotas


def _core_of(cpu: int, root: Path) -> int:
    """A core goes by its first hardware thread."""
    try:
        siblings = (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return cpu
