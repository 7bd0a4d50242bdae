"""The contents of summary.json that describe the job rather than its result."""

from __future__ import annotations

import platform
import resource
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dgcn
from dgcn._util.units import BYTE_KINDS
from dgcn.comm import gather_json
from dgcn.grid import Grid
from dgcn.kernels import Kernel


def describe_job(grid: Grid, kernel: Kernel, setup_sent: Counter[str]) -> dict[str, Any]:
    """Collective."""
    on_gpu = grid.device.type == "cuda"
    own = {
        "memory": peak_memory(),
        "device_memory": torch.cuda.max_memory_allocated(grid.device) if on_gpu else 0,
        "threads": torch.get_num_threads(),
        "setup": setup_sent,
    }
    ranks = gather_json(grid.world, own)
    return {
        "setup_bytes": {kind: sum(rank["setup"].get(kind, 0) for rank in ranks) for kind in BYTE_KINDS},
        "peak_memory_bytes": [rank["memory"] for rank in ranks],
        **({"peak_device_memory_bytes": [rank["device_memory"] for rank in ranks]} if on_gpu else {}),
        "world_size": grid.world_size,
        "grid": str(grid.shape),
        "kernel": kernel.name,
        "kernel_description": kernel.description,
        "device": grid.device.type,
        "transport": grid.world.transport,
        "threads": [rank["threads"] for rank in ranks],
        "versions": {
            "dgcn": dgcn.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


def forget_peak_memory(device: torch.device) -> None:
    """For the next job of this process, where the system allows it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory() -> int:
    """This process's largest resident size, in bytes."""
    status = Path("/proc/self/status")
    # On Linux, getrusage also counts what the parent held when it forked.
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
